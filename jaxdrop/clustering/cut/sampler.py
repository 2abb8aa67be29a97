"""Running the chains, and what they record."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxdrop.clustering.cut import chain
from jaxdrop.clustering.cut.constraint import log_bounds, log_constraint_probability
from jaxdrop.clustering.cut.gibbs import Rows
from jaxdrop.clustering.cut.graph import Graph, as_graph
from jaxdrop.clustering.cut.model import Counts, Model
from jaxdrop.clustering.cut.scoring import constraint_arguments, graph_terms, log_prior_constraint
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, is_concrete
from jaxdrop.numerics.lattice import fast_key
from jaxdrop.numerics.status import Status, StatusError

_DEFAULT_BYTES, MAX_BYTES = 2**26, 2**32
# Progress is reported after this many weighings of a node against a group: about two seconds.
_WORK_PER_REPORT = 10**8
_LOG_RATIOS = -(np.linspace(40**0.5, 0, 257) ** 2)


class Samples(eqx.Module):
    """What the chains recorded. Each array begins with the axes `(chains, records)`.

    Attributes:
        labels: each node's group.
        concentration: `gamma`.
        density_ratio: `b`, for each group.
        block_score: the score without the constraint.
        counts: each group's nodes, degrees and inner links.
        sweeps: when each record was taken; a vector.
    """

    labels: Any
    concentration: Any
    density_ratio: Any
    block_score: Any
    counts: Counts
    sweeps: Any
    model: Model = eqx.field(static=True)

    def scores(self, where: Any = ..., *, bound: bool = False) -> Any:
        """The scores of the records `where`, or with `bound` a quick upper bound on each."""
        if not self.model.constrained:
            return self.block_score[where]
        groups, ratios = self.density_ratio.shape[-1], self.density_ratio[where]
        laws = Counts(*(x[where] for x in self.counts)).posterior(*self.model.prior(groups))
        arguments = constraint_arguments(laws, ratios)
        met = log_bounds(*arguments)[1] if bound else log_constraint_probability(*arguments)
        if self.model.density_ratio is None:
            before = np.interp(np.log(ratios[..., 0]), *_prior_table(self.model, groups))
        else:
            before = log_prior_constraint(self.model, groups)
        return self.block_score[where] + met - before


@functools.lru_cache(maxsize=16)
def _tabulated(*prior: tuple[float, ...]) -> np.ndarray:
    shapes, rates = np.array(prior)
    arguments = constraint_arguments((shapes, rates), np.exp(_LOG_RATIOS)[:, None])
    return log_constraint_probability(*arguments)


def _prior_table(model: Model, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """`log P` under the prior, against `log b`."""
    return _LOG_RATIOS, _tabulated(*map(tuple, model.prior(groups)))


def _random_labels(key: PRNGKeyArray, chains: int, nodes: int, groups: int) -> Array:
    """Uniform, but for a run of nodes that gives each group a member."""
    draws = jax.random.uniform(key, (chains, nodes + 1))
    place = (jnp.arange(nodes, dtype=float)[None] + jnp.floor(nodes * draws[:, -1:])) % nodes
    return jnp.where(place < groups, place, groups * draws[:, :-1]).astype(jnp.uint8)


def _start(
    key: PRNGKeyArray,
    setting: chain.Setting,
    first: tuple[Array, Array],
    starts: Array,
    chains: int,
) -> tuple[PRNGKeyArray, chain.State]:
    first_key, key = jax.random.split(fast_key(key))
    random = _random_labels(first_key, chains, starts.shape[1], len(first[1]))[len(starts) :]
    states = jax.lax.map(lambda z: chain.start(setting, z, *first), jnp.vstack([starts, random]))
    return key, jax.tree.map(jnp.transpose, states)


def _run(
    key: PRNGKeyArray, setting: chain.Setting, states: chain.State, strides: Array
) -> tuple[chain.State, tuple[Any, ...]]:
    def sweep(index: Array, states: chain.State) -> chain.State:
        return chain.sweep(jax.random.fold_in(key, index), setting, states)

    def report(state: chain.State) -> tuple[Any, ...]:
        ratios, value = jnp.exp(state.log_ratios), chain.block_score(setting, state)
        return state.labels, state.concentration, ratios, value, state.counts

    def record(states: chain.State, span: Array) -> tuple[chain.State, tuple[Any, ...]]:
        states = jax.lax.fori_loop(span[0], span[1], sweep, states)
        return states, jax.vmap(report, -1)(states)

    states, records = jax.lax.scan(record, states, strides)
    return states, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), records)


def _pieces(ends: np.ndarray, count: int) -> np.ndarray:
    """The first and last sweep of each record, in pieces of one length. Empty ones pad the last."""
    length = -(-(len(ends) - 1) // count)
    ends = np.pad(ends, (0, (1 - len(ends)) % length), "edge")
    return np.stack([ends[:-1], ends[1:]], 1).reshape(-1, length, 2)


def _checked_records(graph: Graph, groups: int, chains: int, sweeps: int, records: Any) -> int:
    each = chains * (graph.size + 32 * groups + 16)
    if records is None:
        records = min(sweeps, max(_DEFAULT_BYTES // each, 10))
    if (records := as_count("records", records)) > sweeps:
        raise ValueError(f"records ({records:,}) must not be more than sweeps ({sweeps:,})")
    if each * (records + 32) > MAX_BYTES:  # a sweep's random numbers take as much as 32 records
        raise ValueError(
            f"{chains:,} chains of {records:,} records on {graph.size:,} nodes are past the limit "
            f"of {MAX_BYTES / 2**30:g} GB; take fewer chains or records"
        )
    return records


def _checked_starts(graph: Graph, groups: int, chains: int, starts: Any) -> np.ndarray:
    rows = [graph.checked_labels(row) for row in starts]
    if len(rows) > chains or any(set(row.tolist()) != set(range(groups)) for row in rows):
        raise ValueError(f"starts must be at most {chains} partitions, each with {groups} groups")
    return np.array(rows, np.uint8).reshape(-1, graph.size)


def sample(
    key: PRNGKeyArray,
    graph: Any,
    groups: int = 2,
    *,
    model: Model | None = None,
    chains: int = 100,
    sweeps: int = 1000,
    records: int | None = None,
    starts: Any = (),
    progress: Callable[[str], None] | None = None,
) -> Samples:
    """Gibbs sampling of partitions with no empty group. A sweep redraws each node once.

    It runs in float64, and returns NumPy arrays. Under `jit` or `vmap` only `key` may be traced,
    and x64 must be on.

    Args:
        records: how many sweeps to keep, evenly spaced. By default all, or as many as fit 64 MB.
        starts: partitions for the first chains. The others start at random.
        progress: called with a line of text every few seconds, such as `print`. Not under `jit`.

    >>> triangles = jnp.kron(jnp.eye(2), 1 - jnp.eye(3))
    >>> sample(key, triangles, chains=4, sweeps=50).labels.shape
    (4, 50, 6)
    """
    graph, model = as_graph(graph), model or Model()
    groups, chains = graph.checked_groups(groups), as_count("chains", chains)
    sweeps = as_count("sweeps", sweeps)
    records = _checked_records(graph, groups, chains, sweeps, records)
    starts = _checked_starts(graph, groups, chains, starts)
    if not (is_concrete(key) or jax.config.values["jax_enable_x64"]):
        raise StatusError(Status.NEEDS_FLOAT64)
    setting = chain.Setting(
        Rows.of(graph),
        graph.degree_counts,
        model.prior(groups),
        np.array(10.0 * graph.size) if model.concentration is None else None,
        _prior_table(model, groups) if model.constrained and model.density_ratio is None else None,
    )
    log_ratios = np.log(model.ratios(groups)) if model.constrained else np.full(groups, np.inf)
    first = np.array(model.concentration or 1, float), log_ratios
    ends = np.arange(records + 1) * sweeps // records
    work = graph.size * (groups + 2) * chains * sweeps if progress else 0
    xp, found = np if is_concrete(key) else jnp, []
    with jax.enable_x64(True):
        key, states = call(_start, key, setting, first, starts, chains)
        for strides in _pieces(ends, 1 + work // _WORK_PER_REPORT):
            if progress:
                progress(f"sweep {strides[0, 0]:,} of {sweeps:,}")
            states, piece = call(_run, key, setting, states, strides)
            found.append(jax.tree.map(xp.asarray, piece))
    labels, gamma, ratios, values, counts = jax.tree.map(
        lambda *parts: xp.concatenate(parts, axis=1)[:, :records], *found
    )
    values = values + graph_terms(graph, groups)
    return Samples(labels, gamma, ratios, values, counts, ends[1:], model)
