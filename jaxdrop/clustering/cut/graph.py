"""Users' graphs, as a checked sparse matrix with the names of its nodes."""

__lazy_modules__ = ["networkx"]

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import networkx
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxdrop.clustering.labels import as_labels, renumbered
from jaxdrop.numerics.checks import as_count

MAX_NODES = 2**22
MAX_GROUPS = 255
# Past this, rounding in a score reaches a hundredth.
MAX_LINKS = 10**12


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An undirected multigraph, from `as_graph`. The diagonal holds twice the number of loops."""

    adjacency: csr_array
    nodes: Sequence[Hashable]

    @property
    def size(self) -> int:
        return len(self.nodes)

    @functools.cached_property
    def degrees(self) -> Float[np.ndarray, " nodes"]:
        return self.adjacency.sum(axis=1)

    @functools.cached_property
    def degree_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct degrees, and how many nodes have each."""
        degrees, times = np.unique(self.degrees, return_counts=True)
        return degrees, times.astype(float)

    @property
    def links(self) -> int:
        return round(self.degrees.sum() / 2)

    def __repr__(self) -> str:
        return f"Graph({self.size} nodes, {self.links} links)"

    def checked_groups(self, groups: Any) -> int:
        if (count := as_count("groups", groups, 2, MAX_GROUPS)) > self.size:
            raise ValueError(f"there are more groups ({count:,}) than nodes ({self.size:,})")
        return count

    def checked_labels(self, labels: Any) -> Int[np.ndarray, " nodes"]:
        """Labels as numbers, from a vector in the order of `nodes` or a mapping by node."""
        if isinstance(labels, Mapping):
            if missing := [node for node in self.nodes if node not in labels]:
                raise ValueError(f"labels has no entry for the node {missing[0]!r}")
            labels = [labels[node] for node in self.nodes]
        array = np.asarray(labels)
        numbers = as_labels(renumbered(array) if array.dtype.kind in "UO" else array, self.size)
        as_count("groups", numbers.max() + 1, most=MAX_GROUPS)
        return numbers

    def without_isolated(self, groups: int) -> tuple["Graph", np.ndarray]:
        """The nodes that have links, if they are enough for the groups, and which those are."""
        kept = self.degrees > 0
        if kept.all() or kept.sum() < groups:
            return self, np.ones(self.size, bool)
        nodes = [node for node, keep in zip(self.nodes, kept, strict=True) if keep]
        return Graph(self.adjacency[kept][:, kept], nodes), kept


def with_isolated(labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Labels for all nodes. Those that were set aside join the largest group."""
    whole = np.full(len(kept), np.bincount(labels).argmax())
    whole[kept] = labels
    return whole


def _from_networkx(graph: Any, weight: str | None) -> Any:

    if graph.is_directed():
        raise ValueError("the graph is directed; a cut needs an undirected one: to_undirected()")
    if not len(graph):
        raise ValueError("the graph has no nodes")
    try:
        matrix = networkx.to_scipy_sparse_array(graph, weight=weight, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"the attribute {weight!r} of each link must be a number") from None
    return matrix + scipy.sparse.diags_array(matrix.diagonal())


def _check_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise ValueError(f"a graph is limited to {MAX_NODES:,} nodes, not {nodes:,}")


def from_symmetric(matrix: csr_array, nodes: Sequence[Hashable]) -> Graph:
    """Takes over a `matrix` with no repeats or zeros. It checks all but the costly symmetry."""
    _check_count(len(nodes))
    if not len(nodes) == len(set(nodes)) == matrix.shape[0]:
        raise ValueError(f"nodes must be {matrix.shape[0]} distinct names")

    def refuse(row: Any, column: Any, fault: str) -> None:
        pair = f"{nodes[row]!r} and {nodes[column]!r}"
        raise ValueError(f"the weight {matrix[row, column]:g} between nodes {pair} {fault}")

    weights, halves = matrix.data, matrix.diagonal() / 2
    for wrong, fault in (
        (~np.isfinite(weights), "is not finite"),
        (weights < 0, "is negative; weights count links"),
        (weights != weights.round(), "is not a whole number; scale and round weights"),
    ):
        if wrong.any():
            entry = wrong.argmax()
            refuse(np.searchsorted(matrix.indptr, entry, "right") - 1, matrix.indices[entry], fault)
    if (odd := halves != halves.round()).any():
        advice = "the diagonal must hold twice the number of loops, so double it or zero it"
        refuse(odd.argmax(), odd.argmax(), f"is odd; {advice}")
    if not 0 < (links := weights.sum() / 2) <= MAX_LINKS:
        raise ValueError(f"the graph must have 1 to {MAX_LINKS:.0e} links, but it has {links:g}")
    matrix.data = weights.astype(float, copy=False)
    return Graph(matrix, nodes)


def as_graph(graph: Any, *, weight: str | None = "weight", nodes: Any = None) -> Graph:
    """A NetworkX graph, a SciPy sparse matrix or an array, checked. Every function here calls it.

    A weight counts links, so it is a whole number. `weight` names NetworkX's attribute for it;
    with `None`, every edge counts once. `nodes` names the rows of a matrix.

    >>> as_graph([[0, 2], [2, 0]])
    Graph(2 nodes, 2 links)
    """
    if isinstance(graph, Graph):
        return graph
    named = hasattr(graph, "is_directed")
    matrix = _from_networkx(graph, weight) if named else graph
    matrix = matrix if scipy.sparse.issparse(matrix) else np.asarray(matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind not in "biuf":
        raise ValueError(
            "a graph must be a NetworkX graph or a square matrix of real numbers, "
            f"not {matrix.dtype} of shape {matrix.shape}"
        )
    _check_count(matrix.shape[0])
    if nodes is None:
        nodes = list(graph) if named else range(matrix.shape[0])
    nodes = nodes if isinstance(nodes, range) else list(nodes)
    matrix = csr_array(matrix.astype(float))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    found = from_symmetric(matrix, nodes)
    if (lopsided := (matrix != matrix.T).tocoo()).nnz:
        row, column = lopsided.row[0], lopsided.col[0]
        raise ValueError(
            f"the adjacency is directed: it is not symmetric at ({row}, {column}); "
            "a cut needs an undirected graph, such as A + A.T"
        )
    return found
