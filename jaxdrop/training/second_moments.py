"""The second moment S of SGD's distance from a minimizer, in a few numbers at any size.

With K the Hessian and g the gradient of one draw's loss, and H the mean of K, a step changes S by

    -step (H S + S H) + step^2 (E[K S K] + E[g g'])

S is as large as H, so this is solved in a subspace, by Galerkin's method. S may be any matrix on
the stiffest modes and on the directions into which K scatters those, plus a multiple of the
identity on the other modes, for which a few random probes stand.

Very slow modes are left out, like those along the minimizers. The linear theory lets noise
grow in them at almost any step, but a real run only drifts there.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from jaxdrop.numerics import chunks
from jaxdrop.numerics.damping import damped
from jaxdrop.numerics.derivatives import without_derivative
from jaxdrop.numerics.lanczos import top_eigenpair
from jaxdrop.numerics.linalg import divide_or_zero
from jaxdrop.numerics.status import Status, first_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.coordinates import AbstractCoordinates, Span
from jaxdrop.problems.curvature.products import (
    PRODUCTS_AT_ONCE,
    Operator,
    hessian_rows,
    hessian_times,
)
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.masked import MaskedLoss
from jaxdrop.problems.sampling import Sampling
from jaxdrop.training.outliers import outliers_rho

DEFAULT_DRAWS = 512
# Of the largest curvature. The draws' error is far larger, wherever there is noise.
TOP_TOLERANCE = 1e-3
_MODES, _PROBES, _POWER_STEPS, _SCATTERING_DRAWS = 24, 16, 12, 64
# The slowest mode that counts, as a share of the stiffest. At 0.001 the limit was up to six times
# under that of real runs with weak weight decay; at 0.03 it was up to a third over.
_SLOWEST = 0.01
_NUMBERS_AT_ONCE = 2**18
# How far from 1 the filter may be on the modes that count.
_RIPPLE = 0.03


class Moment(NamedTuple):
    """A matrix on the subspace's modes, and a factor on the identity outside it."""

    modes: Float[Array, "k k"]
    rest: Float[Array, ""]


class SecondMoments(NamedTuple):
    """The operators above, on moments that are scaled so that `(H S + S H) / 2` is the identity.

    Attributes:
        scales: what a scaled `Moment` is multiplied by to give S. Zero for what is left out.
        curvatures: H, so that half its product with S is the excess risk.
        stiffest: the projector on the stiffest modes, among the subspace's.
        hessians, gradients: each draw's K and g, on the modes and then the probes. K is in units
            of `largest`, and in float32, whose rounding is far under the draws' error.
        rows: the same K side by side, so that `E[K S K]` is two plain matrix products.
        largest: the top eigenvalue of H.
        least_rho: what rho is at least: that, or what a few examples make it.
    """

    scales: Moment
    curvatures: Moment
    stiffest: Float[Array, "k k"]
    hessians: Float[Array, "draws size size"]
    rows: Float[Array, "size draws size"]
    gradients: Float[Array, "draws size"]
    largest: Float[Array, ""]
    least_rho: Float[Array, ""]
    status: Int32[Array, ""]

    def _scaled(self, moment: Moment) -> Moment:
        return jax.tree.map(jnp.multiply, self.scales, moment)

    def _as_matrix(self, moment: Moment) -> Float[Array, "size size"]:
        modes, rest = self._scaled(moment)
        return jax.scipy.linalg.block_diag(modes, rest * jnp.eye(_PROBES, dtype=rest.dtype))

    def _from_matrix(self, matrix: Float[Array, "size size"]) -> Moment:
        count = len(self.scales.modes)
        return self._scaled(Moment(matrix[:count, :count], jnp.trace(matrix[count:, count:])))

    def _halves(self, hessians: Array, moment: Moment) -> Array:
        """Each `K S`, laid out as these `hessians` are."""
        matrix = (self.largest * self._as_matrix(moment)).astype(hessians.dtype)
        return (hessians.reshape(-1, len(matrix)) @ matrix).reshape(hessians.shape)

    def amplified(self, moment: Moment) -> Moment:
        """`E[K S K]`."""
        draws, size, _ = self.hessians.shape
        image = self._halves(self.rows, moment).reshape(size, -1) @ self.hessians.reshape(-1, size)
        image = image.astype(self.largest.dtype) * self.largest / draws
        return self._from_matrix((image + image.T) / 2)

    def amplifications(self, moment: Moment) -> Float[Array, " draws"]:
        """`<S, K S K>` for each draw."""
        halves = self._halves(self.hessians, moment)
        return jnp.sum(halves * halves.mT, axis=(1, 2)).astype(self.largest.dtype)

    def on_stiffest(self, moment: Moment) -> Moment:
        """Without its part along the directions that were added to the stiffest modes."""
        scales = self.scales.modes
        kept = self.stiffest @ (scales * moment.modes) @ self.stiffest
        return moment._replace(modes=divide_or_zero(kept, scales, scales > 0))

    def noise(self) -> Moment:
        """`E[g g']`."""
        return self._from_matrix(self.gradients.T @ self.gradients / len(self.gradients))

    def excess_risk(self, moment: Moment) -> Float[Array, ""]:
        return ravel_pytree(self._scaled(moment))[0] @ ravel_pytree(self.curvatures)[0] / 2


