"""The core of the Hessian: changes of the weights within the fitted directions.

There the Hessian is `L'L`, and its non-zero eigenvalues are those of `G = L L'`, which has no
tangent space to avoid: its few null vectors are known. docs/theory.md derives both G and its
inverse.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import linalg, trees
from jaxdrop.numerics.lanczos import top_eigenpair
from jaxdrop.problems.results import Part
from jaxdrop.problems.shallow.constraints import Constraints, group_count, orthogonal_groups
from jaxdrop.problems.shallow.eigenvalues import Eigenvalues, joined, listed, rounding_error
from jaxdrop.problems.shallow.point import Point
from jaxdrop.problems.shallow.weights import Weights


class Residuals(NamedTuple):
    """A vector that G acts on: three ways to leave the minimizers."""

    product: Float[Array, "r r"]  # E, symmetric: the product W2 W1 changes
    lengths: Float[Array, " f"]  # d: the units' shares |u_i| |v_i| differ
    mismatch: Float[Array, "r f"]  # R: the two layers' frames differ


def core_size(rank: int, width: int) -> int:
    """The order of G."""
    return rank * (rank + 1) // 2 + width + rank * width


def _mismatch_power(point: Point, change: Float[Array, "r f"], sign: int) -> Float[Array, "r f"]:
    """The square root (`sign` 1) of the Hessian in the frames' difference, or its inverse (-1)."""
    shrinkage, frame = point.shrinkage, point.frame
    plain = 2 * jnp.sqrt(shrinkage.threshold)
    turning = jnp.sqrt(plain**2 + 2 * (shrinkage.shrunk[:, None] + shrinkage.shrunk[None]))
    gain = 2 / (turning + plain) if sign > 0 else -2 / ((turning + plain) * turning * plain)
    overlap = change @ frame.T
    return plain**sign * (change - point.along(change)) + (gain * (overlap - overlap.T)) @ frame


def _lift(point: Point, vector: Residuals) -> tuple[Float[Array, "r f"], Float[Array, "r f"]]:
    """L' before the scales: the sum and the difference of the two frames' changes."""
    stretch = jnp.sqrt(point.shrinkage.penalty) * vector.lengths[None]
    common = 2 * (vector.product @ point.frame + point.frame * stretch)
    return common, _mismatch_power(point, vector.mismatch, 1)


def _gram(point: Point, vector: Residuals) -> Residuals:
    """G times a vector."""
    common, difference = _lift(point, vector)
    common, difference = (
        common * point.cosh - difference * point.sinh,
        difference * point.cosh - common * point.sinh,
    )
    overlap = common @ point.frame.T
    return Residuals(
        overlap + overlap.T,
        2 * jnp.sqrt(point.shrinkage.penalty) * jnp.sum(point.frame * common, axis=0),
        _mismatch_power(point, difference, 1),
    )


def _without_null_vectors(point: Point, together: Bool[Array, "f f"], vector: Residuals) -> Residuals:
    """Project out `(-sqrt(lam) I, 1, 0)` on each orthogonal group, and E's antisymmetric part."""
    shrinkage = point.shrinkage
    root = jnp.sqrt(shrinkage.penalty)
    rows = linalg.divide_or_zero(
        point.frame, jnp.sqrt(shrinkage.shrunk)[:, None], shrinkage.fitted[:, None]
    )
    groups = together.astype(rows.dtype)
    product = (vector.product + vector.product.T) / 2
    overlaps = groups @ (vector.lengths - root * jnp.sum(rows * (product @ rows), axis=0))
    amounts = overlaps / (groups @ (1 + shrinkage.penalty * jnp.sum(rows**2, axis=0)))
    product = product + (rows * (root * amounts)[None]) @ rows.T
    return Residuals(product, vector.lengths - amounts, vector.mismatch)


def _inverse_gram(point: Point, constraints: Constraints, vector: Residuals) -> Residuals:
    """G's pseudo-inverse times a vector, by block elimination."""
    frame, shrinkage = point.frame, point.shrinkage
    root, share, tanh = jnp.sqrt(shrinkage.penalty), shrinkage.share, point.sinh / point.cosh
    vector = _without_null_vectors(point, constraints.together, vector)
    difference = _mismatch_power(point, vector.mismatch, -1)
    known = (difference * tanh - frame * (vector.lengths / (2 * root * share))[None]) @ frame.T
    product = constraints.solve(vector.product + known + known.T)
    moved = product @ frame
    parallel = jnp.sum(frame * moved, axis=0) / share
    solution = Residuals(
        product,
        vector.lengths / (4 * shrinkage.threshold * point.cosh[0]) - parallel / root,
        _mismatch_power(
            point, difference / point.cosh + 2 * tanh * (moved - frame * parallel[None]), -1
        ),
    )
    return _without_null_vectors(point, constraints.together, solution)


