"""Greedy moves to the nearest partition that no move of one node improves."""

from typing import Any

import numpy as np

from jaxdrop.clustering.cut.constraint import log_bounds
from jaxdrop.clustering.cut.graph import Graph, as_graph
from jaxdrop.clustering.cut.model import Counts, Model
from jaxdrop.clustering.cut.scoring import Scorer, count
from jaxdrop.clustering.labels import one_hot

_ENTRIES_AT_ONCE = 2**18


def _value(scorer: Scorer, counts: Counts) -> float:
    return float(scorer.block_terms(counts) + scorer.constraint_term(counts))


def _after_moves(scorer: Scorer, moved: Counts, goal: float) -> np.ndarray:
    """The values of the `moved` counts that pass `goal`, and `-inf` for the rest.

    `log P` is costly, so it is bounded first by 0 and then by its single constraints.
    """
    values = scorer.block_terms(moved)
    open_ = (values > goal) & (moved.sizes > 0).all(axis=-1)
    if scorer.model.constrained:
        upper = log_bounds(*scorer.arguments(Counts(*(x[open_] for x in moved))))[1]
        open_[open_] = values[open_] + upper > goal
        values[open_] += scorer.constraint_term(Counts(*(x[open_] for x in moved)))
    return np.where(open_ & (values > goal), values, -np.inf)


def _best_moves(
    graph: Graph, scorer: Scorer, labels: np.ndarray, counts: Counts, goal: float
) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that gain by moving alone, the best first, and where each would go."""
    groups, members = scorer.groups, one_hot(labels, scorer.groups)
    loops = graph.adjacency.diagonal()[:, None]
    attached = graph.adjacency @ members - loops * members + loops / 2
    others = (labels[:, None] + np.arange(1, groups)) % groups
    values, at_once = np.empty(others.shape), max(_ENTRIES_AT_ONCE // groups**2, 1)
    for nodes in (slice(i, i + at_once) for i in range(0, graph.size, at_once)):
        change = np.eye(groups)[others[nodes]] - members[nodes, None]
        own = 1, graph.degrees[nodes, None, None], attached[nodes, None]
        moved = Counts(*(total + change * part for total, part in zip(counts, own, strict=True)))
        values[nodes] = _after_moves(scorer, moved, goal)
    best = values.max(axis=1)
    movers = np.argsort(-best, kind="stable")[: np.isfinite(best).sum()]
    return movers, others[movers, values[movers].argmax(axis=1)]


def polish(graph: Any, labels: Any, model: Model) -> np.ndarray:
    """Raise the score until no move of one node does. No group is emptied.

    Each round moves all the nodes that would gain alone, or else the better half of them, and so
    on, so that few rounds are needed however large the graph.

    >>> triangles = jnp.kron(jnp.eye(2), 1 - jnp.eye(3))
    >>> polish(triangles, [0, 0, 1, 1, 1, 1], Model(concentration=1))
    array([0, 0, 0, 1, 1, 1])
    """
    graph = as_graph(graph)
    labels = graph.checked_labels(labels)
    scorer = Scorer(model, graph.checked_groups(labels.max() + 1))
    counts = count(graph, labels, scorer.groups)
    if not counts.sizes.all():
        raise ValueError(f"group {counts.sizes.argmin()} is empty; number the groups without gaps")
    value = _value(scorer, counts)
    while True:
        rounding = 1e-12 * (abs(value) + graph.links)
        movers, targets = _best_moves(graph, scorer, labels, counts, value + rounding)
        while len(movers):
            trial = labels.copy()
            trial[movers] = targets
            counts = count(graph, trial, scorer.groups)
            if counts.sizes.all() and (reached := _value(scorer, counts)) > value:
                break
            movers, targets = movers[: len(movers) // 2], targets[: len(movers) // 2]
        else:
            return labels
        labels, value = trial, reached
