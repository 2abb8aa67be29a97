"""Extreme eigenvalues of a symmetric operator, by thick-restart Lanczos.

Wu and Simon (2000), SIAM J. Matrix Anal. Appl. 22(2). Memory is a fixed number of vectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxdrop.numerics import linalg, trees
from jaxdrop.numerics.branches import in_any_lane

_LARGE_BASIS = 2**18


class RitzPair(NamedTuple):
    """An approximate eigenpair. Some eigenvalue lies within `residual` of `value`."""

    value: Float[Array, ""]
    vector: Any
    residual: Float[Array, ""]


class RitzPairs(NamedTuple):
    """Several, the most wanted first. The vectors are rows."""

    values: Float[Array, " kept"]
    vectors: Float[Array, "kept n"]
    residuals: Float[Array, " kept"]


class _Krylov(NamedTuple):
    basis: Float[Array, "rows n"]
    projection: Float[Array, "size size"]
    remainder: Float[Array, ""]
    residuals: Float[Array, " kept"]
    cycles: Int[Array, ""]


def _with_row(matrix: Array, index: Array, row: Array) -> Array:
    """`matrix.at[index].set(row)`, without the three kernels that check the index."""
    return jax.lax.dynamic_update_index_in_dim(matrix, row, index, 0, allow_negative_indices=False)


def _orthogonalised(
    image: Float[Array, " n"], basis: Float[Array, "rows n"], column: Array
) -> tuple[Float[Array, " rows"], Float[Array, " n"], Float[Array, ""]]:
    """The overlaps of row `column`'s image with the basis, the rest, and the rest's length.

    Reading a large basis is most of a step's time. With the last two rows taken out first, one pass
    does, unless it cancels much (Daniel, Gragg, Kaufman and Stewart, 1976).
    """

    def take_out(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        overlaps, rest, _, passes = carry
        more = basis @ rest
        rest = rest - more @ basis
        length = jnp.linalg.norm(rest)
        return overlaps + more, rest, length, passes + jnp.where(more @ more > length**2, 1, 2)

    overlaps, counters = jnp.zeros(len(basis), image.dtype), (jnp.zeros((), image.dtype), 0)
    if basis.size < _LARGE_BASIS:  # two passes compile faster than the loop
        return take_out(take_out((overlaps, image, *counters)))[:3]
    first = jnp.maximum(column - 1, 0)
    last_two = jax.lax.dynamic_slice_in_dim(basis, first, 2)
    local = last_two @ image
    overlaps = jax.lax.dynamic_update_slice_in_dim(overlaps, local, first, 0)
    start = overlaps, image - local @ last_two, *counters
    return jax.lax.while_loop(lambda carry: carry[3] < 2, take_out, start)[:3]


def ritz_pairs(
    operator: Callable[[Array], Array],
    first: Float[Array, " n"],
    *,
    unsettled: Callable[[Array, Array], Array],
    size: int,
    max_cycles: int,
    rank: Callable[[Array], Array] | None = None,
    orthogonal_to: Float[Array, "locked n"] | None = None,
) -> RitzPairs:
    """Iterate from `first` while `unsettled(values, residuals)`, or for `max_cycles` restarts.

    Each time the basis of `size` vectors is full, half are kept: the largest, or those for which
    `rank(values)` is least. The rows `orthogonal_to`, orthonormal or zero, are projected out on
    both sides of the operator: they ride along at the end of the basis.
    """
    kept, locked = size // 2, first[None][:0] if orthogonal_to is None else orthogonal_to
    first = first - (locked @ first) @ locked

    def as_basis(rows: Float[Array, "k n"]) -> Float[Array, "rows n"]:
        return jnp.concatenate([jnp.pad(rows, ((0, size + 1 - len(rows)), (0, 0))), locked])

    def extend(column: Array, krylov: _Krylov) -> _Krylov:
        basis = krylov.basis
        overlaps, rest, length = _orthogonalised(operator(basis[column]), basis, column)
        # Once the space is exhausted the rest is noise that cannot be made orthogonal.
        exhausted = length <= trees.epsilon(first) * jnp.linalg.norm(overlaps)
        if len(first) < len(basis):
            # That noise can pass the test, depending on how XLA rounds. A count cannot.
            exhausted |= column + 1 + jnp.sum(locked.any(axis=1), dtype=column.dtype) >= len(first)
        direction = jnp.where(exhausted, 0, rest / length)
        return _Krylov(
            _with_row(basis, column + 1, direction),
            _with_row(krylov.projection, column, overlaps[:size]),
            length,
            krylov.residuals,
            krylov.cycles,
        )

    def cycle(krylov: _Krylov) -> _Krylov:
        # Lanes start together. With a bound for each, every step would copy the whole basis.
        filled = jnp.where(in_any_lane(krylov.cycles == 0), 0, kept)
        krylov = jax.lax.fori_loop(filled, size, extend, krylov)
        values, vectors = jnp.linalg.eigh(krylov.projection, UPLO="L", symmetrize_input=False)
        order = slice(None, None, -1) if rank is None else jnp.argsort(rank(values))
        values, vectors = values[order][:kept], vectors[:, order][:, :kept]
        basis = jnp.concatenate(
            [linalg.transposed(vectors) @ krylov.basis[:size], krylov.basis[size, None]]
        )
        return _Krylov(
            as_basis(basis),
            jnp.diag(jnp.pad(values, (0, size - kept))),
            krylov.remainder,
            krylov.remainder * jnp.abs(vectors[-1]),
            krylov.cycles + 1,
        )

    def going(krylov: _Krylov) -> Array:
        values = jnp.diagonal(krylov.projection)[:kept]
        return (krylov.cycles == 0) | (
            unsettled(values, krylov.residuals) & (krylov.cycles < max_cycles)
        )

    initial = _Krylov(
        as_basis(first[None] / jnp.linalg.norm(first)),
        jnp.zeros((size, size), first.dtype),
        jnp.zeros((), first.dtype),
        jnp.zeros(kept, first.dtype),
        jnp.array(0),
    )
    final = jax.lax.while_loop(going, cycle, initial)
    return RitzPairs(jnp.diagonal(final.projection)[:kept], final.basis[:kept], final.residuals)


def top_eigenpair(
    operator: Callable[[Any], Any],
    start: Any,
    *,
    tolerance: float,
    size: int = 20,
    max_cycles: int = 200,
    orthogonal_to: Any = None,
    ignore_below: Float[Array, ""] | None = None,
) -> RitzPair:
    """Iterate on pytrees from `start` until the residual is under `tolerance` times the value.

    The caller must test the residual again, since the iteration also ends after `max_cycles`
    restarts, on NaN, or once the value is plainly under `ignore_below`.
    """
    first, unravel = ravel_pytree(start)
    locked = None if orthogonal_to is None else ravel_pytree(orthogonal_to)[0][None]

    def unsettled(values: Array, residuals: Array) -> Array:
        large = residuals[0] > tolerance * jnp.abs(values[0])
        if ignore_below is not None:
            # A basis of 20 vectors magnifies an eigenvalue a fifth above the rest 1e7 times.
            large &= 1.2 * (values[0] + residuals[0]) > ignore_below
        return large

    values, vectors, residuals = ritz_pairs(
        lambda vector: ravel_pytree(operator(unravel(vector)))[0],
        first,
        unsettled=unsettled,
        size=size,
        max_cycles=max_cycles,
        orthogonal_to=None if locked is None else locked / jnp.linalg.norm(locked),
    )
    return RitzPair(values[0], unravel(vectors[0]), residuals[0])
