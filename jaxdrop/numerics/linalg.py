"""Dense linear algebra that `jax.numpy` lacks, or differentiates to NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import precise

Factors = tuple[Float[Array, "rows k"], Float[Array, " k"], Float[Array, "columns k"]]


def tie_tolerance(array: Array) -> float:
    """The relative gap under which rounding cannot tell two singular values apart."""
    return 32 * trees.epsilon(array)


def transposed(matrix: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """The transpose, written out. On CPU, XLA is several times slower on a lazy left factor."""
    return jax.lax.optimization_barrier(matrix.T)


def stored(array: Array) -> Array:
    """`array`, computed once however often each entry is read.

    XLA would fuse its whole making into a kernel that broadcasts it, even past a barrier.
    It does not do that to a sum.
    """
    return jnp.sum(jnp.stack([array, jnp.zeros_like(array)]), axis=0, dtype=array.dtype)


def divide_or_zero(numerator: Array | float, denominator: Array, valid: Array) -> Array:
    """The quotient where `valid` and zero elsewhere, with a finite derivative everywhere."""
    return jnp.where(valid, numerator / jnp.where(valid, denominator, 1), 0)


def sqrt_or_zero(value: Array) -> Array:
    """The square root of the positive part, with a finite derivative at zero."""
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))


@jax.custom_jvp
def svd(matrix: Float[Array, "rows columns"]) -> Factors:
    """The thin SVD `left diag(values) right'`, with signs that are the same on every device.

    Its derivative is finite at ties and zeros, where it holds the free rotation fixed.
    """
    wide = matrix.shape[0] < matrix.shape[1]
    # LAPACK is faster on the tall orientation.
    tall, values, small = jnp.linalg.svd(matrix.T if wide else matrix, full_matrices=False)
    small = small.T
    signs = jnp.sign(trees.generic_like(values) @ small)[None]
    return (small * signs, values, tall * signs) if wide else (tall * signs, values, small * signs)


@svd.defjvp
@precise
def _svd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factors, Factors]:
    (matrix,), (change,) = primals, tangents
    left, values, right = svd(matrix)

    def reciprocal(gap: Array) -> Array:
        return divide_or_zero(1.0, gap, jnp.abs(gap) > tie_tolerance(values) * values[0])

    inside = left.T @ change @ right
    together = (inside + inside.T) / 2 * reciprocal(values[None] - values[:, None])
    apart = (inside - inside.T) / 2 * reciprocal(values[None] + values[:, None])
    inverse = reciprocal(values)[None]
    left_change = left @ (together + apart) + (change @ right - left @ inside) * inverse
    right_change = right @ (together - apart) + (change.T @ left - right @ inside.T) * inverse
    return (left, values, right), (left_change, jnp.diagonal(inside), right_change)


def column_norms(matrix: Float[Array, "rows columns"]) -> Float[Array, " columns"]:
    """Without overflow or underflow in their squares."""
    sizes = jnp.max(jnp.abs(matrix), axis=0)
    return sizes * jnp.linalg.norm(divide_or_zero(matrix, sizes[None], sizes[None] != 0), axis=0)


def graded_svd(matrix: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """The singular values and right vectors, each to its own accuracy whatever the columns' units.

    That holds for the transposed QR factor of the columns in order of size: Drmač (2017), ACM
    Trans. Math. Softw. 44(1). Rows of zeros must come last.
    """
    sizes = column_norms(matrix)
    order = jnp.argsort(-sizes)
    lower = jnp.linalg.qr(matrix[:, order], mode="r").T

    def by(algorithm: Any = None) -> tuple[Array, Array]:
        vectors, values, _ = jax.lax.linalg.svd(lower, algorithm=algorithm)
        return vectors, values

    def on_cpu() -> tuple[Array, Array]:
        # LAPACK's default is four times as fast, but drops what is under rounding of the largest.
        least = jnp.min(sizes, where=sizes > 0, initial=jnp.inf)
        wide = least < trees.epsilon(sizes) ** 0.5 * sizes[order[0]]
        return jax.lax.cond(wide, lambda: by(jax.lax.linalg.SvdAlgorithm.QR), by)

    vectors, values = jax.lax.platform_dependent(cpu=on_cpu, default=by)
    return values, vectors[jnp.argsort(order)]


def graded_eigh(matrix: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """The eigenpairs of a positive semidefinite matrix, right to the rounding of their own rows."""
    diagonal = jnp.diagonal(matrix)
    order = jnp.argsort(-diagonal)
    # Enough for a Cholesky factor to exist.
    lift = 4 * len(matrix) * trees.epsilon(matrix) * diagonal + jnp.finfo(matrix.dtype).tiny ** 0.75
    lower = jnp.linalg.cholesky((matrix + jnp.diag(lift))[order][:, order], symmetrize_input=False)
    vectors, roots, _ = jnp.linalg.svd(lower)
    vectors = vectors[jnp.argsort(order)]
    return roots**2 - lift @ vectors**2, vectors


def orthogonal_direction(basis: Float[Array, "n k"]) -> Float[Array, " n"]:
    """A unit vector orthogonal to the orthonormal columns of `basis`; zero if there is none."""
    if basis.shape[0] == basis.shape[1]:
        return jnp.zeros_like(basis[:, 0])
    axis = jnp.argmin(jnp.sum(basis**2, axis=1))
    direction = (-basis @ basis[axis]).at[axis].add(1)
    return direction / jnp.linalg.norm(direction)


def spectral_norm_bound(matrix: Float[Array, "rows columns"]) -> Float[Array, ""]:
    """The Schatten 32-norm: at most `rank^(1/32)` times the spectral norm, from matmuls alone."""
    size = jnp.linalg.norm(matrix)
    unit = divide_or_zero(matrix, size, size > 0)
    power = unit @ unit.T if matrix.shape[0] < matrix.shape[1] else unit.T @ unit

    def squared(carry: tuple[Array, Array], root: Array) -> tuple[tuple[Array, Array], None]:
        bound, power = carry
        # Each power is normalised, as the last would underflow in float32.
        length = jnp.linalg.norm(power)
        power = divide_or_zero(power, length, length > 0)
        return (bound * length ** (1 / root), power @ power), None

    return jax.lax.scan(squared, (size, power), jnp.array([2, 4, 8, 16], size.dtype))[0][0]


def same_component(linked: Bool[Array, "n n"]) -> Bool[Array, "n n"]:
    """Which pairs of nodes a path joins, given a symmetric adjacency matrix."""
    nodes = jnp.arange(len(linked))

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        labels = carry[0]
        lowest = jnp.min(jnp.where(linked, labels[None], labels[:, None]), axis=1)
        lowest = jnp.minimum(lowest, labels)
        return lowest, jnp.any(lowest != labels)

    labels, _ = jax.lax.while_loop(lambda carry: carry[1], spread, (nodes, jnp.array(True)))
    return labels[:, None] == labels[None]
