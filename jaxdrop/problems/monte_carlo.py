"""Unbiased estimates of the risk and its derivatives, with standard errors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Int32, PRNGKeyArray

from jaxdrop.filters.interface import Masks
from jaxdrop.numerics import models
from jaxdrop.numerics.averages import Average, average
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.derivatives import constant
from jaxdrop.numerics.lattice import Lattice, fast_key, lattice_sizes
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.masked import MaskedLoss

DEFAULT_SAMPLES = 4096
# The default cap when a precision is asked for, and the most that can be counted.
_PRECISION_SAMPLES, _MOST_SAMPLES = 2**24, 2**30

# From a noisy risk, as a function of the parameters, to what is wanted of it there.
Quantity = Callable[[Callable[[Any], Array], Any], Any]


class Estimate(Result):
    """A Monte Carlo mean.

    Attributes:
        value: a scalar, or a pytree like the trainable part of the weights.
        standard_error: one for each entry. `value +/- 1.96 standard_error` is a 95% interval.
        samples: how many masks were drawn: the number asked for, rounded up to whole lattices.
    """

    value: Any
    standard_error: Any
    samples: Int32[Array, ""]

    @property
    def error(self) -> Any:
        """The standard error, under the name that every result has for its error."""
        return self.standard_error

    def detail(self) -> str:
        error = optax.tree.norm(self.standard_error)
        short = self.status == int(Status.TOO_FEW_SAMPLES)
        return f"standard error {error:.2g} after {self.samples:,} samples" if short else ""


class Lattices(NamedTuple):
    """`number` lattices of `points` masks, `at_once` to a chunk.

    `draw(index)` is one's shared words, and `risk(w, index)` its mean, with these or without.
    """

    number: int
    points: int
    at_once: int
    draw: Callable[[Array], Lattice | None]
    risk: Callable[..., Array]


class Sampling(eqx.Module):
    """How many masks to draw, and how."""

    samples: int = eqx.field(static=True)
    precision: Any = None
    chunk_size: int | None = eqx.field(static=True, default=None)
    stratify: bool = eqx.field(static=True, default=True)

    def lattices(self, key: PRNGKeyArray, masked: MaskedLoss) -> Lattices:
        """One round. Lattice i is keyed by i alone, so chunks change only the order of a sum."""
        first = self.samples if self.precision is None else min(self.samples, DEFAULT_SAMPLES)
        number, points = lattice_sizes(first) if self.stratify else (first, 1)
        key, masked = fast_key(key), masked.for_sampling()
        at_once, chunk = masked.chunk_sizes.at_once(points, self.chunk_size)

        def draw(index: Array) -> Lattice | None:
            return masked.lattice(jax.random.fold_in(key, index), points)

        def risk(w: Any, index: Array, drawn: Lattice | None = None) -> Array:
            own, shared = jax.random.fold_in(key, index), drawn or draw(index)
            return masked.lattice_mean(w, own, shared, points, chunk)

        return Lattices(number, points, at_once, draw, risk)

    def estimate(
        self, key: PRNGKeyArray, masked: MaskedLoss, w: Any, quantity: Quantity
    ) -> Estimate:
        (number, points, at_once, _, risk), rest = self.lattices(key, masked), models.frozen(w)

        def replicate(index: Array) -> Any:
            return quantity(
                lambda state: risk(eqx.combine(state, rest), index), models.trainable(w)
            )

        def coarse(found: Average) -> Array:
            error = optax.tree.norm(found.standard_error())
            return error > jnp.asarray(self.precision, error.dtype)

        def again(found: Average) -> Array:
            return coarse(found) & (found.replicates * points < self.samples)

        found = average(replicate, number, at_once, again=None if self.precision is None else again)
        status = first_status(
            (~jnp.isfinite(optax.tree.norm(constant(found.mean))), Status.INVALID_INPUT),
            (self.precision is not None and coarse(found), Status.TOO_FEW_SAMPLES),
        )
        value, error = nan_if_failed(status, found.mean), constant(found).standard_error()
        return Estimate(value, error, found.replicates * points, status=status)


def as_samples(samples: Any) -> int:
    return as_count("samples", samples, least=2, most=_MOST_SAMPLES)


def as_sampling(samples: Any, precision: Any, chunk_size: Any, stratify: bool) -> Sampling:
    if samples is None:
        samples = DEFAULT_SAMPLES if precision is None else _PRECISION_SAMPLES
    return Sampling(
        as_samples(samples),
        None if precision is None else as_scalar("precision", precision),
        None if chunk_size is None else as_count("chunk_size", chunk_size),
        bool(stratify),
    )


def _the_risk(risk: Callable[[Any], Array], state: Any) -> Array:
    return risk(state)


def _the_gradient(risk: Callable[[Any], Array], state: Any) -> Any:
    return jax.grad(risk)(state)


def _the_product(direction: Any, risk: Callable[[Any], Array], state: Any) -> Any:
    return jax.jvp(jax.grad(risk), (state,), (direction,))[1]


def _estimate(
    key: PRNGKeyArray, problem: AbstractProblem, w: Any, sampling: Sampling, quantity: Quantity
) -> Estimate:
    return sampling.estimate(key, MaskedLoss(problem.network(w), w), w, quantity)


def estimate_risk(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    *,
    samples: int | None = None,
    precision: ArrayLike | None = None,
    chunk_size: int | None = None,
    stratify: bool = True,
    throw: bool = True,
) -> Estimate:
    """The risk by Monte Carlo over masks. Memory does not grow with the number of samples.

    Args:
        samples: how many masks to draw, 4096 by default. With `precision` it is the cap.
        precision: draw until the standard error is at most this.
        chunk_size: how many masks to `vmap` at once. The default suits the device.
        stratify: draw the masks in lattices, which cancels most of the variance at no cost.

    >>> estimate = jd.estimate_risk(key, problem, w, precision=1e-3)
    >>> print(abs(estimate.value - jd.risk(problem, w)) < 4 * estimate.standard_error < 4e-3)
    True
    """
    sampling = as_sampling(samples, precision, chunk_size, stratify)
    return call(_estimate, key, problem, checked(problem, w), sampling, _the_risk, throw=throw)


def estimate_gradient(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    *,
    samples: int | None = None,
    precision: ArrayLike | None = None,
    chunk_size: int | None = None,
    stratify: bool = True,
    throw: bool = True,
) -> Estimate:
    """The gradient of `estimate_risk`, with its options. `precision` bounds the errors' norm.

    >>> jd.estimate_gradient(key, problem, w).standard_error.w1.shape
    (4, 3)
    """
    sampling = as_sampling(samples, precision, chunk_size, stratify)
    return call(_estimate, key, problem, checked(problem, w), sampling, _the_gradient, throw=throw)


def estimate_hvp(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    direction: Any,
    *,
    samples: int | None = None,
    precision: ArrayLike | None = None,
    chunk_size: int | None = None,
    stratify: bool = True,
    throw: bool = True,
) -> Estimate:
    """The Hessian times `direction`, which is shaped like the weights; as `estimate_gradient`.

    >>> jd.estimate_hvp(key, problem, w, w).value.w2.shape
    (2, 4)
    """
    w, sampling = checked(problem, w), as_sampling(samples, precision, chunk_size, stratify)
    product = jax.tree_util.Partial(_the_product, models.as_direction(direction, w))
    return call(_estimate, key, problem, w, sampling, product, throw=throw)


def _sample_masks(key: PRNGKeyArray, problem: AbstractProblem, w: Any) -> Masks:
    return Masks().times(MaskedLoss(problem.network(w), w).draw(key))


def sample_masks(key: PRNGKeyArray, problem: AbstractProblem, w: Any) -> Masks:
    """One draw of the problem's filter, by the names of the leaves: it shows what is masked.

    >>> {name: mask.shape for name, mask in jd.sample_masks(key, problem, w).weights.items()}
    {'w2': (1, 4)}
    """
    return call(_sample_masks, key, problem, checked(problem, w))
