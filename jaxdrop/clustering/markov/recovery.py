"""Clusters from counts: a spectral step, then improvement (Sanders, Proutiere and Yun, 2020)."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array
from scipy.special import entr

from jaxdrop.clustering.labels import as_labels, k_means, one_hot
from jaxdrop.clustering.markov.counts import as_counts, trim
from jaxdrop.clustering.markov.estimation import shares
from jaxdrop.clustering.markov.spectra import truncated_svd
from jaxdrop.numerics.checks import as_count

MAX_CLUSTERS = 1000
# For log 0: it rules a cluster out, yet times a count of zero it is zero.
_IMPOSSIBLE = -1e100


def _embedded_labels(matrix: csr_array, clusters: int, seed: int, level: bool) -> np.ndarray:
    """With `level`, rows and columns are scaled so that no frequent state stands out."""
    if level:
        rows, columns = (
            scipy.sparse.diags_array((sums + sums.mean()) ** -0.5)
            for sums in (matrix.sum(axis=1), matrix.sum(axis=0))
        )
        matrix = rows @ matrix @ columns
    left, values, right = truncated_svd(matrix, clusters)
    points = np.hstack([left * values, right * values])
    if level:
        lengths = np.linalg.norm(points, axis=1, keepdims=True)
        points /= np.maximum(lengths, 1e-8 * lengths.max())
    return k_means(points, clusters, seed)


def spectral_labels(
    counts: Any, *, clusters: int, robust: bool = True, seed: int = 0
) -> np.ndarray:
    """k-means on the rows of `[U D, V D]`, for a singular value decomposition of rank `clusters`.

    The published step decomposes the trimmed counts, and spends clusters on single frequent
    states. The `robust` one levels `log(1 + counts)`, and scales each point to unit length.

    >>> spectral_labels([[9, 8, 1], [9, 9, 0], [1, 0, 9]], clusters=2)
    array([0, 0, 1])
    """
    matrix, clusters = as_counts(counts), as_count("clusters", clusters)
    if clusters > (most := min(matrix.shape[0], MAX_CLUSTERS)):
        raise ValueError(
            f"{matrix.shape[0]:,} states can have at most {most:,} clusters, not {clusters:,}"
        )
    return _embedded_labels(matrix.log1p() if robust else trim(matrix), clusters, seed, robust)


class Improvement(NamedTuple):
    """The labels, the rounds taken, whether the last moved nothing, and the clusters left empty."""

    labels: np.ndarray
    rounds: int
    stable: bool
    emptied: list[int]


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(values, out=np.full(values.shape, _IMPOSSIBLE), where=values > 0)


def _most_likely(counts: csr_array, labels: np.ndarray, clusters: int, robust: bool) -> np.ndarray:
    members = one_hot(labels, clusters)
    outgoing, incoming = counts @ members, counts.T @ members
    between, sizes = members.T @ outgoing, members.sum(axis=0)
    q, each = shares(between), 1 / np.maximum(sizes, 1)
    scores = outgoing @ _log(q).T
    if robust:
        scores += incoming @ _log(shares(between.T)).T
    else:
        scores += incoming @ _log(q * each) - between.sum(axis=1) * each
    return np.where(sizes > 0, scores, -np.inf).argmax(axis=1)


def improve(counts: Any, labels: Any, *, rounds: int = 10, robust: bool = True) -> Improvement:
    """Move all states at once to their most likely clusters, until stable or for `rounds` rounds.

    With `O` and `I` a state's steps to and from each cluster, the published step maximises

        sum_k [O_k log q[c, k] + I_k log(q[k, c] / s[c])] - R[c] / s[c]

    over `c`. That takes a cluster's states to be equally frequent, so it sorts real symbols by
    frequency. The `robust` step gives each state a frequency of its own, and maximises
    `sum_k [O_k log q[c, k] + I_k log r[c, k]]`, where `r[c]` is the law of the cluster before `c`.
    It works on `log(1 + counts)`, so that one heavy pair of states cannot outvote the rest.

    >>> improve([[9, 8, 1], [9, 9, 0], [1, 0, 9]], [0, 1, 1]).labels
    array([0, 0, 1])
    """
    matrix = as_counts(counts)
    matrix = matrix.log1p() if robust else matrix
    labels, rounds = as_labels(labels, matrix.shape[0]), as_count("rounds", rounds, 0)
    clusters, taken, stable = int(labels.max()) + 1, 0, False
    while taken < rounds and not stable:
        moved = _most_likely(matrix, labels, clusters, robust)
        labels, taken, stable = moved, taken + 1, np.array_equal(moved, labels)
    return Improvement(labels, taken, stable, np.setdiff1d(range(clusters), labels).tolist())


def _shared_information(weights: csr_array, labels: np.ndarray) -> float:
    members = one_hot(labels, int(labels.max()) + 1)
    joint = members.T @ (weights @ members) / weights.sum()
    return float(entr(joint.sum(axis=0)).sum() + entr(joint.sum(axis=1)).sum() - entr(joint).sum())


def recover(
    counts: csr_array, clusters: int, robust: bool, rounds: int = 10, seed: int = 0
) -> tuple[np.ndarray, Improvement]:
    """The spectral step's labels, and the best that improvement reaches.

    Where most counts are large, their logarithm lets frequency pass for a cluster. So the robust
    method also starts from the levelled counts themselves, and keeps the more informative result.
    """
    matrix = as_counts(counts)
    start = spectral_labels(matrix, clusters=clusters, robust=robust, seed=seed)
    found = improve(matrix, start, rounds=rounds, robust=robust)
    if robust:
        second, damped = _embedded_labels(matrix, clusters, seed, True), matrix.log1p()
        other = improve(matrix, second, rounds=rounds)
        found = max(found, other, key=lambda one: _shared_information(damped, one.labels))
    return start, found
