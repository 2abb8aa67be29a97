"""A deterministic risk on fixed masks, which knows how far its rates are from the true ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxdrop.numerics import chunks, models
from jaxdrop.numerics.lattice import Lattice
from jaxdrop.numerics.status import Status, failed
from jaxdrop.problems.coordinates import AbstractCoordinates, Span, plain_coordinates
from jaxdrop.problems.curvature.analysis import Analysis
from jaxdrop.problems.curvature.interface import Curvature, HessianAt
from jaxdrop.problems.interface import AbstractProblem, as_problem, shaped
from jaxdrop.problems.masked import MAX_EVALUATIONS, MaskedLoss
from jaxdrop.problems.results import with_sampling_error
from jaxdrop.problems.sampling import DEFAULT_SAMPLES, Quantity, Sampling, as_sampling

_STANDARD_ERRORS = 3.5
# Fresh masks only judge a rate, but too few of them would judge badly.
_LEAST_FRESH = 256
_MOST_WORDS_HELD = 2**20


class Sampled(AbstractProblem):
    """The mean loss of `problem` over the masks that `key` gives. Make one with `sampled`."""

    key: PRNGKeyArray
    problem: AbstractProblem
    sampling: Sampling
    drawn: Lattice | None = None

    def check(self, w: Any) -> Any:
        return shaped(self.problem, w)

    def partition(self, w: Any) -> tuple[Any, Any]:
        return self.problem.partition(w)

    def network(self, w: Any) -> Any:
        return self.problem.network(w)

    def _masked(self, w: Any) -> MaskedLoss:
        return MaskedLoss(self.network(w), w).with_own_coins()

    def _lists_all(self, masked: MaskedLoss) -> bool:
        """Whether a model's own masks are so few that summing over them all is the cheaper way."""
        few = masked.own_coins is not None and masked.words < self.sampling.samples.bit_length()
        affordable = few and masked.examples << masked.words <= MAX_EVALUATIONS
        return affordable and masked.keep_probs() is not None

    def risk(self, w: Any) -> Float[Array, ""]:
        if self._lists_all(masked := self._masked(w)):
            return masked.enumerated(w)
        lattices = self.sampling.lattices(self.key, masked)
        risk, number = functools.partial(lattices.risk, w), lattices.number
        return chunks.sum_over(risk, number, lattices.at_once, self.drawn) / number

    def _with_lattices(self, w: Any) -> "Sampled":
        """Or each gradient would draw and compile them anew."""
        if self.drawn is not None:
            return self
        lattices = self.sampling.lattices(self.key, masked := self._masked(w))
        if lattices.number * masked.words > _MOST_WORDS_HELD:
            return self
        drawn = jax.vmap(lattices.draw)(jnp.arange(lattices.number, dtype=jnp.int32))
        return dataclasses.replace(self, drawn=drawn)

    def coordinates(self, w: Any, span: Span = Span.RUN) -> tuple[AbstractCoordinates, Any]:
        return plain_coordinates(self._with_lattices(w), w)

    def curvature(self, w: Any) -> Curvature:
        return _SampledCurvature(self, w)


