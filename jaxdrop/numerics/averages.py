"""Means and spreads in one pass and in constant memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int32

from jaxdrop.numerics import chunks, trees
from jaxdrop.numerics.linalg import divide_or_zero


class Average(NamedTuple):
    """A count, a mean and the sum of squared deviations from it, for each entry of a pytree."""

    replicates: Int32[Array, ""]
    mean: Any
    squares: Any

    @classmethod
    def empty(cls, like: Any) -> "Average":
        zeros = jax.tree.map(jnp.zeros_like, like)
        return cls(jnp.int32(0), zeros, zeros)

    def standard_error(self) -> Any:
        """With `n - 3` for `n - 1` it has the spread of Student's t, so 1.96 of it cover 95%."""

        def error(squares: Array) -> Array:
            count = self.replicates.astype(squares.dtype)
            return jnp.sqrt(squares / (count * jnp.maximum(count - 3, 1)))

        return jax.tree.map(error, self.squares)

    def including(self, values: Any, fresh: Array) -> "Average":
        """The update of Chan, Golub and LeVeque (1979), which loses no digits to the mean."""
        count = jnp.sum(fresh, dtype=jnp.int32)
        old, new = (n.astype(trees.dtype_of(values)) for n in (self.replicates, count))
        mean = optax.tree.scale(1 / new, chunks.total(values, fresh))
        squares = chunks.total(jax.tree.map(lambda x, m: (x - m[None]) ** 2, values, mean), fresh)
        gap, share = optax.tree.sub(mean, self.mean), new / (old + new)
        squares = optax.tree.add_scale(squares, old * share, jax.tree.map(jnp.square, gap))
        return Average(
            self.replicates + count,
            optax.tree.add_scale(self.mean, share, gap),
            optax.tree.add(self.squares, squares),
        )


def accumulate[Total: Any](
    replicate: Callable[[Array], Any],
    count: int,
    most: int,
    empty: Callable[[Any], Total],
    again: Callable[[Total], Array] | None = None,
) -> Total:
    """Include `replicate(index)` for `count` indices, at `most` at a time, as an `Average` does.

    `empty` makes the start from one replicate's shapes. With `again`, go on in rounds of `count`
    while it holds.
    """
    replicate = jax.jit(replicate)  # traced once, for its shape and for the loop
    number, size = chunks.split(count, most)

    def one_round(before: Total) -> Total:
        def add(chunk: Array, current: Total) -> Total:
            found = chunks.evaluate(
                lambda index, _: replicate(before.replicates + index), count, size, chunk
            )
            return current.including(*found)

        return jax.lax.fori_loop(0, number, jax.checkpoint(add, prevent_cse=False), before)

    start = empty(jax.eval_shape(replicate, jnp.int32(0)))
    if again is None:
        return one_round(start)
    return jax.lax.while_loop(lambda a: (a.replicates == 0) | again(a), one_round, start)


def mean_and_variance(
    outcome: Callable[[Array], tuple[Array, Array]], count: int, most: int
) -> tuple[Array, Array]:
    """Of a law with `count` outcomes, where `outcome(index)` is a value and its chance.

    The sums are about a centre that follows the mean, so no digits cancel. They are right for any
    centre, so it needs no derivative, and a chunk of chance zero needs no care.
    """
    outcome = jax.jit(outcome)  # traced once, for its shape and for the loop
    number, size = chunks.split(count, most)

    def add(chunk: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        centre, mass, first, second = sums
        (values, chances), fresh = chunks.evaluate(lambda i, _: outcome(i), count, size, chunk)
        chances = jnp.where(fresh, chances, 0).astype(values.dtype)
        total, pull = mass + jnp.sum(chances), jnp.tensordot(chances, values - centre[None], 1)
        moved = jax.lax.stop_gradient(centre + divide_or_zero(first + pull, total, total > 0))
        gaps, shift = values - moved[None], centre - moved
        second += shift * (2 * first + mass * shift) + jnp.tensordot(chances, gaps**2, 1)
        return moved, total, first + mass * shift + jnp.tensordot(chances, gaps, 1), second

    zero = jnp.zeros_like(jax.eval_shape(outcome, jnp.int32(0))[0])
    empty = zero, jnp.zeros((), zero.dtype), zero, zero
    centre, _, first, second = jax.lax.fori_loop(
        0, number, jax.checkpoint(add, prevent_cse=False), empty
    )
    return centre + first, second - first**2