def _on_fitted(point: Point, vector: Residuals) -> Residuals:
    fitted = point.shrinkage.fitted[:, None]
    product = jnp.where(fitted & fitted.T, vector.product, 0)
    return Residuals(product, vector.lengths, jnp.where(fitted, vector.mismatch, 0))


def slowest_core_mode(point: Point) -> tuple[Eigenvalues, Weights, Int32[Array, ""]]:
    """The core's smallest non-zero eigenvalue zeta_W, its direction, and the extra zeros.

    Lanczos runs on the inverse. There the wanted value is the largest and the null vectors are
    at the far end, so rounding cannot bring back a false zero, and stiffness costs nothing.
    """
    constraints = Constraints(point)
    frame = point.frame
    start = trees.generic_like(Residuals(frame @ frame.T, frame[0], frame))
    top = top_eigenpair(
        lambda vector: _inverse_gram(point, constraints, _on_fitted(point, vector)),
        start,
        tolerance=trees.epsilon(frame) ** 0.6,
    )
    value = 1 / top.value
    error = value * top.residual / top.value + rounding_error(point.shrinkage.singular[0] + value)
    common, difference = _lift(point, _on_fitted(point, top.vector))
    direction = point.shrinkage.to_weights(
        (common + difference) / point.scale, (common - difference) * point.scale
    )
    return listed(value, error, 1, Part.CORE), direction, group_count(constraints.together) - 1


def _dense_gram(point: Point, size: int) -> Float[Array, "size size"]:
    """The leading block of G, with E stored as its upper triangle in an orthonormal basis."""
    rank, width = point.frame.shape
    rows, columns = np.triu_indices(rank)
    factors = jnp.asarray(np.where(rows == columns, 1, np.sqrt(2)), point.frame.dtype)

    def column(index: Array) -> Array:
        unit = jax.nn.one_hot(index, core_size(rank, width), dtype=factors.dtype)
        upper, lengths, mismatch = jnp.split(unit, [len(rows), len(rows) + width])
        half = jnp.zeros((rank, rank), unit.dtype).at[rows, columns].set(upper * factors / 2)
        vector = Residuals(half + half.T, lengths, mismatch.reshape(rank, width))
        image = _gram(point, _on_fitted(point, vector))
        pieces = [image.product[rows, columns] * factors, image.lengths, image.mismatch.ravel()]
        return jnp.concatenate(pieces)[:size]

    return jax.vmap(column)(jnp.arange(size))


def core_eigenvalues(point: Point) -> tuple[Eigenvalues, Int32[Array, ""]]:
    """All the core's non-zero eigenvalues, and the number of extra zeros."""
    shrinkage = point.shrinkage
    rank, (padded_rank, width) = shrinkage.rank, point.frame.shape
    size = core_size(padded_rank, width)
    groups = group_count(orthogonal_groups(point))
    common_count, mismatch_count = rank * (rank + 1) // 2 + width - groups, (rank - 1) * width

    def largest(order: int, count: Array) -> Eigenvalues:
        # The number of zeros is known, so no threshold has to tell them from small values.
        values = jnp.linalg.eigvalsh(_dense_gram(point, order))
        kept = jnp.arange(order, dtype=jnp.int32) >= order - count
        return listed(values, rounding_error(values[-1]), kept, Part.CORE)

    def balanced() -> Eigenvalues:
        # G is block diagonal, and the block of the frames' difference is known in closed form.
        rows, columns = np.triu_indices(padded_rank, 1)
        plain, error = 4 * shrinkage.threshold, rounding_error(shrinkage.singular[0])
        turning = plain + 2 * (shrinkage.shrunk[rows] + shrinkage.shrunk[columns])
        return joined(
            largest(size - padded_rank * width, common_count),
            listed(turning, error, shrinkage.fitted[columns], Part.CORE),
            listed(plain, error, mismatch_count - rank * (rank - 1) // 2, Part.CORE),
        ).padded(size)

    def unbalanced() -> Eigenvalues:
        return largest(size, common_count + mismatch_count)

    return jax.lax.cond(point.balanced, balanced, unbalanced), groups - 1
