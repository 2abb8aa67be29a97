"""The smallest non-zero eigenvalues, from Hessian-vector products.

Lanczos proposes them, and drops each zero that rounding brings back. A polynomial then damps
everything from the smallest of them upwards, out of a few generic vectors. What remains must be
null, which certifies that nothing smaller was missed, and its rank counts the zeros.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.numerics.lanczos import ritz_pairs
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.problems.general.stationary import Found, Stationary

_MAX_CYCLES = 2000


def _damped(
    operator: Callable[[Array], Array], start: Array, low: Array, high: Array, active: Array
) -> Array:
    """The Chebyshev polynomial that is 1 at zero and negligible on `[low, high]`, applied."""
    centre, radius = (high + low) / 2, (high - low) / 2
    angle = 2 * jnp.arctanh(jnp.sqrt(low / high))
    # What is left then adds less than rounding to a quadratic form.
    degree = jnp.log(4 * start.shape[-1] / trees.epsilon(start)).astype(angle.dtype) / 2 / angle

    def step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        vector, move, ratio = carry
        later = 1 / (2 * centre / radius - ratio)
        move = later * (ratio * move - 2 / radius * operator(vector))
        return vector + move, move, later

    move = -operator(start) / centre
    steps = jnp.where(active, jnp.ceil(degree), 0).astype(jnp.int32)
    return jax.lax.fori_loop(0, steps, step, (start + move, move, radius / centre))[0]


def _rank(null: Float[Array, "probes n"]) -> tuple[Int32[Array, ""], Float[Array, ""]]:
    """The dimension that generic vectors were projected on: exact if there were more of them."""
    squares = jnp.linalg.eigvalsh(null @ null.T)
    rank = jnp.sum(squares > trees.epsilon(null) ** 0.5, dtype=jnp.int32)
    estimate = jnp.maximum(jnp.mean(squares), len(null))
    return trees.where(
        rank < len(null),
        (rank, jnp.zeros_like(estimate)),
        (jnp.round(estimate).astype(jnp.int32), jnp.sqrt(2 * estimate / len(null))),
    )


def smallest_eigenvalues(
    at: Stationary, count: int, probes: int, symmetries: Float[Array, "known n"]
) -> Found:
    """`symmetries` are null vectors in rows, orthonormal or zero. They are shifted to the top."""
    level, epsilon = at.zero_level, trees.epsilon(at.point)

    def shift(rows: Array) -> Array:
        return 1.5 * at.curvature * (rows @ symmetries.T) @ symmetries

    def operator(vector: Array) -> Array:
        return at.hessian(vector) + shift(vector)

    def row_operator(rows: Array) -> Array:
        return at.hessian_rows(rows) + shift(rows)

    def padded(values: Array) -> Array:
        return jnp.where((jnp.abs(values) <= level) | (values > at.curvature), jnp.inf, values)

    def allowed(values: Array) -> Array:
        return epsilon**0.5 * jnp.abs(values) + level

    def unsettled(values: Array, residuals: Array) -> Array:
        values, residuals = padded(values[:count]), residuals[:count]
        return at.near & (values[0] > 0) & jnp.any(residuals > allowed(values) / 2)

    generic = trees.generic_like(at.point)
    size = 2 * max(2 * count, 20)
    values, vectors, _ = ritz_pairs(
        operator, generic, unsettled=unsettled, size=size, max_cycles=_MAX_CYCLES, rank=padded
    )
    values, vectors = values[:count], vectors[:count]
    residuals = jnp.linalg.norm(row_operator(vectors) - values[:, None] * vectors, axis=1)
    values = padded(values)
    settled = jnp.all(residuals <= 10 * allowed(values))

    active = at.near & settled & jnp.isfinite(values[0]) & (values[0] >= at.least_gap * level)
    low, high = 0.9 * values[0], at.curvature * (1.6 if len(symmetries) else 1)
    shifted = jax.vmap(lambda by: jnp.roll(generic, by))(jnp.arange(1, probes + 1))
    null = _damped(row_operator, shifted, low, high, active)
    missed = ~(jnp.abs(jnp.vdot(null, row_operator(null))) <= level * (jnp.vdot(null, null) + 1))
    zeros, zeros_error = _rank(null)

    def normal_part(vector: Array) -> Array:
        known = (symmetries @ vector) @ symmetries
        return vector - known - _damped(operator, vector, low, high, active)

    status = first_status(
        (~settled, Status.UNRESOLVED), (missed, at_precision(level.dtype, Status.NO_GAP))
    )
    zeros += jnp.round(jnp.sum(symmetries**2)).astype(jnp.int32)
    return Found(values, residuals, vectors[0], zeros, zeros_error, normal_part, status)
