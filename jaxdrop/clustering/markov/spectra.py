"""Singular values of a chain, of its counts and of their difference."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.sparse.linalg import aslinearoperator, svds

from jaxdrop.clustering.markov.chain import BlockChain
from jaxdrop.clustering.markov.counts import as_counts
from jaxdrop.clustering.markov.estimation import fit_chain
from jaxdrop.clustering.threads import threads_for
from jaxdrop.numerics.checks import as_count

_DENSE_STATES = 64


def truncated_svd(
    matrix: Any, rank: int, tolerance: float = 1e-6
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`U`, the largest `rank` singular values and `V`, of a square matrix or operator."""
    operator, states = aslinearoperator(matrix), matrix.shape[0]
    start = np.random.default_rng(0).standard_normal(states)
    if states <= max(_DENSE_STATES, 3 * rank):
        left, values, right = np.linalg.svd(operator @ np.eye(states))
    elif not (operator @ start).any():  # ARPACK fails on a zero matrix
        left, values, right = np.eye(states, rank), np.zeros(rank), np.eye(rank, states)
    else:
        with threads_for(20 * states * rank):
            left, values, right = svds(operator, rank, tol=tolerance, v0=start)
    top = np.argsort(-values)[:rank]
    return left[:, top], values[top], right[top].T


def operator_norm(operator: Any) -> float:
    return float(truncated_svd(operator, 1, 1e-3)[1][0])


def _roots_of_sizes(chain: BlockChain) -> Float[np.ndarray, " clusters"]:
    return np.sqrt(np.maximum(chain.sizes, 1))


def transition_singular_values(chain: BlockChain) -> Float[np.ndarray, " clusters"]:
    """Those of `P` that can be nonzero: the singular values of `S^1/2 q S^-1/2`, `S = diag(s)`.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> transition_singular_values(block_chain([[0.6, 0.4], [0.4, 0.6]], states=100)).round(3)
    array([1. , 0.2])
    """
    roots = _roots_of_sizes(chain)
    return np.linalg.svdvals(roots[:, None] * chain.first_order()[0] / roots)


def count_singular_values(chain: BlockChain, *, steps: int) -> Float[np.ndarray, " clusters"]:
    """Those of the mean counts `N`: the singular values of `steps S^-1/2 diag(pi) q S^-1/2`.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> count_singular_values(block_chain([[0.6, 0.4], [0.4, 0.6]], states=100), steps=500).round()
    array([5., 1.])
    """
    roots, (q, pi) = _roots_of_sizes(chain), chain.first_order()
    return as_count("steps", steps) * np.linalg.svdvals((pi / roots)[:, None] * q / roots)


def spectral_error(counts: Any, chain: BlockChain, *, steps: int | None = None) -> float:
    """`||counts - N||`, matrix-free. It has order `sqrt(steps/n)` if the chain made the counts.

    `steps` is the sum of the counts unless given, as it must be for trimmed ones.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> round(spectral_error([[2, 0], [0, 2]], block_chain([1], states=2)), 6)
    2.0
    """
    matrix = as_counts(counts)
    if matrix.shape[0] != chain.states:
        raise ValueError(f"counts has {matrix.shape[0]} states, but the chain has {chain.states}")
    steps = round(matrix.sum()) if steps is None else as_count("steps", steps)
    return operator_norm(aslinearoperator(matrix) - chain.expected_counts(steps))


class FitSpectra(NamedTuple):
    """The largest singular values of the counts, of the fitted mean counts, and of the rest."""

    counts: np.ndarray
    fitted: np.ndarray
    difference: np.ndarray


def fit_spectra(counts: Any, labels: Any, *, count: int = 10) -> FitSpectra:
    """Whether clusters stand out of the noise: `fitted` should lie above `difference`.

    A few often visited states dominate these norms, so real data score badly.

    >>> fit_spectra([[3, 1], [1, 3]], [0, 0]).difference.round(6)
    array([2., 0.])
    """
    matrix, chain = as_counts(counts), fit_chain(counts, labels)
    count, steps = min(as_count("count", count), chain.states), max(round(matrix.sum()), 1)
    fitted = np.pad(count_singular_values(chain, steps=steps), (0, count))[:count]
    rest = aslinearoperator(matrix) - chain.expected_counts(steps)
    return FitSpectra(truncated_svd(matrix, count)[1], fitted, truncated_svd(rest, count)[1])
