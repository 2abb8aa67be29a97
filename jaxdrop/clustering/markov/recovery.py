"""Clusters from counts: a spectral step, then improvement (Sanders, Proutiere and Yun, 2020)."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import entr

from jaxdrop.clustering.labels import as_labels, k_means, one_hot
from jaxdrop.clustering.markov.counts import as_counts, trim
from jaxdrop.clustering.markov.estimation import shares
from jaxdrop.clustering.markov.products import RowBlocks
from jaxdrop.clustering.markov.spectra import truncated_svd
from jaxdrop.clustering.markov.subspace import singular_coordinates
from jaxdrop.clustering.threads import in_threads
from jaxdrop.numerics.checks import as_count

MAX_CLUSTERS = 1000
# For log 0: it rules a cluster out, yet times a count of zero it is zero.
_IMPOSSIBLE = -1e100
# With so few steps a pair, and no pair so many times that, the logarithm changes little.
_FEW_STEPS, _HEAVY_PAIR = 3, 8


def _weights(counts: RowBlocks, damped: bool) -> RowBlocks:
    if damped:
        return counts.mapped(lambda x: np.log1p(x, dtype=np.float32))
    return counts.mapped(lambda x: x.astype(float, copy=False))


def _published_labels(counts: csr_array, clusters: int, seed: int) -> np.ndarray:
    left, values, right = truncated_svd(trim(counts), clusters)
    return k_means(np.hstack([left * values, right * values]), clusters, seed)


def _levelled_labels(matrix: RowBlocks, clusters: int, seed: int) -> np.ndarray:
    """Rows and columns are scaled so that no frequent state stands out."""
    ones = np.ones(matrix.size)
    rows, columns = (
        (sums + sums.mean())[:, None] ** -0.5
        for sums in (matrix.times(ones), matrix.transposed_times(ones))
    )
    points = singular_coordinates(
        lambda x: rows * matrix.times(columns * x),
        lambda x: columns * matrix.transposed_times(rows * x),
        1 / columns[:, 0],
        clusters,
    )
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    points /= np.maximum(lengths, 1e-8 * lengths.max())
    return k_means(points.astype(np.float32), clusters, seed, rough=True)


def _checked_clusters(clusters: int, states: int) -> int:
    if (clusters := as_count("clusters", clusters)) > (most := min(states, MAX_CLUSTERS)):
        raise ValueError(f"{states:,} states can have at most {most:,} clusters, not {clusters:,}")
    return clusters


def spectral_labels(
    counts: Any, *, clusters: int, robust: bool = True, seed: int = 0
) -> np.ndarray:
    """k-means on the rows of `[U D, V D]`, for a singular value decomposition of rank `clusters`.

    The published step decomposes the trimmed counts, and spends clusters on single frequent
    states. The `robust` one levels `log(1 + counts)`, and scales each point to unit length.

    >>> spectral_labels([[9, 8, 1], [9, 9, 0], [1, 0, 9]], clusters=2)
    array([0, 0, 1])
    """
    matrix = as_counts(counts)
    clusters = _checked_clusters(clusters, matrix.shape[0])
    if robust:
        return _levelled_labels(_weights(RowBlocks.of(matrix), True), clusters, seed)
    return _published_labels(matrix, clusters, seed)


class Improvement(NamedTuple):
    """The labels, the rounds taken, whether the last moved nothing, and the clusters left empty."""

    labels: np.ndarray
    rounds: int
    stable: bool
    emptied: list[int]


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(values, out=np.full(values.shape, _IMPOSSIBLE), where=values > 0)


def _most_likely(
    members: np.ndarray, outgoing: np.ndarray, incoming: np.ndarray, robust: bool
) -> np.ndarray:
    between, sizes = members.T @ outgoing, members.sum(axis=0)
    q, each = shares(between), 1 / np.maximum(sizes, 1)
    scores = outgoing @ _log(q).T
    if robust:
        scores += incoming @ _log(shares(between.T)).T
    else:
        scores += incoming @ _log(q * each) - between.sum(axis=1) * each
    return np.where(sizes > 0, scores, -np.inf).argmax(axis=1)


def _improve(weights: RowBlocks, labels: np.ndarray, rounds: int, robust: bool) -> Improvement:
    clusters, taken, stable = int(labels.max()) + 1, 0, False
    rounds = as_count("rounds", rounds, 0)
    while taken < rounds and not stable:
        members = one_hot(labels, clusters)
        steps = weights.times(members), weights.transposed_times(members)
        moved = _most_likely(members, *steps, robust)
        labels, taken, stable = moved, taken + 1, np.array_equal(moved, labels)
    return Improvement(labels, taken, stable, np.setdiff1d(range(clusters), labels).tolist())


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
    labels = as_labels(labels, matrix.shape[0])
    return _improve(_weights(RowBlocks.of(matrix), robust), labels, rounds, robust)


def _shared_information(weights: RowBlocks, labels: np.ndarray) -> float:
    members = one_hot(labels, int(labels.max()) + 1)
    joint = members.T @ weights.times(members)
    joint /= joint.sum()
    return float(entr(joint.sum(axis=0)).sum() + entr(joint.sum(axis=1)).sum() - entr(joint).sum())


def recover(
    counts: RowBlocks, clusters: int, robust: bool, rounds: int = 10, seed: int = 0
) -> tuple[np.ndarray, Improvement]:
    """The spectral step's labels, and the best that improvement reaches.

    Where most counts are large, their logarithm lets frequency pass for a cluster. There the robust
    method also starts from the levelled counts themselves, and keeps the more informative result.
    """
    clusters, weights = _checked_clusters(clusters, counts.size), _weights(counts, robust)
    if not robust:
        start = _published_labels(counts.joined(), clusters, seed)
        return start, _improve(weights, start, rounds, False)
    start = _levelled_labels(weights, clusters, seed)
    found = _improve(weights, start, rounds, True)
    entries = [block.data for block in counts.blocks]
    mean = sum(in_threads(np.sum, entries)) / sum(map(len, entries))
    if mean > _FEW_STEPS or max(x.max(initial=0) for x in entries) > _HEAVY_PAIR * mean:
        second = _levelled_labels(_weights(counts, False), clusters, seed)
        other = _improve(weights, second, rounds, True)
        found = max(found, other, key=lambda one: _shared_information(weights, one.labels))
    return start, found
