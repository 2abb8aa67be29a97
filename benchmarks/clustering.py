"""Block Markov chains against a dense SVD, and the Bayesian Cut against `bayesian-cut` 0.1.2b0."""

import functools
import math
from typing import Any

import jax
import networkx as nx
import numpy as np
import scipy.linalg
import scipy.sparse
from sklearn.cluster import KMeans

from benchmarks.cases import Case, Job, best_seconds
from jaxdrop.clustering import cut, markov
from jaxdrop.data import load_graph

_TRANSITIONS = np.array([[2, 3, 5], [3, 5, 2], [5, 2, 3]]) / 10
_CHAINS = 100
# NMI with the blogs' leanings and modularity, each as its mean and its best over the chains.
_PUBLISHED = {
    "ratio": (0.017, 0.017, 0.001, 0.001),
    "normalised": (0.017, 0.017, 0.001, 0.001),
    "modularity": (0.693, 0.693, 0.424, 0.424),
    "block model": (0.146, 0.737, -0.062, 0.426),
    "cut": (0.718, 0.739, 0.426, 0.426),
}


def _nothing(_: str) -> None:
    return None


def markov_chain(states: int, _: None) -> Job:
    chain = markov.block_chain(_TRANSITIONS, states=states)
    steps = int(30 * states * math.log(states))
    path = np.asarray(markov.simulate(jax.random.key(0), chain, steps=steps))

    def dense() -> np.ndarray:
        counts = np.bincount(path[:-1] * states + path[1:], minlength=states**2)
        left, values, right = scipy.linalg.svd(counts.reshape(states, states).astype(float))
        points = np.hstack([left[:, :3] * values[:3], right[:3].T * values[:3]])
        return KMeans(3, n_init=10, random_state=0).fit_predict(points)

    def claim(labels: np.ndarray) -> tuple[str, bool]:
        error = markov.misclassification(labels, chain.labels)
        return f"{error:.1%} wrong after {steps:,} steps", error == 0

    return Job(
        lambda: markov.cluster(path, clusters=3).chain.labels,
        dense if states <= 3000 else None,
        accuracy=0,
        gap=markov.misclassification,
        claim=claim,
    )


def _karate(_: str) -> tuple[Any, None]:
    return cut.as_graph(nx.karate_club_graph(), weight=None).adjacency, None


def _polblogs(path: str) -> tuple[Any, np.ndarray]:
    """The largest component, undirected, binary and without loops; and each blog's leaning."""
    graph = nx.from_scipy_sparse_array(load_graph(path, undirected=True, weighted=False).adjacency)
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    kept = sorted(max(nx.connected_components(graph), key=len))
    with open(path) as file:
        leanings = np.array(
            [int(line.split()[1]) for line in file if line.split()[:1] == ["value"]]
        )
    return nx.to_scipy_sparse_array(graph, kept, dtype=float), leanings[kept]


def sweeps(constrained: bool, own: int, theirs: int, given: tuple[Any, Any]) -> Job:
    """Both infer the concentration in 20 steps a sweep, and start from the same labels."""
    from bayesian_cut.cuts import bayesian_models

    graph, model = cut.as_graph(given[0]), cut.Model(constrained=constrained)
    start = cut.spectral_cut(graph, method="modularity")
    kind = "BayesianStochasticBlockmodelSharedEtaOut"
    kind = "ShiftedApproximateBayesianCommunityDetection" if constrained else kind
    prior = {f"{name}_{side}": 0.01 for name in ("alpha", "beta") for side in ("in", "out")}

    def baseline() -> np.ndarray:
        np.random.seed(0)  # noqa: NPY002  (it draws from the global state)
        matrix, settings = (
            scipy.sparse.csr_matrix(given[0], dtype=int),
            prior | {"b": 1, "gamma": None},
        )
        run = bayesian_models.Model(kind, matrix, settings, Y=start, marginalize_phi=True)
        run.add_chains(1)
        run.run_chains(theirs, n_burn_in_samples=0, starting_point=start.copy(), parallel=False)
        return run.chains[0].anneal_max_log_lik_z_

    def gap(samples: cut.Samples, labels: np.ndarray) -> float:
        at = cut.Model(concentration=np.median(samples.concentration), constrained=constrained)
        return markov.misclassification(cut.polish(graph, samples.labels[0, -1], at), labels)

    run = {"model": model, "chains": _CHAINS, "sweeps": own, "starts": [start] * _CHAINS}
    # The baseline ends with greedy sweeps; it is credited with three.
    return Job(
        lambda: cut.sample(jax.random.key(0), graph, **run),
        baseline,
        accuracy=0.03,
        gap=gap,
        claim=(f"{_CHAINS * own:,} sweeps", True),
        baseline_share=(theirs + 3) / (_CHAINS * own),
    )


