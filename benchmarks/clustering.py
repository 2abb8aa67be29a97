"""Block Markov chains against a sparse SVD; the Bayesian Cut beside other ways to cut a graph."""

import functools
import math
import time
from typing import Any

import jax
import networkx as nx
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import svds
from sklearn.cluster import KMeans, SpectralClustering
from threadpoolctl import ThreadpoolController

from benchmarks.cases import Case, Job, best_seconds
from jaxdrop.clustering import cut, markov
from jaxdrop.data import load_graph

_TRANSITIONS = np.array([[2, 3, 5], [3, 5, 2], [5, 2, 3]]) / 10
_CHAINS = 100
_SWEEPS = 1, 2, 4, 8, 16, 32, 64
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


def markov_chain(states: int, as_list: bool, _: None) -> Job:
    """The baseline's settings are the fastest that were found to get every label."""
    chain = markov.block_chain(_TRANSITIONS, states=states)
    steps = int(30 * states * math.log(states))
    path = np.asarray(markov.simulate(jax.random.key(0), chain, steps=steps))
    given, pools = path.tolist() if as_list else path, ThreadpoolController()

    def plain() -> np.ndarray:
        visited = np.asarray(given)
        counts = scipy.sparse.coo_array((np.ones(steps, np.float32), (visited[:-1], visited[1:])))
        with pools.limit(limits=1):
            left, values, right = svds(counts, 3, ncv=7, tol=0.3, rng=0)
            points = np.hstack([left * values, right.T * values])
            return KMeans(3, random_state=0).fit_predict(points)

    def claim(labels: np.ndarray) -> tuple[str, bool]:
        error = markov.misclassification(labels, chain.labels)
        return f"{error:.1%} wrong after {steps:,} steps", error == 0

    return Job(
        lambda: markov.cluster(given, clusters=3).chain.labels,
        plain,
        accuracy=0,
        gap=markov.misclassification,
        claim=claim,
    )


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


def _bayesian_cut(matrix: Any, start: np.ndarray, sweeps: int) -> np.ndarray:
    """One chain of `bayesian-cut` 0.1.2b0: its block model, as its constrained one is slow."""
    from bayesian_cut.cuts import bayesian_models

    np.random.seed(0)  # noqa: NPY002  (it draws from the global state)
    prior = {f"{name}_{side}": 0.01 for name in ("alpha", "beta") for side in ("in", "out")}
    run = bayesian_models.Model(
        "BayesianStochasticBlockmodelSharedEtaOut",
        scipy.sparse.csr_matrix(matrix, dtype=int),
        prior | {"b": 1, "gamma": None},
        Y=start,
        marginalize_phi=True,
    )
    run.add_chains(1)
    run.run_chains(sweeps, n_burn_in_samples=0, starting_point=start.copy(), parallel=False)
    return np.ravel(run.chains[0].anneal_max_log_lik_z_)


def good_cut(given: tuple[Any, np.ndarray]) -> Job:
    """Each sampler runs one chain from the same start, for the fewest sweeps that do.

    A cut is good if its score is within one of the best that a hundred chains find.
    """
    (matrix, truth), key = given, jax.random.key(0)
    graph, network = cut.as_graph(matrix), nx.from_scipy_sparse_array(matrix)
    best, start = (
        cut.partition(key, graph, sweeps=100),
        cut.spectral_cut(graph, method="modularity"),
    )
    model = best.model

    def shortfall(labels: np.ndarray) -> float:
        return best.score - cut.score(graph, labels, model)

    def ours(sweeps: int) -> np.ndarray:
        samples = cut.sample(key, graph, chains=1, sweeps=sweeps, starts=[start])
        inferred = cut.Model(concentration=samples.concentration[0, -1])
        return cut.polish(graph, samples.labels[0, -1], inferred)

    def louvain() -> np.ndarray:
        parts = nx.community.louvain_communities(network, seed=0)
        return graph.checked_labels({node: i for i, part in enumerate(parts) for node in part})

    def describe(name: str, method: Any) -> str:
        began, labels = time.perf_counter(), method()
        seconds, information = time.perf_counter() - began, cut.normalised_mutual_information
        return (
            f"{name} {seconds:.3f} s, {len(set(labels))} groups, NMI "
            f"{information(labels, truth):.3f}, modularity {cut.modularity(graph, labels):.3f}, "
            f"score {-shortfall(labels):+.1f}"
        )

    sides = ours, functools.partial(_bayesian_cut, matrix, start)
    needed = [next((n for n in _SWEEPS if shortfall(side(n)) < 1), _SWEEPS[-1]) for side in sides]
    first, second = map(functools.partial, sides, needed)
    spectral = SpectralClustering(2, affinity="precomputed", random_state=0)
    methods = {
        f"jaxdrop in {needed[0]} sweeps": first,
        f"bayesian-cut in {needed[1]}": second,
        "partition by default": lambda: graph.checked_labels(cut.partition(key, graph).labels),
        "Louvain": louvain,
        "spectral": lambda: spectral.fit_predict(matrix.toarray()),
    }
    return Job(
        first,
        second,
        accuracy=1,
        gap=lambda ours, theirs: shortfall(ours) - shortfall(theirs),
        claim=lambda _: ("; ".join(describe(*pair) for pair in methods.items()), True),
    )


def many_groups(groups: int, chains: int, sweeps: int, _: None) -> Job:
    """Not a race: the constraint may cost as much again as the block model without it."""
    graph = cut.as_graph(nx.barabasi_albert_graph(300, 3, seed=0))

    def run(constrained: bool) -> float:
        options = {"model": cut.Model(constrained=constrained), "chains": chains, "sweeps": sweeps}
        return cut.partition(jax.random.key(0), graph, groups, **options).score

    return Job(lambda: run(True), lambda: run(False), accuracy=np.inf)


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
    **{
        f"markov-{states}" + "-list" * as_list: Case(
            _nothing, functools.partial(markov_chain, states, as_list), 1 if as_list else 2, 2.0
        )
        for states, as_list in ((3000, False), (30_000, False), (100, True), (3000, True))
    },
    "cut-polblogs": Case(_polblogs, good_cut, 2, slow=True, **_BLOGS),
    **{
        f"cut-{groups}-groups": Case(_nothing, functools.partial(many_groups, groups, 4, 50), 0.5)
        for groups in (30, 100)
    },
    "cut-tenfold": Case(_nothing, tenfold, None),
    "cut-table": Case(_polblogs, published_table, None, slow=True, **_BLOGS),
}
