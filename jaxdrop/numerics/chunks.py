"""Loops that `vmap` a few items at a time, so that memory does not grow with their number.

The last chunk overlaps the one before it. `lax.map` would compile its remainder a second time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

Item = Callable[[Array, Any], Any]


def split(count: int, most: int) -> tuple[int, int]:
    """The number of chunks and their common size, for `count` items and at `most` in each."""
    chunks = -(-count // max(most, 1))
    return chunks, -(-count // chunks)


def evaluate(
    function: Item, count: int, size: int, chunk: Array | int, data: Any = None
) -> tuple[Any, Bool[Array, " size"]]:
    """`function(index, row of data)` over one chunk, and which items no earlier chunk had."""
    start = jnp.minimum(jnp.asarray(chunk, jnp.int32) * size, count - size)
    indices = start + jnp.arange(size, dtype=jnp.int32)
    if size < count:
        data = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), data)
    if size == 1:  # on a CPU, a batch of one is much slower than no batch
        value = function(*jax.tree.map(lambda leaf: leaf[0], (indices, data)))
        return jax.tree.map(lambda leaf: leaf[None], value), jnp.ones(1, bool)
    return jax.vmap(function)(indices, data), indices >= jnp.asarray(chunk, jnp.int32) * size


def total(values: Any, fresh: Bool[Array, " size"]) -> Any:
    """The sum of the fresh items of a chunk."""
    return jax.tree.map(lambda leaf: jnp.sum(jnp.moveaxis(leaf, 0, -1), -1, where=fresh), values)


def sum_over(function: Item, count: int, most: int, data: Any = None) -> Array:
    """The sum of a small `function(index, row of data)`. Its derivatives are chunked too."""
    chunks, size = split(count, most)

    def partial_sum(chunk: Array | int) -> Array:
        return total(*evaluate(function, count, size, chunk, data))

    if chunks == 1:
        return partial_sum(0)
    indices = jnp.arange(chunks, dtype=jnp.int32)
    return jnp.sum(jax.lax.map(jax.checkpoint(partial_sum, prevent_cse=False), indices), axis=0)


def running_sum(function: Item, count: int, most: int) -> Array:
    """The sum of a large `function(index, None)`, of which only one chunk is held."""
    chunks, size = split(count, most)
    function = jax.jit(function)  # traced once, for its shape and for the loop

    def add(chunk: Array, so_far: Array) -> Array:
        return so_far + total(*evaluate(function, count, size, chunk))

    return jax.lax.fori_loop(
        0, chunks, add, jnp.zeros_like(function.eval_shape(jnp.int32(0), None))
    )


def map_over(
    function: Callable[[Array], Any], rows: Array, most: int, *, checkpoint: bool = False
) -> Any:
    """`vmap(function)(rows)`. With `checkpoint`, its reverse derivative is chunked too."""
    count = len(rows)
    chunks, size = split(count, most)

    def of(chunk: Array | int) -> Any:
        return evaluate(lambda _, row: function(row), count, size, chunk, rows)[0]

    def joined(stacked: Array) -> Array:
        whole = stacked.reshape(-1, *stacked.shape[2:])
        if not (overlap := chunks * size - count):
            return whole
        return jnp.concatenate([whole[:-size], stacked[-1, overlap:]])

    if chunks == 1:
        return of(0)
    each = jax.checkpoint(of, prevent_cse=False) if checkpoint else of
    return jax.tree.map(joined, jax.lax.map(each, jnp.arange(chunks, dtype=jnp.int32)))
