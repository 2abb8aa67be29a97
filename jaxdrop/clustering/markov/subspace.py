"""Rough leading singular vectors from few products, by LOBPCG (Knyazev, 2001).

ARPACK needs more products when values repeat, as those of like clusters do.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxdrop.clustering.threads import threads_for

Product = Callable[[np.ndarray], np.ndarray]
# The residual at which a squared singular value is settled, as a share of it.
_TOLERANCE = 0.05
# Where the last value is so many times the next, a larger residual still leaves the span close.
_WIDE_GAP, _LOOSE_TOLERANCE = 3, 1 / 3
_MOST_ROUNDS = 50
# Products are in float32, so a smaller share of a squared length is rounding.
_NEGLIGIBLE = 1e-8


def _ritz_pairs(basis: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared lengths of images, longest first, and the orthonormal mixes that have them."""
    gram = basis.T @ basis
    scales = np.maximum(gram.diagonal(), np.finfo(float).tiny) ** -0.5
    lengths, axes = np.linalg.eigh(scales[:, None] * gram * scales)
    kept = lengths > _NEGLIGIBLE
    whitening = scales[:, None] * axes[:, kept] / np.sqrt(lengths[kept])
    squares, vectors = np.linalg.eigh(whitening.T @ (images.T @ images) @ whitening)
    return squares[::-1], whitening @ vectors[:, ::-1]


def singular_coordinates(
    times: Product, transposed_times: Product, guess: Float[np.ndarray, " size"], rank: int
) -> Float[np.ndarray, "size twice_rank"]:
    """`[U D, V D]` for a square A's largest singular values, from a `guess` at the first of V."""

    def with_products(vectors: np.ndarray) -> np.ndarray:
        """V, A V and A'A V, stacked. Their combinations then need no more products."""
        return np.stack([vectors, images := times(vectors), transposed_times(images)])

    generic = np.random.default_rng(0).standard_normal((len(guess), rank - 1))
    with threads_for(len(guess) * rank**2):
        basis = with_products(np.column_stack([guess, generic]))
        # A random matrix's largest squared singular value is four times the mean one.
        noise = 4 * np.sum(basis[1, :, 1:] ** 2) / max(generic.size, 1)
        for _ in range(_MOST_ROUNDS):
            values, mixes = _ritz_pairs(basis[0], basis[1])
            squares, mixes = values[:rank], mixes[:, :rank]
            right, left, back = found = basis @ mixes
            residuals = back - right * squares
            errors = np.sqrt(np.einsum("ij,ij->j", residuals, residuals))
            apart = squares[-1] > _WIDE_GAP * values[rank:].max(initial=noise)
            tolerance = _LOOSE_TOLERANCE if apart else _TOLERANCE
            unsettled = errors > tolerance * squares + _NEGLIGIBLE**0.5 * squares[0]
            if not unsettled.any():
                break
            # The last move is kept too, as in conjugate gradients.
            moves = basis[..., rank:] @ mixes[rank:, unsettled]
            basis = np.concatenate([found, moves, with_products(residuals[:, unsettled])], axis=2)
    # Past the matrix's rank there is only rounding, which must not be magnified.
    squares[squares <= _NEGLIGIBLE * squares[0]] = np.inf
    return np.hstack([left, back / np.sqrt(squares)])
