"""One Markov chain over partitions. It keeps `eta` in its state, so it never needs `P`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxdrop.clustering.cut.graph import Graph
from jaxdrop.clustering.cut.model import (
    LEAST_CONCENTRATION,
    Counts,
    degree_terms,
    group_terms,
    link_terms,
)
from jaxdrop.clustering.cut.truncated import TRIES, redraw_log_gamma

_METROPOLIS_STEPS, _METROPOLIS_SCALE = 20, 0.1
# What the rest of a row's work costs, in neighbours.
_ROW_OVERHEAD = 48


class Rows(NamedTuple):
    """The neighbours of each node in turn, in rows of one width. A hub takes several rows.

    So a sweep costs the nodes plus the links, where padding to the largest degree would not.
    """

    node: np.ndarray | Array
    neighbours: np.ndarray | Array
    weights: np.ndarray | Array
    last: np.ndarray | Array
    degree: np.ndarray | Array
    loops: np.ndarray | Array

    @classmethod
    def of(cls, graph: Graph) -> "Rows":
        matrix, lengths = graph.adjacency, np.diff(graph.adjacency.indptr)
        width = min(
            (2**i for i in range(1, 13)),
            key=lambda w: np.maximum(-(-lengths // w), 1).sum() * (w + _ROW_OVERHEAD),
        )
        heights = np.maximum(-(-lengths // width), 1)
        node = np.repeat(np.arange(graph.size, dtype=np.int32), heights)
        part = np.arange(len(node)) - (np.cumsum(heights) - heights)[node]
        entries = (matrix.indptr[node] + part * width)[:, None] + np.arange(width)
        neighbours = matrix.indices.take(entries, mode="clip").astype(np.int32)
        real = (entries < matrix.indptr[node + 1, None]) & (neighbours != node[:, None])
        weights = matrix.data.take(entries, mode="clip") * real
        last = part == heights[node] - 1
        return cls(node, neighbours, weights, last, graph.degrees[node], matrix.diagonal()[node] / 2)


class Setting(NamedTuple):
    """The graph and the priors. `None` marks what is not inferred."""

    rows: Rows
    degrees: tuple[np.ndarray | Array, np.ndarray | Array]  # the distinct ones, and how many
    prior: tuple[np.ndarray | Array, np.ndarray | Array]
    most_concentration: np.ndarray | Array | None
    prior_probabilities: tuple[np.ndarray | Array, np.ndarray | Array] | None  # log b to log P


class State(NamedTuple):
    labels: Array
    counts: Counts
    log_etas: Array
    concentration: Array
    log_ratios: Array  # infinite without the constraint


def start(setting: Setting, labels: Array, concentration: Array, log_ratios: Array) -> State:
    rows, own = setting.rows, labels[setting.rows.node]
    inside = (rows.weights * (labels[rows.neighbours] == own[:, None]).astype(float)).sum(axis=1)
    last = jnp.asarray(rows.last, float)
    parts = jnp.stack([last, last * rows.degree, last * rows.loops + inside / 2], axis=1)
    counts = Counts(*jax.ops.segment_sum(parts, own.astype(jnp.int32), len(log_ratios)).T)
    density = jnp.log(counts.volumes.sum() / len(labels) ** 2)
    log_etas = density + jnp.append(jnp.minimum(log_ratios.min(), 0), jnp.zeros_like(log_ratios))
    return State(labels, counts, log_etas, concentration, log_ratios)


def _redraw_etas(key: PRNGKeyArray, setting: Setting, state: State) -> Array:
    """`eta_0`, then the others, then their common scale, which frees them when they are pinned."""
    shapes, rates = state.counts.posterior(*setting.prior)
    log_rates, free = jnp.log(rates), jnp.array(jnp.inf)
    uniforms = jax.random.uniform(key, (len(shapes) + 1, 2, TRIES))
    old, ceiling = state.log_etas, (state.log_etas[1:] + state.log_ratios).min()
    between = redraw_log_gamma(uniforms[0], old[0], shapes[0], log_rates[0], -free, ceiling)
    inside = jax.vmap(redraw_log_gamma, (0, 0, 0, 0, 0, None))(
        uniforms[1:-1], old[1:], shapes[1:], log_rates[1:], between - state.log_ratios, free
    )
    new = jnp.append(between, inside)
    total = jax.nn.logsumexp(new + log_rates)
    return new + redraw_log_gamma(uniforms[-1], jnp.zeros(()), shapes.sum(), total, -free, free)


def _redraw_labels(key: PRNGKeyArray, rows: Rows, state: State) -> State:
    gamma, log_etas = state.concentration, state.log_etas
    contrast, excess = log_etas[1:] - log_etas[0], jnp.exp(log_etas[1:]) - jnp.exp(log_etas[0])
    names = jnp.arange(len(contrast), dtype=state.labels.dtype)

    def visit(carry: tuple[Array, Array], given: tuple[Rows, Array]) -> tuple[tuple, None]:
        (labels, (sizes, volumes, inner, terms, links)), (row, uniform) = carry, given
        around = labels.at[row.neighbours].get(mode="promise_in_bounds", wrap_negative_indices=False)
        links += jnp.where(around[None] == names[:, None], row.weights[None], 0).sum(axis=1)
        old = jax.lax.dynamic_index_in_dim(labels, row.node, 0, False, allow_negative_indices=False)
        # Each group has its term as it stands, and needs one more: without the node, or with it.
        sign = jnp.where(names == old, -1.0, 1.0)
        other = group_terms(sizes + sign, volumes + sign * row.degree, gamma)
        logs = links * contrast + row.loops * log_etas[1:] - (sizes + sign / 2) * excess
        logs += sign * (other - terms)
        weights = jnp.exp(logs - logs.max())
        below = jnp.where(names[None] <= names[:, None], weights[None], 0).sum(axis=1)
        drawn = (below[:-1] <= uniform * below[-1]).sum(dtype=labels.dtype)
        new = jnp.where(row.last & (sizes + sign > 0).all(), drawn, old)
        change = (names == new).astype(float) - (names == old).astype(float)
        tallies = jnp.stack(
            [
                sizes + change,
                volumes + change * row.degree,
                inner + change * (links + row.loops),
                jnp.where(change == 0, terms, other),
                jnp.where(row.last, 0, links),
            ]
        )
        labels = jax.lax.dynamic_update_index_in_dim(
            labels, new, row.node, 0, allow_negative_indices=False
        )
        return (labels, tallies), None

    terms = group_terms(state.counts.sizes, state.counts.volumes, gamma)
    first = state.labels, jnp.stack([*state.counts, terms, jnp.zeros_like(terms)])
    labels, tallies = jax.lax.scan(visit, first, (rows, jax.random.uniform(key, rows.node.shape)))[0]
    return state._replace(labels=labels, counts=Counts(*tallies[:3]))


def _concentration_terms(setting: Setting, counts: Counts, concentration: Array) -> Array:
    groups = group_terms(counts.sizes, counts.volumes, concentration).sum()
    return groups + degree_terms(*setting.degrees, concentration)


def _redraw_concentration(key: PRNGKeyArray, setting: Setting, state: State) -> Array:
    """A random walk in `log gamma`, whose prior is flat."""

    def step(carry: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple, None]:
        (gamma, value), (factor, threshold) = carry, given
        trial = gamma * factor
        reached = _concentration_terms(setting, state.counts, trial)
        accept = (reached - value > threshold) & (trial >= LEAST_CONCENTRATION)
        accept &= trial <= setting.most_concentration
        return (jnp.where(accept, trial, gamma), jnp.where(accept, reached, value)), None

    # One more step, which stands still, spares the compiler a second copy of the terms.
    moves, tests = jax.random.uniform(key, (2, _METROPOLIS_STEPS + 1))
    factors = jnp.exp(_METROPOLIS_SCALE * 2**0.5 * jax.lax.erf_inv(2 * moves - 1)).at[0].set(1)
    first = state.concentration, jnp.array(-jnp.inf)
    return jax.lax.scan(step, first, (factors, jnp.log(tests)))[0][0]


def _redraw_ratio(key: PRNGKeyArray, table: tuple, state: State) -> Array:
    """Propose `b` uniformly among those that the etas allow, and weigh by `1 / P` of the prior."""
    move, test = jax.random.uniform(key, (2,))
    least = jnp.exp(state.log_etas[0] - state.log_etas[1:].min())
    pair = jnp.stack([state.log_ratios[0], jnp.log1p(-move * (1 - least))])
    now, then = jnp.interp(pair, *table)
    return jnp.where(jnp.log(test) < now - then, pair[1], state.log_ratios)


def sweep(key: PRNGKeyArray, setting: Setting, state: State) -> State:
    keys = jax.random.split(key, 4)
    state = state._replace(log_etas=_redraw_etas(keys[0], setting, state))
    state = _redraw_labels(keys[1], setting.rows, state)
    if setting.most_concentration is not None:
        state = state._replace(concentration=_redraw_concentration(keys[2], setting, state))
    if (table := setting.prior_probabilities) is not None:
        state = state._replace(log_ratios=_redraw_ratio(keys[3], table, state))
    return state


def block_score(setting: Setting, state: State) -> Array:
    """The score without the constraint, less the graph's constant."""
    own = _concentration_terms(setting, state.counts, state.concentration)
    return own + link_terms(state.counts, *setting.prior)
