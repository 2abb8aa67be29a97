"""Plain alternatives for clustering, on dense arrays or through NetworkX and scikit-learn."""

import bisect
import itertools
from functools import partial
from operator import attrgetter
from typing import Any

import networkx as nx
import numpy as np
import scipy.integrate
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
import scipy.special
from sklearn import cluster, metrics

from benchmarks.survey.plain import Alternatives, Plain
from jaxdrop.clustering import markov


def _steps(path: np.ndarray, states: int) -> Any:
    steps = np.ones(len(path) - 1, np.float32), (path[:-1], path[1:])
    return scipy.sparse.coo_array(steps, (states, states))


def _counts(path: np.ndarray, states: int) -> Any:
    return _steps(path, states).tocsr()


def _spectral_labels(counts: Any) -> np.ndarray:
    """Levelled and normalised: k-means on the raw counts' vectors gets a third of these wrong."""
    counts = counts.astype(np.float32, copy=False)
    levels = scipy.sparse.diags_array(counts.sum(0) ** -0.5)
    scales, matrix = map(scipy.sparse.linalg.aslinearoperator, (levels, counts))
    left, values, right = scipy.sparse.linalg.svds(scales @ matrix @ scales, 4, tol=0.1, rng=0)
    points = np.hstack([left * values, right.T * values])
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    return cluster.KMeans(4, random_state=0).fit_predict(points)


def _labels(call: Any, ours: Any) -> Plain:
    return Plain(call, ours, 0.05, gap=markov.misclassification)


def _deviances(path: np.ndarray) -> list[float]:
    def n_log_n(columns: np.ndarray) -> float:
        codes = np.ravel_multi_index(columns.T, (path.max() + 1,) * columns.shape[1])
        times = np.unique(codes, return_counts=True)[1]
        return times @ np.log(times)

    words = np.lib.stride_tricks.sliding_window_view(path, 5)
    first = 2 * (len(words) * np.log(len(words)) - n_log_n(words[:, 4:]))
    starts = range(3, -1, -1)
    return [first, *(2 * (n_log_n(words[:, s:4]) - n_log_n(words[:, s:])) for s in starts)]


def _fit(counts: Any, labels: np.ndarray) -> np.ndarray:
    members = np.eye(4)[labels]
    between = members.T @ (counts @ members)
    return between / between.sum(axis=1, keepdims=True)


def _spectral_error(counts: Any, transitions: np.ndarray, law: np.ndarray) -> float:
    rest = counts.toarray() - counts.sum() * law[:, None] * transitions
    return scipy.sparse.linalg.svds(rest, 1, tol=1e-3, return_singular_vectors=False)[0]


def _fit_spectra(counts: Any, labels: np.ndarray) -> list[np.ndarray]:
    members = np.eye(4)[labels]
    shares = members / members.sum(axis=0)
    rest = counts.toarray() - shares @ (members.T @ (counts @ members)) @ shares.T
    top = partial(scipy.sparse.linalg.svds, k=10, tol=1e-6, return_singular_vectors=False)
    return [np.sort(top(matrix))[::-1] for matrix in (counts.astype(float), rest)]


def _distance(q: np.ndarray, law: np.ndarray, steps: int) -> float:
    return np.abs(np.linalg.matrix_power(q, steps) - law).sum(axis=1).max() / 2


def _mixing_time(transitions: np.ndarray, law: np.ndarray) -> float:
    powers = itertools.accumulate(itertools.repeat(transitions), np.matmul)
    return 1.0 + next(i for i, x in enumerate(powers) if np.abs(x - law).sum(axis=1).max() <= 0.5)


def _of_states(function: Any, i: Any, *args: Any) -> Any:
    return lambda: function(i.chain.transition_matrix(), i.chain.state_law(), *args)


def _simulate(q: np.ndarray, labels: np.ndarray, steps: int) -> np.ndarray:
    random, sums, path = np.random.default_rng(0), q.cumsum(axis=1).tolist(), [0]
    for uniform in random.random(steps).tolist():
        path.append(bisect.bisect(sums[path[-1]], uniform))
    sizes = np.bincount(labels)
    return (sizes.cumsum() - sizes)[path] + random.integers(sizes[path])


def _zipf(states: int) -> np.ndarray:
    weights = np.random.default_rng(0).zipf(1.5, (states, states)).astype(float)
    return weights / weights.sum(axis=1, keepdims=True)