class _SampledCurvature(Curvature):
    def resampled(self, key: PRNGKeyArray) -> Curvature:
        # Mixed with the problem's own key, since a caller may well pass the same one to both.
        own = jax.random.fold_in(self.problem.key, 1)
        mixed = jax.random.fold_in(own, jax.random.bits(key, dtype=jnp.uint32))
        return Sampled(mixed, self.problem.problem, self.problem.sampling).curvature(self.w)

    def _on_fresh_masks(self, quantity: Quantity) -> tuple[Any, Any]:
        sampling, key = self.problem.sampling, jax.random.fold_in(self.problem.key, 2)
        more = dataclasses.replace(sampling, samples=max(sampling.samples, _LEAST_FRESH))
        fresh = more.estimate(key, self.problem._masked(self.w), self.w, quantity)
        widening = (more.samples / sampling.samples) ** 0.5
        return fresh.value, optax.tree.scale(widening, fresh.standard_error)

    def sampling_error(self, direction: Any, value: Array) -> Float[Array, ""]:
        """Fresh masks change the curvature along the mode, and move the minimizer by `-H^+ g`.

        To first order they give the eigenvalue `v'Hv - a.g`, with `a = H^+ grad(v'Hv)`.
        """
        if self.problem._lists_all(self.problem._masked(self.w)):
            return jnp.zeros_like(value)
        coordinates, state = self.problem.coordinates(self.w, Span.ALL)
        mode = models.among(direction, state, self.w)
        mode = optax.tree.scale(1 / optax.tree.norm(mode), mode)
        image, third = jax.jvp(lambda x: coordinates.hessian_times(x, mode), (state,), (mode,))
        # The small shift stands in for the pseudo-inverse: no mask has a slope along a symmetry.
        lever, _ = cg(
            lambda x: optax.tree.add_scale(coordinates.hessian_times(state, x), value / 100, x),
            third,
            tol=1e-3,
            maxiter=2000,
        )

        def eigenvalue(risk: Callable[[Any], Array], state: Any) -> Array:
            gradient, image = jax.jvp(jax.grad(risk), (state,), (mode,))
            return optax.tree.vdot(mode, image) - optax.tree.vdot(lever, gradient)

        # Not `value`, or the error would grow to cover whatever is wrong with that.
        own = optax.tree.vdot(mode, image)
        fresh, error = self._on_fresh_masks(eigenvalue)
        return jnp.abs(fresh - own) + _STANDARD_ERRORS * error

    def _stationary_within_error(self) -> Bool[Array, ""]:
        if self.problem._lists_all(self.problem._masked(self.w)):
            return jnp.array(False)
        gradient, error = self._on_fresh_masks(lambda risk, state: jax.grad(risk)(state))
        return optax.tree.norm(gradient) <= _STANDARD_ERRORS * optax.tree.norm(error)

    def analyse(
        self, symmetries: Any = None, count: int | None = None, hessian: HessianAt | None = None
    ) -> Analysis:
        spectrum, mode, normal_part = super().analyse(symmetries, count, hessian)
        error = self.sampling_error(mode.direction, mode.value)
        doubts = Status.NOT_A_MINIMIZER, Status.NO_GAP, Status.NOT_A_SYMMETRY
        blurred = jnp.isin(mode.status, jnp.array(doubts, jnp.int32))
        blurred &= self._stationary_within_error()
        mode = with_sampling_error(mode, error)
        status = jnp.where(blurred, int(Status.LIFTED_BY_SAMPLING), mode.status)
        # The mode's share of error stands for all: the larger eigenvalues are better resolved.
        error = error / mode.value * spectrum.values[-1]
        spectrum = dataclasses.replace(
            spectrum,
            values=jnp.where(failed(status), jnp.nan, spectrum.values),
            error=spectrum.error + error,
            status=status,
        )
        return Analysis(spectrum, dataclasses.replace(mode, status=status), normal_part)


def sampled(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    *,
    samples: int = DEFAULT_SAMPLES,
    chunk_size: int | None = None,
) -> Sampled:
    """`problem` on a fixed set of masks: a smooth risk, for the verbs that take no key.

    Under a filter, its risk is the value of `estimate_risk` with the same key. A model's own
    dropout layers are drawn as a filter is: once for all the examples, unless `per_example`. If
    they have no more masks than `samples`, the risk is the exact one.

    A finite set of masks lifts the zero eigenvalues of the true risk, so each rate is tried on
    fresh masks. It then has a `sampling_error`, or the status `LIFTED_BY_SAMPLING` if that is over
    a third of it.

    >>> fixed = jd.sampled(key, problem, samples=1024)
    >>> print(abs(jd.risk(fixed, w) - jd.risk(problem, w)) < 0.01)
    True
    """
    return Sampled(key, as_problem(problem), as_sampling(samples, None, chunk_size, True))
