"""The core of the Hessian: changes of the weights within the fitted directions.

There the Hessian is `L'L`, and its non-zero eigenvalues are those of `G = L L'`, which has no
tangent space to avoid: its few null vectors are known. docs/theory.md derives both G and its
inverse.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics import linalg, trees
from jaxdrop.numerics.branches import either
from jaxdrop.numerics.lanczos import RitzPair, top_eigenpair
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.results import Part
from jaxdrop.problems.shallow.constraints import Constraints, group_count, orthogonal_groups
from jaxdrop.problems.shallow.eigenvalues import Eigenvalues, joined, listed, rounding_error
from jaxdrop.problems.shallow.point import Point
from jaxdrop.problems.shallow.weights import Weights


class Residuals(NamedTuple):
    """A vector that G acts on: three ways to leave the minimizers."""

    product: Float[Array, "r r"]  # E, symmetric: the product W2 W1 changes
    lengths: Float[Array, " f"]  # d: the units' shares |u_i| |v_i| differ
    mismatch: Any  # R, (r, f), or None where it decouples and is left out: the frames differ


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


def _without_null_vectors(point: Point, constraints: Constraints, vector: Residuals) -> Residuals:
    """Project out `(-sqrt(lam) I, 1, 0)` on each orthogonal group, and E's antisymmetric part."""
    shrinkage, (product, lengths, mismatch) = point.shrinkage, vector
    root, fitted = jnp.sqrt(shrinkage.penalty), shrinkage.fitted[:, None]
    product = jnp.where(fitted & fitted.T, product + product.T, 0) / 2
    if mismatch is None:  # a single group, whose one null vector Lanczos keeps out
        return Residuals(product, lengths, None)
    rows = linalg.divide_or_zero(point.frame, jnp.sqrt(shrinkage.shrunk)[:, None], fitted)
    rows, groups = constraints.rotation.T @ rows, constraints.together.astype(rows.dtype)
    overlaps = groups @ (lengths - root * jnp.sum(rows * (product @ rows), axis=0))
    amounts = overlaps / (groups @ (1 + shrinkage.penalty * jnp.sum(rows**2, axis=0)))
    product += (rows * (root * amounts)[None]) @ rows.T
    return Residuals(product, lengths - amounts, jnp.where(fitted, mismatch, 0))


def _inverse_gram(point: Point, constraints: Constraints, vector: Residuals) -> Residuals:
    """G's pseudo-inverse times a vector, by block elimination. E is in the rotated basis."""
    shrinkage, frame, rotation = point.shrinkage, constraints.rotated_frame, constraints.rotation
    root, tanh = jnp.sqrt(shrinkage.penalty), point.sinh / point.cosh
    product, lengths, mismatch = _without_null_vectors(point, constraints, vector)
    if mismatch is not None:
        difference = _mismatch_power(point, mismatch, -1)
        known = rotation.T @ ((difference * tanh) @ frame.T)
        product += known + known.T
    product, parallel = constraints.solve(product, lengths / (-root * shrinkage.share))
    lengths = lengths / (4 * shrinkage.threshold * point.cosh[0]) - parallel / root
    if mismatch is not None:
        across = constraints.across(product, parallel)
        mismatch = _mismatch_power(point, difference / point.cosh + 2 * tanh * across, -1)
    return _without_null_vectors(point, constraints, Residuals(product, lengths, mismatch))


def slowest_core_mode(
    point: Point, competitor: Float[Array, ""]
) -> tuple[Eigenvalues, Weights, Int32[Array, ""]]:
    """The core's smallest non-zero eigenvalue zeta_W, its direction, and the extra zeros.

    Lanczos runs on the inverse. There the wanted value is the largest and the null vectors are
    at the far end, so rounding cannot bring back a false zero, and stiffness costs nothing.
    A value well above `competitor` is left rough, with its error to match.
    """
    constraints, frame = Constraints(point), point.frame
    groups, rotation = group_count(constraints.together), constraints.rotation

    identity = jnp.diag(point.shrinkage.fitted.astype(frame.dtype))
    null = Residuals(-jnp.sqrt(point.shrinkage.penalty) * identity, jnp.ones_like(frame[0]), None)

    def search(mismatch: Array | None) -> RitzPair:
        top = top_eigenpair(
            functools.partial(_inverse_gram, point, constraints),
            trees.generic_like(Residuals(rotation, frame[0], mismatch)),
            tolerance=tolerances(frame).ritz_value,
            size=24,
            orthogonal_to=null if mismatch is None else None,
            ignore_below=1 / competitor,
        )
        product, lengths, mismatch = _without_null_vectors(point, constraints, top.vector)
        mismatch = jnp.zeros_like(frame) if mismatch is None else mismatch
        return top._replace(vector=Residuals(rotation @ product @ rotation.T, lengths, mismatch))

    # At a regular balanced point R decouples, and none of its eigenvalues is the smallest.
    top = either(point.balanced & (groups == 1), lambda: search(None), lambda: search(frame))
    value = 1 / top.value
    error = value * top.residual / top.value + rounding_error(point.shrinkage.singular[0] + value)
    common, difference = _lift(point, top.vector)
    direction = point.shrinkage.to_weights(
        (common + difference) / point.scale, (common - difference) * point.scale
    )
    return listed(value, error, 1, Part.CORE), direction, groups - 1


def _dense_gram(point: Point, size: int) -> Float[Array, "size size"]:
    """The leading block of G, with E stored as its upper triangle in an orthonormal basis."""
    (rank, width), fitted = point.frame.shape, point.shrinkage.fitted[:, None]
    rows, columns = np.triu_indices(rank)
    factors = jnp.asarray(np.where(rows == columns, 1, np.sqrt(2)), point.frame.dtype)

    def column(index: Array) -> Array:
        unit = jax.nn.one_hot(index, core_size(rank, width), dtype=factors.dtype)
        upper, lengths, mismatch = jnp.split(unit, [len(rows), len(rows) + width])
        half = jnp.zeros((rank, rank), unit.dtype).at[rows, columns].set(upper * factors / 2)
        product = jnp.where(fitted & fitted.T, half + half.T, 0)
        mismatch = jnp.where(fitted, mismatch.reshape(rank, width), 0)
        image = _gram(point, Residuals(product, lengths, mismatch))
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
