"""The minimum of a small smooth convex function whose domain may have an edge.

Optimistix's Newton solver takes whole steps, which leave such a domain.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.numerics import trees

_MAX_STEPS, _LEAST_SHARE = 100, 2.0**-30


def minimise_convex(function: Callable[[Array], Array], start: Float[Array, " n"]) -> Array:
    """Damped Newton steps. `function` is NaN outside its domain, and so is a failed result.

    The derivative is implicit, from the gradient being zero.
    """
    epsilon = trees.epsilon(start)

    def inverse(linear: Callable[[Array], Array], vector: Array) -> Array:
        return jnp.linalg.pinv(jax.jacfwd(linear)(vector), hermitian=True) @ vector

    def solve(gradient: Callable[[Array], Array], start: Array) -> Array:
        def newton(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            point, _, count = carry
            slope, hessian = jax.linearize(gradient, point)
            step = inverse(hessian, slope)
            value, gain = function(point), slope @ step

            def too_long(share: Array) -> Array:
                reached, there = jax.value_and_grad(function)(point - share * step)
                # Lower, or still downhill: near the minimum, values differ by less than rounding.
                good = (reached < value) | (jnp.abs(there @ step) <= gain / 2)
                return ~(good & jnp.isfinite(reached)) & (gain > epsilon) & (share > _LEAST_SHARE)

            share = jax.lax.while_loop(too_long, lambda share: share / 2, jnp.ones_like(gain))
            return point - share * step, gain, count + 1

        def going(carry: tuple[Array, Array, Array]) -> Array:
            return (carry[1] > epsilon) & (carry[2] < _MAX_STEPS)

        point, gain, _ = jax.lax.while_loop(
            going, newton, (start, jnp.ones((), start.dtype), jnp.int32(0))
        )
        return jnp.where(gain <= epsilon**0.5, point, jnp.nan)

    return jax.lax.custom_root(jax.grad(function), start, solve, inverse)
