"""Greedy moves to the nearest partition that no move of one node improves."""

from typing import Any

import numpy as np

from jaxdrop.clustering.cut.constraint import log_bounds
from jaxdrop.clustering.cut.graph import Graph, as_graph
from jaxdrop.clustering.cut.model import Counts, Model, group_terms, link_evidence
from jaxdrop.clustering.cut.scoring import Scorer, count
from jaxdrop.clustering.labels import one_hot

_ENTRIES_AT_ONCE = 2**18


def _value(scorer: Scorer, counts: Counts) -> float:
    return float(scorer.block_terms(counts) + scorer.constraint_term(counts))


def _block_terms(scorer: Scorer, counts: Counts, own: np.ndarray, steps: Counts) -> np.ndarray:
    """Their values once a node has moved from its `own` group to each other group.

    `steps` is what each group gains if the node joins it, or for its own if it leaves.
    """
    model, (shapes, rates) = scorer.model, scorer.model.prior(scorer.groups)

    def inside(counts: Counts) -> np.ndarray:
        links = link_evidence(counts.inner, counts.sizes**2 / 2, shapes[1], rates[1])
        return links + group_terms(counts.sizes, counts.volumes, model.concentration)

    def of_move(change: np.ndarray) -> np.ndarray:
        return change + change[own][:, None]

    before, (links, pairs) = inside(counts), counts.links_and_pairs()
    after = Counts(*map(np.add, counts, steps))
    possible = ~own & (after.sizes[own] > 0)[:, None]
    links = np.where(possible, links[0] - of_move(steps.inner), 0)
    pairs = np.where(possible, pairs[0] - of_move(after.sizes**2 - counts.sizes**2) / 2, 0)
    values = of_move(inside(after) - before) + link_evidence(links, pairs, shapes[0], rates[0])
    return np.where(possible, before.sum() + values, -np.inf)


def _with_constraint(scorer: Scorer, moved: Counts, values: np.ndarray, goal: float) -> np.ndarray:
    """`values + log P`, or a lower bound on it if some of those pass `goal`: `log P` is costly."""
    lower, upper = log_bounds(*scorer.arguments(moved))
    if not (values + lower > goal).any() and (open_ := values + upper > goal).any():
        lower[open_] = scorer.constraint_term(Counts(*(x[open_] for x in moved)))
    return values + lower


def _after_moves(
    scorer: Scorer, counts: Counts, own: np.ndarray, steps: Counts, goal: float
) -> np.ndarray:
    """For each node and group, a value over `goal` that the move reaches, or else `-inf`."""
    values = _block_terms(scorer, counts, own, steps)
    if scorer.model.constrained:
        nodes, targets = np.nonzero(values > goal)
        changed = own[nodes] + one_hot(targets, scorer.groups)
        moved = Counts(*(x + changed * step[nodes] for x, step in zip(counts, steps, strict=True)))
        values[nodes, targets] = _with_constraint(scorer, moved, values[nodes, targets], goal)
    return np.where(values > goal, values, -np.inf)


def _best_moves(
    graph: Graph, scorer: Scorer, labels: np.ndarray, counts: Counts, goal: float
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes that gain by moving alone, the best first, and where each would go."""
    members, loops = one_hot(labels, scorer.groups), graph.adjacency.diagonal()[:, None]
    attached, signs = graph.adjacency @ members - loops * members + loops / 2, 1 - 2 * members
    steps = signs, signs * graph.degrees[:, None], signs * attached
    values, at_once = np.empty(members.shape), max(_ENTRIES_AT_ONCE // scorer.groups**2, 1)
    for nodes in (slice(i, i + at_once) for i in range(0, graph.size, at_once)):
        own, their_steps = members[nodes] > 0, Counts(*(step[nodes] for step in steps))
        values[nodes] = _after_moves(scorer, counts, own, their_steps, goal)
    best = np.max(values, axis=1)
    movers = np.flatnonzero(best > goal)
    movers = movers[np.argsort(-best[movers], kind="stable")]
    return movers, values[movers].argmax(axis=1)


def polish(graph: Any, labels: Any, model: Model) -> np.ndarray:
    """Raise the score until no move of one node does. No group is emptied.

    Each round moves the nodes that are sure to gain alone, or else the better half of them, and so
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
