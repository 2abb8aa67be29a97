"""Bisection. Optimistix's lowers to five times the operations, and takes longer to compile."""

from collections.abc import Callable

import jax
import optax
from jaxtyping import Array, Float


def bisect(function: Callable[[Array], Array], low: Array, high: Array) -> Float[Array, ""]:
    """Where `function` turns from negative to positive, to the last digit of the interval."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        return optax.tree.where(function(middle) < 0, (middle, ends[1]), (ends[0], middle))

    return jax.lax.fori_loop(0, 60, halve, (low, high))[0]
