"""Gamma variables within bounds, in logs, however far in a tail the bounds lie."""

import jax.numpy as jnp
from jaxtyping import Array, Float

TRIES = 6


def redraw_log_gamma(
    uniforms: Float[Array, "2 tries"],
    current: Array,
    shape: Array,
    log_rate: Array,
    low: Array,
    high: Array,
) -> Float[Array, ""]:
    """The log of a Gamma variable, given that it lies between `low` and `high`.

    Rejection from a hat over the log-concave density: flat around the mode, with tangents for
    tails. If every try fails `current` stays, which leaves its law intact and needs no loop.
    """
    centre = jnp.log(shape) - log_rate
    low, high = low - centre, high - centre
    mode = jnp.clip(0.0, low, high)
    curvature = shape * jnp.exp(mode)

    def height(at: Array) -> Array:
        return shape * (at - mode) - curvature * jnp.expm1(at - mode)

    # About where the log density has dropped by one.
    by_slope, by_curvature = 1 / jnp.abs(shape - curvature), (2 / curvature) ** 0.5 + 1 / curvature
    reach = jnp.minimum(by_slope, jnp.stack([by_curvature, jnp.log1p(by_curvature)]))
    ends = jnp.clip(mode + jnp.array([-1.0, 1.0]) * reach, low, high)
    heights, slopes = height(ends), -shape * jnp.expm1(ends)
    cut_off = ends == jnp.stack([low, high])
    left, right = jnp.where(cut_off, 0, jnp.exp(heights) / jnp.abs(slopes))

    flat = ends[1] - ends[0]
    mass = uniforms[0] * (left + flat + right) - left
    side = (mass > flat).astype(jnp.int32)
    in_tail = (mass < 0) | (mass > flat)
    fall = jnp.log1p(-jnp.where(mass < 0, -mass / left, (mass - flat) / right))
    proposals = jnp.where(in_tail, ends[side] + fall / slopes[side], ends[0] + mass)
    hat = jnp.where(in_tail, heights[side] + fall, 0)
    accepted = jnp.log(uniforms[1]) < height(proposals) - hat
    accepted &= (low <= proposals) & (proposals <= high)
    return jnp.where(accepted.any(), centre + proposals[accepted.argmax()], current)
