"""Greedy moves to the nearest partition that no move of one node improves."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from jaxdrop.clustering.cut.constraint import Trapezoid, log_bounds, log_factors, trapezoid
from jaxdrop.clustering.cut.graph import Graph, as_graph
from jaxdrop.clustering.cut.model import Counts, Model, group_terms, link_evidence
from jaxdrop.clustering.cut.scoring import Scorer, count
from jaxdrop.clustering.labels import one_hot

_ENTRIES_AT_ONCE = 2**18
# Between the even and the odd nodes of a rule that was fitted before the move.
_MOST_DISAGREEMENT = 1e-4
# Up to here a product of all pairs of kinds is faster than picking the pairs that occur.
_KINDS_PER_GROUP = 20


class _Position(NamedTuple):
    """A partition, its score up to a constant, and the rule that gave its `P` if one did."""

    labels: np.ndarray
    counts: Counts
    value: float
    rule: Trapezoid | None


def _position(
    graph: Graph, scorer: Scorer, labels: np.ndarray, least: float = -np.inf
) -> _Position | None:
    """`None` if a group is empty, or if the value is not above `least`."""
    counts, rule = count(graph, labels, scorer.groups), None
    if not counts.sizes.all() or (value := float(scorer.block_terms(counts))) <= least:
        return None
    if scorer.model.constrained:
        rule = trapezoid(*(x[None] for x in scorer.arguments(counts)))
        rule = rule if rule.sound[0] else None
        value += float(rule.value[0] if rule else scorer.constraint_term(counts))
    return _Position(labels, counts, value, rule) if value > least else None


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


def _one_by_one(
    scorer: Scorer, counts: Counts, own: np.ndarray, steps: Counts, values: np.ndarray, goal: float
) -> np.ndarray:
    """`values` with the constraint's term, for the moves whose values pass `goal` without it."""
    values, (nodes, targets) = values.copy(), np.nonzero(values > goal)
    at_once = max(_ENTRIES_AT_ONCE // scorer.groups, 1)
    for some in (slice(i, i + at_once) for i in range(0, len(nodes), at_once)):
        moves = nodes[some], targets[some]
        changed = own[moves[0]] + one_hot(moves[1], scorer.groups)
        pairs = zip(counts, steps, strict=True)
        moved = Counts(*(x + changed * step[moves[0]] for x, step in pairs))
        values[moves] = _with_constraint(scorer, moved, values[moves], goal)
    return values


def _all_at_once(
    scorer: Scorer, counts: Counts, own: np.ndarray, steps: Counts, rule: Trapezoid
) -> np.ndarray:
    """`log P` after each move, by the nodes of the `rule` for `counts`; NaN where they do not do.

    A move multiplies the integrand by one factor for the group that is left, and one for the group
    that is joined. Each depends only on the node's links into that group, so few are distinct.
    """
    (shapes, rates), u = counts.posterior(*scorer.model.prior(scorer.groups)), rule.u[0]
    # A kind's code holds those links, the group, and whether it is left. Most have no links.
    kinds, linked = np.tile(np.arange(scorer.groups), (len(own), 1)), own | (steps.inner != 0)
    codes = 2 * (np.abs(steps.inner[linked]).astype(np.int64) * scorer.groups + kinds[linked])
    distinct, places = np.unique(codes + own[linked], return_inverse=True)
    kinds[linked] = scorer.groups + places
    rest, leaves = np.divmod(np.concatenate([2 * np.arange(scorer.groups), distinct]), 2)
    (links, group), sign = np.divmod(rest, scorer.groups), 1 - 2 * leaves
    links, pairs = sign * links, sign * counts.sizes[group] + 0.5
    ratios = (rates[1:][group] + pairs) / (scorer.model.ratios(scorer.groups)[group] * rates[0])
    shape = shapes[1:][group] + links
    logs = log_factors(shape[None], np.log(ratios)[None], rule.u)[0] - rule.factors[0, group]
    # What the groups gain in links and in pairs, the law of `eta_0` loses.
    logs += np.outer(pairs / rates[0], np.exp(u)) - np.outer(links, u) + rule.weights[0] / 2
    tops = logs.max(axis=1)
    factors, left = np.exp(logs - tops[:, None]), kinds[own]
    even, odd = (
        np.take_along_axis(part[left] @ part.T, kinds, axis=1)
        if len(factors) < _KINDS_PER_GROUP * scorer.groups
        else np.einsum("nu,ngu->ng", part[left], part[kinds])
        for part in (factors[:, ::2].copy(), factors[:, 1::2].copy())
    )

    def of_move(values: np.ndarray) -> np.ndarray:
        return values[kinds] + values[left][:, None]

    between = shapes[0] - of_move(links)
    normaliser = between * np.log1p(-of_move(pairs) / rates[0]) - gammaln(between)
    values = rule.value[0] + np.log(even + odd) + of_move(tops) + normaliser + gammaln(shapes[0])
    return np.where(np.abs(even / odd - 1) < _MOST_DISAGREEMENT, values, np.nan)


def _after_moves(
    scorer: Scorer, at: _Position, own: np.ndarray, steps: Counts, goal: float
) -> np.ndarray:
    """For each node and group, a value that the move reaches. It may be too low if under `goal`."""
    values = _block_terms(scorer, at.counts, own, steps)
    if not scorer.model.constrained:
        return values
    known = np.full(values.shape, np.nan)
    if at.rule and np.count_nonzero(values > goal) > scorer.groups:
        with np.errstate(all="ignore"):
            known = values + _all_at_once(scorer, at.counts, own, steps, at.rule)
    open_ = np.isnan(known)
    rest = _one_by_one(scorer, at.counts, own, steps, np.where(open_, values, -np.inf), goal)
    return np.where(open_, rest, known)


def _best_moves(graph: Graph, scorer: Scorer, at: _Position) -> tuple[np.ndarray, np.ndarray]:
    """Nodes that gain by moving alone, the best first, and where each would go."""
    goal = at.value + 1e-12 * (abs(at.value) + graph.links)  # beyond rounding
    members, loops = one_hot(at.labels, scorer.groups), graph.adjacency.diagonal()[:, None]
    attached, signs = graph.adjacency @ members - loops * members + loops / 2, 1 - 2 * members
    steps = signs, signs * graph.degrees[:, None], signs * attached
    values, at_once = np.empty(members.shape), max(_ENTRIES_AT_ONCE // scorer.groups, 1)
    for nodes in (slice(i, i + at_once) for i in range(0, graph.size, at_once)):
        own, their_steps = members[nodes] > 0, Counts(*(step[nodes] for step in steps))
        values[nodes] = _after_moves(scorer, at, own, their_steps, goal)
    best = np.max(values, axis=1)
    movers = np.flatnonzero(best > goal)
    movers = movers[np.argsort(-best[movers], kind="stable")]
    return movers, values[movers].argmax(axis=1)


def _improved(graph: Graph, scorer: Scorer, at: _Position) -> _Position | None:
    movers, targets = _best_moves(graph, scorer, at)
    while len(movers):
        trial = at.labels.copy()
        trial[movers] = targets
        if better := _position(graph, scorer, trial, at.value):
            return better
        movers, targets = movers[: len(movers) // 2], targets[: len(movers) // 2]
    return None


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
    if not (sizes := np.bincount(labels)).all():
        raise ValueError(f"group {sizes.argmin()} is empty; number the groups without gaps")
    at = _position(graph, scorer, labels)
    while at:
        labels, at = at.labels, _improved(graph, scorer, at)
    return labels
