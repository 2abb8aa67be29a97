"""The eigenvalues just above a shift, by Lanczos on the inverse."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.lanczos import RitzPairs, ritz_pairs
from jaxdrop.problems.curvature.products import Operator, Vector

_MAX_CYCLES = 50
# A value whose relative error is over this is left out.
_LEAST_ACCURACY = 1e-3


def just_above(
    solve: Operator, shift: Array, like: Vector, count: int, noise: float, active: Array
) -> tuple[RitzPairs, Bool[Array, ""]]:
    """`solve` inverts `H - shift` with the relative error `noise`. Also gives whether it settled.

    The values are ascending, with infinity for padding.
    """
    tolerance = trees.epsilon(like) ** 0.5

    def unsettled(values: Array, residuals: Array) -> Array:
        allowed = tolerance * values[:count] + noise * values[0]
        return active & jnp.any((values[:count] > 0) & (residuals[:count] > allowed))

    generic = trees.generic_like(like)
    # Near 1, or the squares in a norm could overflow.
    unit = jnp.max(jnp.abs(solve(generic)))
    inverses, vectors, residuals = ritz_pairs(
        lambda vector: solve(vector) / unit,
        generic,
        unsettled=unsettled,
        size=2 * max(2 * count, 10),
        max_cycles=_MAX_CYCLES,
    )
    inverses, vectors, residuals = inverses[:count], vectors[:count], residuals[:count]
    # Lanczos leaves like rounding in every entry; a solve makes each right in its own scale.
    vectors = jax.lax.map(solve, vectors) / unit
    vectors /= jnp.linalg.norm(vectors, axis=1, keepdims=True)
    errors: Float[Array, " count"] = (residuals + noise * inverses[0]) / inverses
    real = (inverses > 0) & (errors < _LEAST_ACCURACY)
    distances = 1 / (inverses * unit)
    pairs = RitzPairs(jnp.where(real, shift + distances, jnp.inf), vectors, errors * distances)
    return pairs, real[0]
