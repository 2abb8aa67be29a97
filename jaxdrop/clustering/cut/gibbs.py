"""Redraw every node's group in turn, given the densities `eta`, in all chains at once.

The chains are the last axis here, so that a neighbour's labels lie together in memory.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxdrop.clustering.cut.graph import Graph
from jaxdrop.clustering.cut.model import Counts, group_terms

# What the rest of a row's work costs, in neighbours.
_ROW_OVERHEAD = 48
_FEW_GROUPS = 8
# The log weight that keeps a group's last node in it.
_CERTAIN = 1e300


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
        return cls(
            node, neighbours, weights, last, graph.degrees[node], matrix.diagonal()[node] / 2
        )


def counts_of(rows: Rows, labels: UInt8[Array, " nodes"], groups: int) -> Counts:
    own, last = labels[rows.node], jnp.asarray(rows.last, float)
    inside = jnp.where(labels[rows.neighbours] == own[:, None], rows.weights, 0).sum(axis=1)
    parts = jnp.stack([last, last * rows.degree, last * rows.loops + inside / 2], axis=1)
    return Counts(*jax.ops.segment_sum(parts, own.astype(jnp.int32), groups).T)


def _running_sums(weights: Float[Array, "groups chains"]) -> Float[Array, "groups chains"]:
    """`cumsum` is many kernels. A masked sum fuses into one, and a product is faster when large."""
    lower = np.tri(len(weights), dtype=bool)
    if len(weights) > _FEW_GROUPS:
        return lower.astype(weights.dtype) @ weights
    return jnp.where(lower.T[..., None], weights[:, None], 0).sum(axis=0)


def redraw_labels(
    uniforms: Float[Array, "rows chains"],
    rows: Rows,
    labels: UInt8[Array, "nodes chains"],
    counts: Counts,
    log_etas: Float[Array, "etas chains"],
    concentration: Float[Array, " chains"],
) -> tuple[UInt8[Array, "nodes chains"], Counts]:
    """With the node taken out, and `k_c` its links into `c`, group `c` has the log weight

    k_c log(eta_c / eta_0) + loops log eta_c - (n_c + 1/2)(eta_c - eta_0)
    + F(n_c + 1, D_c + d) - F(n_c, D_c)
    """
    gamma, inside, between = concentration[None], log_etas[1:], log_etas[:1]
    contrast, excess = inside - between, jnp.exp(inside) - jnp.exp(between)
    names = jnp.arange(len(inside), dtype=labels.dtype)[:, None]

    def read(labels: Array, nodes: Array) -> Array:
        return labels.at[nodes].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def visit(carry: tuple[Array, ...], given: tuple[Rows, Array, Array]) -> tuple[tuple, None]:
        (labels, seen, (sizes, volumes, inner, terms, links)), (row, uniform, coming) = carry, given
        old, around = seen[:1], seen[1:, None]
        links += jnp.where(around == names[None], row.weights[:, None, None], 0).sum(axis=0)
        # Each group has its term as it stands, and needs one more: without the node, or with it.
        sign = jnp.where(names == old, -1.0, 1.0)
        other = group_terms(sizes + sign, volumes + sign * row.degree, gamma)
        logs = links * contrast + row.loops * inside - (sizes + sign / 2) * excess
        logs += sign * (other - terms) + jnp.where(sizes + sign > 0, 0, _CERTAIN)
        weights = jnp.exp(logs - logs.max(axis=0, keepdims=True))
        below = _running_sums(weights)
        drawn = (below[:-1] <= uniform[None] * below[-1:]).sum(0, labels.dtype, keepdims=True)
        new = jnp.where(row.last, drawn, old)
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
        labels = jax.lax.dynamic_update_slice_in_dim(
            labels, new, row.node, 0, allow_negative_indices=False
        )
        # Read after the write, for the next row: a read before it makes XLA copy all the labels.
        return (labels, read(labels, coming), tallies), None

    needed = jnp.column_stack([rows.node, rows.neighbours])
    terms = group_terms(counts.sizes, counts.volumes, gamma)
    first = labels, read(labels, needed[0]), jnp.stack([*counts, terms, jnp.zeros_like(terms)])
    labels, _, tallies = jax.lax.scan(visit, first, (rows, uniforms, jnp.roll(needed, -1, 0)))[0]
    return labels, Counts(*tallies[:3])
