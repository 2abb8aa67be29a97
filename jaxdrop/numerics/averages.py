"""The mean of independent replicates and its standard error, in constant memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdrop.numerics import chunks, trees


class Average(NamedTuple):
    """A count, a mean and the sum of squared deviations from it, for each entry of a pytree."""

    replicates: Int32[Array, ""]
    mean: Any
    squares: Any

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
        mean = trees.scale(1 / new, chunks.total(values, fresh))
        squares = chunks.total(jax.tree.map(lambda x, m: (x - m[None]) ** 2, values, mean), fresh)
        gap, share = trees.subtract(mean, self.mean), new / (old + new)
        squares = trees.add(squares, jax.tree.map(jnp.square, gap), old * share)
        return Average(
            self.replicates + count,
            trees.add(self.mean, gap, share),
            trees.add(self.squares, squares),
        )


def average(
    replicate: Callable[[Array], Any],
    count: int,
    most: int,
    *,
    again: Callable[[Average], Array] | None = None,
) -> Average:
    """Average `replicate(index)` over `count` indices, at `most` at a time.

    With `again`, go on in rounds of `count` while it holds.
    """
    replicate = jax.jit(replicate)  # traced once, for its shape and for the loop
    number, size = chunks.split(count, most)

    def one_round(before: Average) -> Average:
        def add(chunk: Array, current: Average) -> Average:
            found = chunks.evaluate(
                lambda index, _: replicate(before.replicates + index), count, size, chunk
            )
            return current.including(*found)

        return jax.lax.fori_loop(0, number, jax.checkpoint(add, prevent_cse=False), before)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(replicate, jnp.int32(0)))
    empty = Average(jnp.int32(0), zeros, zeros)
    if again is None:
        return one_round(empty)
    return jax.lax.while_loop(lambda a: (a.replicates == 0) | again(a), one_round, empty)
