"""Frames: matrices A with `A A' = diag(s)` whose columns all have the same length.

Every minimizer is `W2 = U A C`, `W1 = C^-1 A' V'` for a frame A and a diagonal matrix C.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.numerics import trees
from jaxdrop.numerics.branches import replaced_if
from jaxdrop.numerics.linalg import divide_or_zero, sqrt_or_zero

# Each shrinks the columns' differences by about the rank over the width. Rotations take the rest.
_SCALINGS, _SCALINGS_IF_NARROW = 24, 240


def fit_rows(matrix: Float[Array, "r f"], shrunk: Float[Array, " r"]) -> Float[Array, "r f"]:
    """The nearest matrix with `A A' = diag(shrunk)`: an orthogonal Procrustes problem."""
    lengths = jnp.sqrt(shrunk)[:, None]
    excess, fitted = matrix @ matrix.T - jnp.diag(shrunk), (lengths > 0) & (lengths.T > 0)

    stretch = divide_or_zero(excess, shrunk[:, None] + shrunk[None], fitted)
    to_first_order = jnp.where(lengths > 0, matrix - stretch @ matrix, 0)

    def by_svd() -> Array:
        tall, _, small = jnp.linalg.svd((lengths * matrix).T, full_matrices=False)
        return lengths * (tall @ small).T

    # At a minimizer the second order is under rounding, and the SVD would be a tenth of a rate.
    near = jnp.sum(divide_or_zero(excess, lengths * lengths.T, fitted) ** 2) < trees.epsilon(matrix)
    return replaced_if(~near, by_svd, to_first_order)


def equalize_columns(matrix: Float[Array, "r f"]) -> Float[Array, "r f"]:
    """Give all columns the same length by plane rotations, which leave `A A'` as it is.

    Each rotation mixes the shortest column with the longest and sets the first one's length
    exactly (Bendel and Mickey, with the stable root of Davies and Higham, 2000).
    """
    squares = jnp.sum(matrix**2, axis=0)
    share = jnp.mean(squares)

    def rotate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, excess = carry
        pair = jnp.stack([jnp.argmin(excess), jnp.argmax(excess)])
        (short, long), (under, over) = columns[pair], excess[pair]
        overlap = short @ long / share
        root = jnp.where(overlap < 0, -1, 1) * sqrt_or_zero(overlap**2 - under * over)
        # Between orthogonal columns, a difference at rounding level would ask for a large angle.
        unequal = (under < 0) & (over > 0) & (over - under > 16 * trees.epsilon(matrix))
        tangent = divide_or_zero(under, overlap + root, unequal)
        turned = jnp.stack([short - tangent * long, long + tangent * short])
        return (
            columns.at[pair].set(turned * jax.lax.rsqrt(1 + tangent**2)),
            excess.at[pair].set(jnp.stack([jnp.zeros_like(under), under + over])),
        )

    start = (matrix.T, squares / share - 1)
    return jax.lax.fori_loop(0, matrix.shape[1] - 1, rotate, start)[0].T


def sample_frame(key: PRNGKeyArray, shrunk: Float[Array, " r"], width: int) -> Float[Array, "r f"]:
    """A random frame that is continuous in `shrunk`; not a uniform one.

    The rows of a random matrix are made orthogonal and its columns equal, in turn, as in Sinkhorn's
    iteration. Rotations alone would jump whenever two columns change their order of length.
    """
    normal, lengths = (
        jax.random.normal(key, (width, len(shrunk)), shrunk.dtype),
        sqrt_or_zero(shrunk),
    )

    def with_rows(basis: Float[Array, "f r"]) -> Float[Array, "f r"]:
        basis, triangle = jnp.linalg.qr(basis)
        return basis * jnp.sign(jnp.diagonal(triangle))[None]

    def in_turn(_: Array, basis: Float[Array, "f r"]) -> Float[Array, "f r"]:
        return with_rows(basis / jnp.linalg.norm(basis * lengths[None], axis=1, keepdims=True))

    count = _SCALINGS if width >= 2 * len(shrunk) else _SCALINGS_IF_NARROW
    return equalize_columns(lengths[:, None] * jax.lax.fori_loop(0, count, in_turn, normal).T)
