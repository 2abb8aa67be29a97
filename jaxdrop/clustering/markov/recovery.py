"""Clusters from counts: a spectral step, then improvement (Sanders, Proutiere and Yun, 2020)."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import entr

from jaxdrop.clustering.labels import as_labels, k_means, one_hot
from jaxdrop.clustering.markov.counts import as_counts, as_sparse, counted, trim
from jaxdrop.clustering.markov.estimation import shares, steps_between, steps_to
from jaxdrop.clustering.markov.products import Entries
from jaxdrop.clustering.markov.spectra import truncated_svd
from jaxdrop.clustering.markov.subspace import singular_coordinates
from jaxdrop.clustering.threads import threads_for
from jaxdrop.numerics.checks import as_count

MAX_CLUSTERS = 1000
# For log 0: it rules a cluster out, yet times a count of zero it is zero.
_IMPOSSIBLE = -1e100
# With so few steps a pair, and no pair so many times that, the logarithm changes little.
_FEW_STEPS, _HEAVY_PAIR = 3, 8
# With fewer visits to a state, a pair with a third of its steps could pass for chance.
_LEAST_VISITS = 64


def _damped(counts: Entries) -> Entries:
    return counts.mapped(lambda x: np.log1p(x, dtype=np.float32))


def _published_labels(counts: csr_array, clusters: int, seed: int) -> np.ndarray:
    left, values, right = truncated_svd(trim(counts), clusters)
    return k_means(np.hstack([left * values, right * values]), clusters, seed)


def _levelled_labels(matrix: Entries, clusters: int, seed: int) -> np.ndarray:
    """Rows and columns are scaled so that no frequent state stands out."""
    rows, columns = (
        (x.totals + x.totals.mean())[:, None] ** -0.5 for x in (matrix, matrix.transposed)
    )
    points = singular_coordinates(
        lambda x: rows * matrix.times(columns * x),
        lambda x: columns * matrix.transposed.times(rows * x),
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
        return _levelled_labels(_damped(Entries.of(matrix)), clusters, seed)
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
    sizes: np.ndarray, between: np.ndarray, outgoing: np.ndarray, incoming: np.ndarray, robust: bool
) -> np.ndarray:
    q, each = shares(between), 1 / np.maximum(sizes, 1)
    scores = outgoing @ _log(q).T
    if robust:
        scores += incoming @ _log(shares(between.T)).T
    else:
        scores += incoming @ _log(q * each) - between.sum(axis=1) * each
    return np.where(sizes > 0, scores, -np.inf).argmax(axis=1)


def _improve(
    weights: Entries, labels: np.ndarray, rounds: int, robust: bool
) -> tuple[Improvement, np.ndarray]:
    """Also the weight of the steps between its clusters."""
    clusters, taken, stable = int(labels.max()) + 1, 0, False
    rounds = as_count("rounds", rounds, 0)
    with threads_for(weights.size * clusters**2):
        while not stable:
            outgoing = steps_to(weights, labels)
            between = one_hot(labels, outgoing.shape[1]).T @ outgoing
            if taken == rounds:
                break
            incoming = steps_to(weights.transposed, labels)
            moved = _most_likely(np.bincount(labels), between, outgoing, incoming, robust)
            labels, taken, stable = moved, taken + 1, np.array_equal(moved, labels)
    emptied = np.flatnonzero(np.bincount(labels, minlength=clusters) == 0).tolist()
    return Improvement(labels, taken, stable, emptied), between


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
    weights = _damped(Entries.of(matrix)) if robust else Entries.of(matrix)
    return _improve(weights, labels, rounds, robust)[0]


def _shared_information(between: np.ndarray) -> float:
    joint = between / between.sum()
    return float(entr(joint.sum(axis=0)).sum() + entr(joint.sum(axis=1)).sum() - entr(joint).sum())


def _is_even(steps: Entries) -> bool:
    """Whether each bin is within six standard errors of its row's mean, so no pair is heavy."""
    mean = steps.totals[:, None].astype(np.float32) / steps.binned.shape[1]
    told = steps.totals.min() >= _LEAST_VISITS and steps.totals.max() < 2**24  # sums are float32
    return bool(told and (steps.binned <= mean + 6 * np.sqrt(mean) + 5).all())


class Recovery(NamedTuple):
    """The spectral step's labels, the best improvement, and the steps between its clusters."""

    start: np.ndarray
    improvement: Improvement
    between: np.ndarray


def recover(
    steps: Entries, clusters: int, robust: bool, rounds: int = 10, seed: int = 0
) -> Recovery:
    """The robust method takes the logarithm of the counts to damp heavy pairs.

    Where it can rule those out, it leaves the steps uncounted. Where counts are large, their
    logarithm lets frequency pass for a cluster. There it also starts from the counts themselves,
    and keeps the more informative result.
    """
    clusters = _checked_clusters(clusters, steps.size)
    if not robust:
        matrix = as_counts(as_sparse(steps))
        start = _published_labels(matrix, clusters, seed)
        return Recovery(start, *_improve(Entries.of(matrix), start, rounds, False))
    if len(steps) <= _FEW_STEPS * steps.size**2 and _is_even(steps) and _is_even(steps.transposed):
        start = _levelled_labels(steps, clusters, seed)
        return Recovery(start, *_improve(steps, start, rounds, True))
    counts = counted(steps).mapped(lambda x: x.astype(float))
    weights = _damped(counts)
    mean, most = len(steps) / len(counts), max(x.data.max(initial=0) for x in counts.parts)
    large = mean > _FEW_STEPS or most > _HEAVY_PAIR * mean
    matrices = [weights, counts] if large else [weights]
    starts = [_levelled_labels(matrix, clusters, seed) for matrix in matrices]
    ends = (_improve(weights, start, rounds, True) for start in starts)
    found = max(ends, key=lambda end: _shared_information(end[1]))[0]
    return Recovery(starts[0], found, steps_between(counts, found.labels))