def published_table(given: tuple[Any, np.ndarray]) -> Job:
    """The block model's means follow the share of chains that leave its split by degree."""
    graph, key = cut.as_graph(given[0]), jax.random.key(0)

    def row(name: str) -> tuple[float, ...]:
        if name in ("cut", "block model"):
            model = cut.Model(constrained=name == "cut")
            found = cut.partition(key, graph, model=model, spectral_starts=0).polished
        else:
            found = [cut.spectral_cut(graph, method=name)]
        information = [cut.normalised_mutual_information(labels, given[1]) for labels in found]
        modularity = [cut.modularity(graph, labels) for labels in found]
        return np.mean(information), max(information), np.mean(modularity), max(modularity)

    def claim(table: dict[str, tuple[float, ...]]) -> tuple[str, bool]:
        gaps = np.abs([np.subtract(table[name], _PUBLISHED[name]) for name in _PUBLISHED])
        close = gaps <= [[0.001] * 4] * 3 + [
            [np.inf, 0.015, np.inf, 0.001],
            [0.015, 0.015, 0.001, 0.001],
        ]
        stuck = table["block model"][2] < table["block model"][3] / 2
        text = "; ".join(
            "{} {:.3f}/{:.3f} {:.3f}/{:.3f}".format(name, *values) for name, values in table.items()
        )
        return text, bool(close.all() and stuck and (graph.size, graph.links) == (1222, 16714))

    return Job(lambda: {name: row(name) for name in _PUBLISHED}, None, accuracy=0, claim=claim)


def _planted(nodes: int, links: int) -> cut.Graph:
    """Two groups, with degrees as uneven as those of the political blogs."""
    random = np.random.default_rng(0)
    law = random.lognormal(0, 1.1, nodes // 2)
    ends = random.choice(nodes // 2, (2, links), p=law / law.sum())
    side = random.random(links) < 0.5
    ends += nodes // 2 * np.array([side, side ^ (random.random(links) < 0.1)])
    half = scipy.sparse.coo_array((np.ones(links), tuple(ends)), (nodes, nodes))
    return cut.as_graph(half + half.T)


def tenfold(_: None) -> Job:
    def run(graph: cut.Graph) -> cut.Samples:
        return cut.sample(jax.random.key(0), graph, chains=_CHAINS, sweeps=10, records=1)

    small, large = _planted(1222, 16714), _planted(12220, 167140)

    def claim(_: Any) -> tuple[str, bool]:
        growth = best_seconds(lambda: run(large)) / best_seconds(lambda: run(small))
        return f"ten times the nodes and links take {growth:.1f} times as long", growth < 13

    return Job(lambda: run(large), None, accuracy=0, claim=claim)


_BLOGS = {"source": "polblogs"}
CASES = {
    "markov": Case(_nothing, functools.partial(markov_chain, 3000), 10),
    "markov-large": Case(_nothing, functools.partial(markov_chain, 30_000), None, max_gigabytes=2),
    "cut-karate": Case(_karate, functools.partial(sweeps, True, 1000, 100), 100),
    "cut-polblogs": Case(_polblogs, functools.partial(sweeps, False, 50, 30), 100, **_BLOGS),
    "cut-tenfold": Case(_nothing, tenfold, None),
    "cut-table": Case(_polblogs, published_table, None, slow=True, **_BLOGS),
}
