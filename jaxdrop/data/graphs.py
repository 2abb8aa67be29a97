"""Choosing the reader for a graph, and adding up its links."""

__lazy_modules__ = [
    "jaxdrop.clustering.cut.graph",
    "jaxdrop.clustering.threads",
    "jaxdrop.data.edge_lists",
    "jaxdrop.data.edge_tables",
    "jaxdrop.data.graph_formats",
    "pandas",
    "scipy.sparse",
]

import os
import re
import unicodedata
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse

from jaxdrop.clustering.cut.graph import from_symmetric
from jaxdrop.clustering.threads import in_threads
from jaxdrop.data.cells import FORMULA_ERROR, GAPS, find_slip
from jaxdrop.data.edge_lists import parse_edge_list
from jaxdrop.data.edge_tables import from_data_frame
from jaxdrop.data.edges import Edges, GraphLayout
from jaxdrop.data.files import MAX_TEXT_BYTES, File, naming
from jaxdrop.data.graph_formats import GML_START, parse_gml, parse_matrix_market, parse_pajek

if TYPE_CHECKING:
    from jaxdrop.clustering.cut import Graph

_COMMENTS = re.compile(r"(?:\s*+[#%].*+)*+\s*+")
_WHOLE_FLOAT = re.compile(r"\d{1,15}\.0+|\d(\.\d)?[eE]\+0[1-9]")
_EXACT_OPTION = "--exact-names (in Python, exact_names=True)"
_PAJEK_START = re.compile(r"^[ \t]*\*(network|vertices)\b", re.IGNORECASE | re.MULTILINE)


def _parse(file: File, weighted: bool, header: bool | None, layout: GraphLayout | None) -> Edges:
    text = file.text()
    if "%matrixmarket" in text[:100].lower():
        return parse_matrix_market(text, layout)
    start = _COMMENTS.match(text).end()  # type: ignore[union-attr]
    head = text[start : start + 10_000]
    if re.match(r"<(\?xml|!doctype|graphml|gexf|html)", head, re.IGNORECASE):
        raise ValueError("this is XML, and no edge list; read it with NetworkX, in Python")
    if _PAJEK_START.search(head):
        return parse_pajek(text, weighted)
    if GML_START.search(head):
        return parse_gml(text, weighted)
    return parse_edge_list(file, text, weighted, header, layout)


def _spelling(name: str) -> str:
    """Names of one or two letters are codes, in which case matters."""
    form = unicodedata.normalize("NFKC", name)
    if _WHOLE_FLOAT.fullmatch(form):
        return str(round(float(form)))
    return form.casefold() if len(form) > 2 else form


def _check_names(edges: Edges) -> None:
    names = edges.nodes
    if (joined := "".join(names)).isascii() and joined.isdecimal():
        return
    words = [name for name in names if not name.isdecimal()]
    gaps = (name.casefold() in GAPS or FORMULA_ERROR.fullmatch(name) for name in words)
    if 0 < len(words) < len(names) - 1 and all(gaps):
        raise ValueError(
            f"among numbered nodes, {words[0]!r} may be a gap; if it is a node, use {_EXACT_OPTION}"
        )
    first: dict[str, str] = {}
    pairs = ((first.setdefault(_spelling(name), name), name) for name in names)
    pair = next((pair for pair in pairs if pair[0] != pair[1]), None)
    uses = np.bincount(np.concatenate([edges.first, edges.second]), minlength=len(names))
    if not pair and (slip := find_slip(names, uses.tolist())):
        pair = slip[1], names[slip[0]]
    if pair:
        raise ValueError(
            f"{pair[0]!a} and {pair[1]!a} may be one node; spell them alike or, if they are two, "
            f"use {_EXACT_OPTION}"
        )


def _adjacency(edges: Edges, weighted: bool) -> Any:
    nodes, first, second, weights, _ = edges
    if weighted and (negative := weights < 0).any():
        link = nodes[first[negative.argmax()]], nodes[second[negative.argmax()]]
        raise ValueError(f"the weight of the link {link} is negative")
    sizes, ends = np.abs(weights), (first.astype(np.int32), second.astype(np.int32))

    def summed(ends: tuple[np.ndarray, ...]) -> Any:
        matrix = scipy.sparse.csr_array((sizes, ends), (len(nodes), len(nodes)))
        matrix.eliminate_zeros()
        return matrix

    listed, mirrored = in_threads(summed, (ends, ends[::-1]))  # faster than a transpose
    both_ways = np.array_equal(listed.indptr, mirrored.indptr) and not (listed != mirrored).nnz
    if weighted and not both_ways:
        return listed + mirrored
    loops = scipy.sparse.diags_array(listed.diagonal(), dtype=listed.dtype)
    return listed + loops if weighted else (listed + mirrored).sign() + loops.sign()


def load_graph(
    path: "str | os.PathLike[str] | pd.DataFrame",
    *,
    undirected: bool = False,
    weighted: bool = True,
    exact_names: bool = False,
    header: bool | None = None,
    layout: str | None = None,
) -> "Graph":
    """Read an edge list, an adjacency matrix, GML, Pajek or Matrix Market, or a DataFrame of links.

    Repeated links add up, unless every link is listed both ways.

    Args:
        undirected: accept a file that says it is directed, and drop the directions.
        weighted: with `False`, each linked pair counts once.
        exact_names: accept names that look like two spellings of one, or like a gap.
        header: whether an edge list's first line is to be skipped, where that is unclear.
        layout: what a table's rows are, where that is unclear: "edges"; "indexed" edges, after a
            row number; "bipartite" edges, whose two columns name different nodes; or a "matrix".
    """
    if layout not in (None, *GraphLayout):
        raise ValueError(f"layout must be one of {', '.join(GraphLayout)}, not {layout!r}")
    rows = None if layout is None else GraphLayout(layout)
    with naming(path if isinstance(path, str | os.PathLike) else type(path).__name__):
        if isinstance(path, str | os.PathLike):
            edges = _parse(File(path, MAX_TEXT_BYTES), weighted, header, rows)
        elif isinstance(path, pd.DataFrame):
            edges = from_data_frame(path, weighted, rows)
        else:
            raise ValueError("give a path or a pandas DataFrame")
        if edges.directed and not undirected:
            raise ValueError(
                "the graph is directed, and a cut needs an undirected one; "
                "to drop the directions, use --undirected (in Python, undirected=True)"
            )
        if not exact_names:
            _check_names(edges)
        if not len(edges.weights):
            raise ValueError("found no links: a line needs the names of two nodes")
        return from_symmetric(_adjacency(edges, weighted), edges.nodes)
