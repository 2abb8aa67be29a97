"""From a graph to its best partition and the certainty of each node, in one call."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxdrop.clustering.cut.graph import Graph, as_graph, with_isolated
from jaxdrop.clustering.cut.model import Model
from jaxdrop.clustering.cut.polishing import polish
from jaxdrop.clustering.cut.sampler import Samples, sample
from jaxdrop.clustering.cut.scoring import score
from jaxdrop.clustering.cut.spectral import lowest_modes
from jaxdrop.clustering.labels import best_relabelling, k_means, renumbered
from jaxdrop.numerics.checks import as_count

# A chain's best record is sought among this many, ranked by a bound on the score.
_CONTENDERS = 8
_MOST_VOTES = 10_000


@dataclasses.dataclass(frozen=True, repr=False)
class Partition:
    """The best partition found, and how sure the posterior is of it.

    Attributes:
        labels: each node's group.
        certainty: the posterior probability that a node is in that group.
        isolated: the nodes with no links, which were set aside. They join the largest group, with
            a certainty of `1 / groups`. The fields below are about the other nodes.
        score: `log p(graph, labels)` under `model`.
        model: with the inferred parameters filled in.
        agreeing: the chains that reached the scores of the best one. Only they count towards
            `certainty`; if they are few, take more sweeps.
        polished: each chain's best record, after polishing.
        samples: all records.
    """

    labels: dict[Hashable, int]
    certainty: dict[Hashable, float]
    isolated: list[Hashable]
    score: float
    model: Model
    agreeing: np.ndarray
    polished: np.ndarray
    samples: Samples

    def __repr__(self) -> str:
        sizes = np.bincount(list(self.labels.values())).tolist()
        return f"Partition(sizes {sizes}, score {self.score:.2f})"


def _model_at(samples: Samples, chain: int, record: int) -> Model:
    inferred: dict[str, Any] = {"concentration": float(samples.concentration[chain, record])}
    if samples.model.constrained and samples.model.density_ratio is None:
        inferred["density_ratio"] = float(samples.density_ratio[chain, record, 0])
    return dataclasses.replace(samples.model, **inferred)


def _polished(
    graph: Graph, samples: Samples, bounds: np.ndarray, progress: Callable[[str], None] | None
) -> tuple[np.ndarray, list[Model], list[float]]:
    """Each chain's best record after polishing, with its parameters and its score."""
    chains = np.arange(len(bounds))
    contenders = np.argsort(-bounds, axis=1)[:, :_CONTENDERS]
    best = contenders[chains, samples.scores((chains[:, None], contenders)).argmax(axis=1)]
    # Chains that share a best record share its polishing, at the best of their parameters.
    found: dict[bytes, tuple[np.ndarray, Model, float]] = {}
    names = [renumbered(row).tobytes() for row in samples.labels[chains, best]]
    for done, chain in enumerate(np.argsort(-bounds[chains, best]).tolist()):
        if names[chain] not in found:
            if progress:
                progress(f"polishing chain {done + 1:,} of {len(chains):,}")
            model = _model_at(samples, chain, int(best[chain]))
            labels = polish(graph, samples.labels[chain, best[chain]], model)
            found[names[chain]] = labels, model, score(graph, labels, model)
    labels, models, scores = zip(*(found[name] for name in names), strict=True)
    return np.array(labels), list(models), list(scores)


def _certainty(votes: np.ndarray, labels: np.ndarray, groups: int) -> np.ndarray:
    """The share of `votes` that agree with `labels`, once each is renumbered to fit them best."""
    agreed, codes = np.zeros(len(labels)), groups * labels
    for vote in votes:
        overlaps = np.bincount(codes + vote, minlength=groups**2).reshape(groups, groups)
        agreed += best_relabelling(overlaps)[1][labels] == vote
    return agreed / len(votes)


def _spectral_starts(graph: Graph, groups: int, count: int) -> list[np.ndarray]:
    if not count:
        return []
    labels = k_means(lowest_modes(graph, groups, True)[0], groups, 0)
    return [labels] * count if labels.max() == groups - 1 else []


def partition(
    key: PRNGKeyArray,
    graph: Any,
    groups: int = 2,
    *,
    model: Model | None = None,
    chains: int = 100,
    sweeps: int = 1000,
    spectral_starts: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Partition:
    """Sample, polish each chain's best record, and keep the best of those.

    The certainty comes from the second half of the records.

    Args:
        graph: a NetworkX graph, a SciPy sparse matrix or an array.
        spectral_starts: how many chains start from the normalised cut; by default a tenth. From a
            random start a chain can freeze on a lattice, or under large weights.
        progress: called with a line of text as the work goes on, such as `print`.

    >>> triangles = jnp.kron(jnp.eye(2), 1 - jnp.eye(3))
    >>> partition(key, triangles, chains=4, sweeps=50).labels
    {0: 0, 1: 0, 2: 0, 3: 1, 4: 1, 5: 1}
    """
    whole, chains = as_graph(graph), as_count("chains", chains)
    graph, kept = whole.without_isolated(groups := whole.checked_groups(groups))
    guided = chains // 10 if spectral_starts is None else spectral_starts
    starts = _spectral_starts(graph, groups, as_count("spectral_starts", guided, 0))
    options: dict[str, Any] = {"chains": chains, "sweeps": sweeps, "progress": progress}
    samples = sample(key, graph, groups, model=model, starts=starts, **options)
    bounds = samples.scores(bound=True)
    polished, models, scores = _polished(graph, samples, bounds, progress)
    winner, settled = int(np.argmax(scores)), slice(bounds.shape[1] // 2, None)

    # A chain stuck in a lesser mode holds next to no posterior mass, so it gets no vote.
    low, high = np.quantile(bounds[:, settled], [0.05, 0.95], axis=1)
    agreeing = np.flatnonzero(high >= low.max() - 1e-6)
    votes = samples.labels[agreeing, settled]
    votes = votes[:, :: -(-votes[..., 0].size // _MOST_VOTES)].reshape(-1, graph.size)
    interchangeable = np.ndim(samples.model.density_ratio) == 0
    labels = renumbered(polished[winner]) if interchangeable else polished[winner]
    certainty = np.full(whole.size, 1 / groups)
    certainty[kept] = _certainty(votes, labels, groups)
    return Partition(
        labels=dict(zip(whole.nodes, with_isolated(labels, kept).tolist(), strict=True)),
        certainty=dict(zip(whole.nodes, certainty.tolist(), strict=True)),
        isolated=[whole.nodes[i] for i in np.flatnonzero(~kept).tolist()],
        score=scores[winner],
        model=models[winner],
        agreeing=agreeing,
        polished=polished,
        samples=samples,
    )