def _misclassification(first: np.ndarray, second: np.ndarray) -> float:
    overlaps = metrics.confusion_matrix(first, second)
    matched = overlaps[scipy.optimize.linear_sum_assignment(overlaps, maximize=True)]
    return 1 - matched.sum() / len(first)


def _variation_of_information(partitions: np.ndarray) -> np.ndarray:
    def entropy(codes: np.ndarray) -> float:
        return scipy.special.entr(np.bincount(codes) / len(codes)).sum()

    joint = np.array([[entropy(3 * a + b) for a in partitions] for b in partitions])
    return 2 * joint - np.add.outer(joint.diagonal(), joint.diagonal())


def _log_constraint(shapes: np.ndarray, ratios: np.ndarray) -> float:
    """Over the quantiles of the first variable. It fails where the probability underflows."""

    def met(quantile: float) -> float:
        first = scipy.special.gammaincinv(shapes[0], quantile)
        return scipy.special.gammaincc(shapes[1:], ratios * first).prod()

    return np.log(scipy.integrate.quad(met, 0, 1, epsabs=0, epsrel=1e-10, limit=500)[0])


def _on_networkx(function: Any, i: Any) -> Plain:
    groups = [set(np.flatnonzero(i.groups == group).tolist()) for group in range(3)]
    return Plain(partial(function, i.networkx, groups))


def _ratio_cut(graph: Any, groups: list[set]) -> float:
    return sum(nx.cut_size(graph, group) / len(group) for group in groups) / 2


def _normalised_cut(graph: Any, groups: list[set]) -> float:
    return sum(nx.cut_size(graph, group) / nx.volume(graph, group) for group in groups) / 2


def _spectral_cut(i: Any) -> Any:
    matrix = i.graph.adjacency
    narrow = matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    options = {"n_clusters": 3, "eigen_solver": "lobpcg", "random_state": 0}
    return partial(cluster.spectral_clustering, scipy.sparse.csr_array(narrow), **options)


ALTERNATIVES: Alternatives = {
    "cluster": lambda i: _labels(
        lambda: _spectral_labels(_steps(i.path, i.states)), attrgetter("chain.labels")
    ),
    "spectral_labels": lambda i: _labels(partial(_spectral_labels, i.counts), np.asarray),
    "count_transitions": lambda i: Plain(
        partial(_counts, i.path, i.states), gap=lambda a, b: (a != b).nnz
    ),
    "select_order": lambda i: Plain(partial(_deviances, i.path), attrgetter("deviances")),
    "fit_chain": lambda i: Plain(
        partial(_fit, i.counts, i.chain.labels), attrgetter("transitions")
    ),
    "fit_spectra": lambda i: Plain(
        partial(_fit_spectra, i.counts, i.chain.labels), attrgetter("counts", "difference")
    ),
    "spectral_error": lambda i: Plain(
        _of_states(partial(_spectral_error, i.counts), i), accuracy=1e-3
    ),
    "mixing_time": lambda i: Plain(_of_states(_mixing_time, i)),
    "distance_to_stationarity": lambda i: Plain(_of_states(_distance, i, 9)),
    "transition_singular_values": lambda i: Plain(
        lambda: np.linalg.svdvals(i.chain.transition_matrix())[:4]
    ),
    "simulate": lambda i: Plain(
        partial(_simulate, i.chain.transitions, i.chain.labels, i.steps), None
    ),
    "sample_perturbation": lambda i: Plain(partial(_zipf, i.states), None),
    "misclassification": lambda i: Plain(partial(_misclassification, *i.partitions[:2])),
    "normalised_mutual_information": lambda i: Plain(
        partial(metrics.normalized_mutual_info_score, *i.partitions[:2], average_method="geometric")
    ),
    "variation_of_information": lambda i: Plain(partial(_variation_of_information, i.partitions)),
    "log_constraint_probability": lambda i: Plain(partial(_log_constraint, *i.shapes)),
    "modularity": partial(_on_networkx, nx.community.modularity),
    "ratio_cut": partial(_on_networkx, _ratio_cut),
    "normalised_cut": partial(_on_networkx, _normalised_cut),
    "spectral_cut": lambda i: _labels(_spectral_cut(i), np.asarray),
    "perturbed_cuts": lambda i: Plain(_spectral_cut(i), None, share=1 / 3),
}
