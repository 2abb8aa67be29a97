"""Graphs from edge lists and GML."""

__lazy_modules__ = ["jaxdrop.clustering.cut", "networkx", "scipy.sparse"]

import os
import re
import unicodedata
from typing import TYPE_CHECKING, Any

import networkx
import numpy as np
import scipy.sparse

from jaxdrop.clustering.cut import as_graph
from jaxdrop.data.edge_lists import Edges, parse_edge_list
from jaxdrop.data.faults import naming, read_text

if TYPE_CHECKING:
    from jaxdrop.clustering.cut import Graph

_GML_START = re.compile(r'^(?:[^#"\n]|"[^"\n]*")*?\bgraph\s*\[', re.MULTILINE)


def _parse_gml(text: str, weighted: bool) -> Edges:

    try:
        # NetworkX refuses a repeated edge unless the file calls itself a multigraph.
        text = _GML_START.sub(r"\g<0> multigraph 1 ", re.sub(r"\bmultigraph\s+[01]\b", "", text), 1)
        graph = networkx.parse_gml(text, label=None)
    except (networkx.NetworkXError, TypeError, AttributeError, RecursionError) as fault:
        raise ValueError(f"not valid GML: {fault}") from None
    names = {node: str(label) for node, label in graph.nodes(data="label") if label is not None}
    if len(set(names.values())) < len(graph):
        names = {node: str(node) for node in graph}
    edges = list(graph.edges(data=True))
    weights = [data.get("weight", data.get("value", 1)) if weighted else 1 for *_, data in edges]
    if wrong := [weight for weight in weights if not isinstance(weight, int | float)]:
        raise ValueError(f"the weight {wrong[0]!r} is not a number")
    ends = [(names[first], names[second]) for first, second, _ in edges]
    return Edges(list(names.values()), ends, weights, graph.is_directed())


def _check_spellings(names: list[str]) -> None:
    """Names of one or two letters are codes, in which case matters."""
    first: dict[str, str] = {}
    for name in names:
        other = first.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if other != name and len(name) > 2:
            raise ValueError(
                f"{other!a} and {name!a} may be one node; spell them alike or, if they are two, "
                "use --exact-names (in Python, exact_names=True)"
            )


def _adjacency(edges: Edges, weighted: bool) -> Any:

    index, weights = {name: i for i, name in enumerate(edges.nodes)}, np.array(edges.weights, float)
    if (negative := weights < 0).any():
        raise ValueError(f"the weight of the link {edges.ends[negative.argmax()]} is negative")
    ends = np.array([(index[first], index[second]) for first, second in edges.ends])
    listed = scipy.sparse.csr_array((weights, tuple(ends.T)), (len(index), len(index)))
    loops = scipy.sparse.diags_array(listed.diagonal())
    both_ways = not edges.directed and not (listed != listed.T).nnz
    matrix = listed + (loops if both_ways else listed.T)
    return matrix if weighted else matrix.sign() + loops.sign()


def load_graph(
    path: str | os.PathLike[str],
    *,
    undirected: bool = False,
    weighted: bool = True,
    exact_names: bool = False,
) -> "Graph":
    """Read an edge list or GML. Repeated links add up, unless every link is listed both ways.

    Args:
        undirected: accept a file that says it is directed, and drop the directions.
        weighted: with `False`, each linked pair counts once.
        exact_names: accept names that differ only in letter case or Unicode form, as two nodes.
    """

    with naming(path):
        text = read_text(path)
        edges = (_parse_gml if _GML_START.search(text[:10_000]) else parse_edge_list)(
            text, weighted
        )
        if edges.directed and not undirected:
            raise ValueError(
                "the graph is directed, and a cut needs an undirected one; "
                "to drop the directions, use --undirected (in Python, undirected=True)"
            )
        if not exact_names:
            _check_spellings(edges.nodes)
        if not edges.ends:
            raise ValueError("found no links: a line needs the names of two nodes")
        return as_graph(_adjacency(edges, weighted), nodes=edges.nodes)
