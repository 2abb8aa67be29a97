"""A Chebyshev polynomial that damps all but the lowest part of an operator's spectrum."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


def damped(
    operator: Callable[[Array], Array],
    start: Array,
    low: Array,
    high: Array,
    ripple: float,
    active: Array,
) -> Array:
    """The polynomial that is 1 at zero and within `ripple` of 0 on `[low, high]`, applied."""
    centre, radius = (high + low) / 2, (high - low) / 2
    angle = 2 * jnp.arctanh(jnp.sqrt(low / high))
    degree = math.log(2 / ripple) / angle

    def step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        vector, move, ratio = carry
        later = 1 / (2 * centre / radius - ratio)
        move = later * (ratio * move - 2 / radius * operator(vector))
        return vector + move, move, later

    move = -operator(start) / centre
    steps = jnp.where(active, jnp.ceil(degree), 0).astype(jnp.int32)
    return jax.lax.fori_loop(0, steps, step, (start + move, move, radius / centre))[0]
