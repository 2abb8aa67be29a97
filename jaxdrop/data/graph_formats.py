"""GML and Pajek by NetworkX's readers, and Matrix Market by SciPy's."""

import io
import re
from typing import Any

import networkx
import numpy as np
import scipy.io
import scipy.sparse

from jaxdrop.clustering.cut.graph import MAX_NODES
from jaxdrop.data.cells import NUMPY_SCALAR
from jaxdrop.data.edges import Edges, GraphLayout, from_links, from_matrix, layout_option, numbered

GML_START = re.compile(r'^(?:[^#"\n]|"[^"\n]*")*?\bgraph\s*\[', re.MULTILINE)
_GML_EXPONENT = re.compile(r'"[^"]*"|#.*|(?<![\w.])(\d+)([eE][-+]?\d+)')
_PAJEK_SECTION = re.compile(r"^[ \t]*\*(\w+)(.*)$", re.MULTILINE)
# NetworkX would take an apostrophe in it for a quotation mark.
_PAJEK_BARE_LABEL = re.compile(r"""^(\S+\s+)([^\s"']\S*)""")
_PAJEK_BAD_WEIGHT = re.compile(
    r"^\S+\s+\S+\s+(?![-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(\s|$))[-+\d]"
)


def _check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise ValueError(f"a graph is limited to {MAX_NODES:,} nodes, not {count:,}")


def _with_point(number: re.Match[str]) -> str:
    """NetworkX would read `2e+05` as 2 and a key `e`. A whole number may be a node's id."""
    if number[1] is None:
        return number[0]
    value = float(number[0])
    return str(int(value)) if value.is_integer() else f"{number[1]}.0{number[2]}"


def parse_gml(text: str, weighted: bool) -> Edges:
    text = NUMPY_SCALAR.sub(r"\1", text)
    if re.search(r"\d[eE][-+]?\d", text):
        text = _GML_EXPONENT.sub(_with_point, text)
    try:
        # NetworkX refuses a repeated edge unless the file calls itself a multigraph.
        text = GML_START.sub(r"\g<0> multigraph 1 ", re.sub(r"\bmultigraph\s+[01]\b", "", text), 1)
        graph = networkx.parse_gml(text, label=None)
    except (networkx.NetworkXError, TypeError, AttributeError, IndexError, RecursionError) as fault:
        raise ValueError(f"not valid GML: {fault}") from None
    names = {node: str(label) for node, label in graph.nodes(data="label") if label is not None}
    if len(set(names.values())) < len(graph):
        names = {node: str(node) for node in graph}
    links = [
        (first, second, data.get("weight", data.get("value", 1)) if weighted else 1)
        for first, second, data in graph.edges(data=True)
    ]
    if wrong := [weight for *_, weight in links if not isinstance(weight, int | float)]:
        raise ValueError(f"the weight {wrong[0]!r} is not a number")
    return from_links(names, links, graph.is_directed())


def _pajek_nodes(count: int, lines: list[str]) -> dict[str, str]:
    """Named by their labels, if these are distinct. A file need not list its vertices."""
    _check_nodes(count)
    ids = [line.split()[0] for line in lines]
    nodes = {node: node for node in (ids if len(ids) == count else numbered(count))}
    labelled = [_PAJEK_BARE_LABEL.sub(r'\1"\2"', x) for x in lines if len(x.split()) > 1]
    graph = networkx.parse_pajek([f"*vertices {len(labelled)}", *labelled])
    names = nodes | {node: label for label, node in graph.nodes(data="id")}
    return names if len(graph) == len(labelled) and len(set(names.values())) == count else nodes


def _pajek_links(kind: str, lines: list[str], nodes: list[str]) -> list[tuple[Any, Any, Any]]:
    if kind == "matrix":
        matrix = np.loadtxt(lines, ndmin=2)
        if matrix.shape != (len(nodes), len(nodes)):
            raise ValueError(f"the matrix has shape {matrix.shape}, for {len(nodes)} vertices")
        _, first, second, weights, _ = from_matrix(matrix, nodes)
        return [(nodes[a], nodes[b], x) for a, b, x in zip(first, second, weights, strict=True)]
    if kind.endswith("list"):
        graph = networkx.parse_adjlist(lines, create_using=networkx.MultiDiGraph)
    elif wrong := [x for x in lines if _PAJEK_BAD_WEIGHT.match(x) or len(x.split()) < 2]:
        raise ValueError(f"{wrong[0]!r} is not two vertices and perhaps a number")
    else:  # as arcs, so that a link that is listed both ways shows
        graph = networkx.parse_pajek(["*vertices 0", "*arcs", *lines])
    return list(graph.edges(data="weight", default=1))


def parse_pajek(text: str, weighted: bool) -> Edges:
    """A section at a time, since NetworkX takes all that follows `*Arcs` for arcs."""
    parts = _PAJEK_SECTION.split(NUMPY_SCALAR.sub(r"\1", text))
    nodes: dict[str, str] = {}
    links, directed = [], False
    if sum(kind.lower() == "network" for kind in parts[1::3]) > 1:
        raise ValueError("it holds several Pajek networks; save one alone")
    for kind, heading, body in zip(
        map(str.lower, parts[1::3]), parts[2::3], parts[3::3], strict=True
    ):
        lines = [x for x in map(str.strip, body.split("\n")) if x and x[0] not in "%#"]
        if kind == "vertices" and not nodes:
            if not (count := re.match(r"\s*(\d+)", heading)):
                raise ValueError("*Vertices must be followed by their number")
            nodes = _pajek_nodes(int(count[1]), lines)
        elif kind in ("edges", "arcs", "edgeslist", "arcslist", "matrix") and lines:
            links += (found := _pajek_links(kind, lines, list(nodes)))
            mirrored = kind == "matrix" and set(found) == {(b, a, x) for a, b, x in found}
            directed |= not (kind.startswith("edges") or mirrored)
    edges = from_links(nodes, links, directed)
    return edges if weighted else edges._replace(weights=np.ones(len(links)))


def parse_matrix_market(text: str, layout: GraphLayout | None) -> Edges:
    """A `general` matrix is directed, unless it is symmetric all the same."""
    content = text.lstrip().encode()
    try:
        rows, columns, entries, _, field, _ = scipy.io.mminfo(io.BytesIO(content))
        _check_nodes(max(rows, columns))
        if entries > 2 * len(content):  # SciPy would make room for them all
            raise ValueError(f"it is too short for its {entries:,} entries")
        if field == "complex":
            raise ValueError("its entries are complex")
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content), spmatrix=False))
    except (ValueError, OverflowError, RuntimeError) as fault:
        raise ValueError(f"not a Matrix Market graph: {fault}") from None
    matrix.eliminate_zeros()
    weights = matrix.data.astype(float)
    if layout == GraphLayout.BIPARTITE:
        nodes = [f"left {x}" for x in numbered(rows)] + [f"right {x}" for x in numbered(columns)]
        return Edges(nodes, matrix.row, rows + matrix.col, weights)
    if rows != columns:
        raise ValueError(
            f"a matrix of {rows:,} x {columns:,} is no adjacency matrix; if its rows and columns "
            f"are the sides of a bipartite graph, use {layout_option(GraphLayout.BIPARTITE)}"
        )
    directed = b"general" in content[:100].lower() and (matrix != matrix.T).nnz > 0
    return Edges(numbered(rows), matrix.row, matrix.col, weights, bool(directed))