def is_sloped(coordinates: AbstractCoordinates, state: Any) -> Bool[Array, ""]:
    """Whether the gradient is too large for a minimizer's."""
    slope = optax.tree.norm(coordinates.gradient(state))
    return slope > tolerances(state).minimizer * coordinates.units(state)[1]


def _dominant_rows(times: Operator, start: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """By subspace iteration. Unlike Lanczos it finds each copy of a repeated eigenvalue."""
    return jax.lax.fori_loop(0, _POWER_STEPS, lambda _, rows: _orthonormal(times(rows)), start)


def _orthonormal(rows: Float[Array, "k n"]) -> Float[Array, "at_most_k n"]:
    return jnp.linalg.qr(rows.T)[0].T


def second_moments(
    key: PRNGKeyArray, problem: AbstractProblem, w: Any, batch_size: int | None, sampling: Sampling
) -> SecondMoments:
    problem, w = without_derivative((problem, w), "a stable step and a floor have no derivative")
    masked = MaskedLoss(problem.network(w).for_batches(batch_size), w, batch_size)
    coordinates, state = problem.coordinates(w, Span.ALL)
    gradient, point, unravel = coordinates.flattened(state)
    count, (start_key, draw_key, outlier_key) = min(_MODES, len(point)), jax.random.split(key, 3)
    start = jax.random.normal(start_key, (count + _PROBES, len(point)), point.dtype)

    # A small network is bound by the number of calls, so it takes many products in each.
    at_once = max(_NUMBERS_AT_ONCE // masked.chunk_sizes.numbers, PRODUCTS_AT_ONCE)

    def times(rows: Array) -> Array:
        return hessian_rows(gradient, point, rows, at_once)

    loss, frozen = sampling.lattices(draw_key, masked).risk, problem.partition(w)[1]

    @jax.jit
    def noisy_gradient(index: Array, point: Array) -> Array:
        return jax.grad(lambda x: loss(eqx.combine(unravel(x), frozen), index))(point)

    def noisy_times(index: Array, rows: Array) -> Array:
        return hessian_rows(functools.partial(noisy_gradient, index), point, rows, at_once)

    def scatter(index: Array, _: None) -> Array:
        images = noisy_times(sampling.samples + index, stiffest)
        return (stiffest @ images.T) @ images

    mean = functools.partial(hessian_times, gradient, point)
    top = top_eigenpair(mean, start[0], tolerance=TOP_TOLERANCE)
    low, high = _SLOWEST * top.value, 1.05 * top.value
    stiffest = _dominant_rows(times, start[:count])
    others = chunks.running_sum(scatter, _SCATTERING_DRAWS, at_once // count)
    others = jnp.concatenate([others - others @ stiffest.T @ stiffest, start[count:]])
    scattered, probes = jnp.split(
        others - damped(times, others, low, high, _RIPPLE, low > 0), [count]
    )
    basis = _orthonormal(jnp.concatenate([stiffest, scattered]))
    probes = (probes - probes @ basis.T @ basis) / _PROBES**0.5
    images, probe_images = jnp.split(times(jnp.concatenate([basis, probes])), [len(basis)])
    (values, mixes), rest = jnp.linalg.eigh(basis @ images.T), jnp.vdot(probes, probe_images)

    rows = jnp.concatenate([mixes.T @ basis, probes])
    # A probe stands for many modes only together with another one.
    among = jnp.pad(jnp.ones((_PROBES,) * 2, jnp.float32), (len(basis), 0))
    pairs = 1 - among + (among - jnp.diag(jnp.diagonal(among))) / (1 - 1 / _PROBES) ** 0.5

    def draw(index: Array) -> tuple[Array, Array]:
        images = (noisy_times(index, rows) / top.value).astype(jnp.float32)
        hessian = pairs * (images @ rows.astype(jnp.float32).T)
        return hessian, rows @ noisy_gradient(index, point)

    draws = jnp.arange(sampling.samples, dtype=jnp.int32)
    hessians, gradients = chunks.map_over(draw, draws, at_once // len(rows))
    counted, means = values > low, (values[:, None] + values[None]) / 2
    scales = Moment(
        divide_or_zero(1.0, jnp.sqrt(jnp.abs(means)), counted[:, None] & counted[None]),
        divide_or_zero(1.0, jnp.sqrt(jnp.abs(rest)), rest > low),
    )
    status = first_status(
        (~jnp.isfinite(top.value) | ~jnp.isfinite(jnp.sum(hessians)), Status.INVALID_INPUT),
        (is_sloped(coordinates, state) | (values[0] < -low) | ~(low > 0), Status.NOT_A_MINIMIZER),
    )
    least_rho = top.value
    if batch_size is not None:

        def of_example(point: Array, key: Array, index: Array) -> Array:
            return masked.of_example(eqx.combine(unravel(point), frozen), key, index)

        data = jax.jit(of_example), masked.examples, batch_size, point
        least_rho = jnp.fmax(least_rho, outliers_rho(outlier_key, *data, mean, top.value))
    curvatures = Moment(jnp.diag(values), rest)
    return SecondMoments(
        scales,
        curvatures,
        mixes[:count].T @ mixes[:count],
        hessians,
        hessians.swapaxes(0, 1),
        gradients,
        top.value,
        least_rho,
        status,
    )
