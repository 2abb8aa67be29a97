"""Labellings of states or nodes: making them, and comparing them whatever their numbering."""

__lazy_modules__ = ["scipy.cluster.vq", "scipy.optimize", "scipy.special", "sklearn.metrics"]

import math
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from scipy.cluster.vq import kmeans, vq
from scipy.optimize import linear_sum_assignment
from scipy.special import entr
from sklearn.metrics import normalized_mutual_info_score

from jaxdrop.clustering.threads import threads_for

# The share of the points' spread by which a step of k-means must still gain.
_SETTLED = 1e-5


def as_labels(labels: Any, size: int | None = None) -> Int[np.ndarray, " size"]:
    """`labels` as whole numbers from 0, one for each of `size` items."""
    array = np.asarray(labels)
    if array.ndim != 1 or not array.size or size not in (None, len(array)):
        wanted = "a vector" if size is None else f"a vector of length {size}"
        raise ValueError(f"labels must be {wanted}, but their shape is {array.shape}")
    if array.dtype.kind not in "biu" or array.min() < 0 or array.max() >= max(len(array), 2**16):
        raise ValueError("labels must be whole numbers that count the groups from 0")
    return array.astype(np.intp)


def renumbered(labels: Any) -> Int[np.ndarray, " size"]:
    """The same groups, numbered from 0 in order of first appearance."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def one_hot(labels: Int[np.ndarray, " size"], groups: int) -> Float[np.ndarray, "size groups"]:
    return (labels[:, None] == np.arange(groups)).astype(float)


def _spread_centres(points: np.ndarray, groups: int, random: np.random.Generator) -> np.ndarray:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007). scikit-learn's checks take longer."""
    squares, trials = np.einsum("ij,ij->i", points, points), 2 + int(math.log(groups))
    across = np.ascontiguousarray(points.T)

    def distances(chosen: np.ndarray) -> np.ndarray:
        products = np.array([row @ across for row in points[chosen]])  # faster than all at once
        return np.maximum(squares[chosen, None] - 2 * products + squares, 0)

    centres = [random.integers(len(points))]
    nearest = distances(np.array(centres))[0]
    for _ in range(groups - 1):
        totals = nearest.cumsum()
        chosen = totals.searchsorted(totals[-1] * random.random(trials))
        trial = np.minimum(distances(chosen), nearest)
        best = trial.sum(axis=1).argmin()
        centres, nearest = [*centres, chosen[best]], trial[best]
    return points[centres]


def k_means(
    points: Float[np.ndarray, "size dimensions"],
    groups: int,
    seed: int,
    restarts: int = 10,
    *,
    rough: bool = False,
) -> Int[np.ndarray, " size"]:
    """The best of `restarts` runs of k-means++. If `rough`, it stops once two tie for that.

    With too few distinct points it finds fewer groups, which callers report.
    """
    random, least, labels = np.random.default_rng(seed), np.inf, None
    settled = _SETTLED * points.std()
    # scikit-learn's `KMeans` spends a millisecond on its checks, which SciPy's iteration does not.
    with threads_for(points.size * groups):
        for _ in range(restarts):
            start = _spread_centres(points, groups, random)
            found, distances = vq(points, kmeans(points, start, thresh=settled)[0])
            inertia = distances @ distances
            if rough and math.isclose(inertia, least, rel_tol=_SETTLED):
                break
            if inertia < least:
                least, labels = inertia, found
    return renumbered(labels)


def _paired(first: Any, second: Any) -> tuple[np.ndarray, np.ndarray]:
    first, second = np.asarray(first), np.asarray(second)
    if first.ndim != 1 or not first.size or first.shape != second.shape:
        raise ValueError(
            f"labellings must be vectors of one length, not {first.shape} and {second.shape}"
        )
    return renumbered(first), renumbered(second)


def best_relabelling(overlaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of a row and a column that share the most items in all."""

    return linear_sum_assignment(overlaps, maximize=True)


def misclassification(labels: Any, truth: Any) -> float:
    """The share of wrong labels under the best relabelling.

    >>> misclassification([1, 1, 0, 0], ["a", "a", "a", "b"])
    0.25
    """
    pair = _paired(labels, truth)
    overlaps = scipy.sparse.coo_array((np.ones(len(pair[0])), pair)).toarray()
    return float(1 - overlaps[best_relabelling(overlaps)].sum() / len(pair[0]))


def normalised_mutual_information(labels: Any, truth: Any) -> float:
    """`MI / sqrt(H1 H2)`: 1 for the same groups, and 0 for independent ones.

    >>> normalised_mutual_information([1, 1, 0, 0], [0, 0, 1, 1])
    1.0
    """

    return float(normalized_mutual_info_score(*_paired(labels, truth), average_method="geometric"))


def variation_of_information(partitions: Any) -> Float[np.ndarray, "count count"]:
    """The distances `H1 + H2 - 2 MI` between all rows of `partitions`.

    >>> variation_of_information([[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1]])[0].round(3)
    array([0.   , 0.   , 1.386])
    """

    rows = np.array([renumbered(as_labels(row)) for row in partitions])
    (count, size), groups = rows.shape, int(rows.max()) + 1
    members = np.concatenate([one_hot(row, groups) for row in rows], axis=1)
    joint = np.array(
        [
            entr(own.T @ members / size).reshape(groups, count, groups).sum(axis=(0, 2))
            for own in np.split(members, count, axis=1)
        ]
    )
    return np.maximum(joint + joint.T - np.add.outer(joint.diagonal(), joint.diagonal()), 0)
