"""Every eigenvalue, from the Hessian as a matrix."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.linalg import divide_or_zero
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.problems.general.stationary import Found, Stationary, dense_hessian, hessian_times

_RETURN_STEPS = 8


def _scaling_raises_rank(
    at: Stationary, hessian: Float[Array, "n n"], rank: Array, largest_zero: Array
) -> Bool[Array, ""]:
    """Inputs in tiny units give true eigenvalues under the zero level. Scaling rows uncovers them.

    No row is scaled up further than its own rounding error allows.
    """
    epsilon, probe = trees.epsilon(hessian), trees.generic_like(at.point)
    size = 16 * epsilon + at.zero_level / at.curvature
    nearby = at.point * (1 + size * jnp.roll(probe, 1))
    change = hessian_times(at.gradient, nearby, probe) - hessian @ probe
    # The probe can miss a row by luck, but not also the row's own length.
    floor = jnp.maximum((change / size) ** 2, jnp.sum(hessian**2, axis=1)) / at.curvature
    diagonal = jnp.maximum(jnp.abs(jnp.diagonal(hessian)), floor)
    scales = divide_or_zero(1.0, jnp.sqrt(diagonal), diagonal > 0)
    level = at.least_gap * at.zero_level / at.curvature

    def counted() -> Bool[Array, ""]:
        values = jnp.linalg.eigvalsh(hessian * jnp.outer(scales, scales))
        return jnp.sum(values > level * values[-1]) > rank

    # No zero grows by more than the largest scale squared, and no diagonal entry tops the spectrum.
    lifted, top = largest_zero * jnp.max(scales) ** 2, jnp.max(jnp.diagonal(hessian) * scales**2)
    return jax.lax.cond(lifted <= level * top, lambda: jnp.array(False), counted)


def _zeros_are_flat(
    at: Stationary, values: Array, vectors: Float[Array, "n n"], zero: Array
) -> Bool[Array, ""]:
    """Whether there are stationary points along the zeros, as there are not for `w^4`."""
    along = jnp.where(zero, trees.generic_like(values), 0)
    size = trees.epsilon(values) ** 0.2 * at.length
    offset = divide_or_zero(size * along, jnp.linalg.norm(along), zero.any())

    def step(offset: Array, _: None) -> tuple[Array, Array]:
        slope = at.gradient(at.point + vectors @ offset) @ vectors
        return offset - divide_or_zero(slope, values, ~zero), slope

    slope = jax.lax.scan(step, offset, length=_RETURN_STEPS)[1][-1]
    tangent, normal = (jnp.linalg.norm(jnp.where(part, slope, 0)) for part in (zero, ~zero))
    return ~(tangent > 100 * (normal + at.slope + at.noise))


def dense_eigenvalues(at: Stationary, count: int | None) -> Found:
    """The smallest `count` that are not zero, or all."""
    hessian = dense_hessian(at.gradient, at.point)
    values, vectors = jnp.linalg.eigh(hessian)
    zero = jnp.abs(values) <= at.zero_level
    rounding = len(values) ** 0.5 * trees.epsilon(values) * jnp.max(jnp.abs(values))
    largest_zero = jnp.max(jnp.abs(values) + rounding, where=zero, initial=0)
    hidden = _scaling_raises_rank(at, hessian, jnp.sum(~zero), largest_zero)
    status = first_status(
        (hidden, at_precision(values.dtype, Status.NO_GAP)),
        (~_zeros_are_flat(at, values, vectors, zero), Status.NOT_EXPONENTIAL),
    )
    padded = jnp.where(zero, jnp.inf, values)
    order = jnp.argsort(padded)[:count]
    wanted = vectors[:, order]
    return Found(
        padded[order],
        jnp.linalg.norm(hessian @ wanted - wanted * values[order][None], axis=0),
        wanted[:, 0],
        jnp.sum(zero, dtype=jnp.int32),
        jnp.zeros_like(at.slope),
        lambda vector: vectors @ jnp.where(zero, 0, vector @ vectors),
        status,
    )
