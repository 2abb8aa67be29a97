"""From a table of links, or an adjacency matrix, to nodes and links."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxdrop.data.cells import as_number, fold
from jaxdrop.data.edge_headers import Roles, named_roles, unnamed_roles
from jaxdrop.data.edges import Edges, GraphLayout, from_matrix, layout_option, numbered

# Says where a row of the table is.
Place = Callable[[int], str]
# The most rows above a matrix.
_TITLE_ROWS = 20
_THOUSANDS = r"[1-9]\d{0,2}[.,]\d{3}"


def _name(cell: object) -> str:
    """A gap among whole numbers makes pandas hold them as floats."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def _factorized(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`pandas.factorize`. Small whole numbers index a table, which is faster than its hashing."""
    if cells.dtype.kind != "i" or not len(cells) or cells.min() < 0 or cells.max() >= len(cells):
        # Names recur. By default the hash table has room for every cell, and so misses the cache.
        return pd.factorize(cells, size_hint=len(cells) // 16)
    firsts = np.full(cells.max() + 1, len(cells), np.int32)
    np.minimum.at(firsts, cells, np.arange(len(cells), dtype=np.int32))
    distinct = cells[np.sort(firsts[firsts < len(cells)])]
    firsts[distinct] = np.arange(len(distinct))
    return firsts[cells], distinct


def _distinct(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Indices into the names, in order of appearance. An empty cell gets -1."""
    codes, distinct = _factorized(cells)
    if cells.dtype.kind in "iu":
        return codes, list(map(str, distinct.tolist()))
    names = np.array([_name(cell) or None for cell in distinct.tolist()], object)
    merged, distinct = pd.factorize(names)
    return np.append(merged, -1)[codes], distinct.tolist()


def _weights(cells: pd.Series, place: Place) -> np.ndarray:
    """NaN where a cell is empty."""
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(float, na_value=np.nan)
    codes, texts = _distinct(cells.to_numpy(object))
    values = np.array([as_number(text.replace(",", ".")) for text in texts] + [np.nan])
    unclear = pd.Series(texts, dtype=object).str.fullmatch(_THOUSANDS).to_numpy(bool)
    for wrong, fault in (
        (np.isnan(values[:-1]), "the weight {!r} is not a number"),
        (unclear, "the mark in {} could be decimal or separate thousands"),
    ):
        if wrong.any():
            row = int(np.argmax(codes == wrong.argmax()))
            raise ValueError(f"{place(row)}: {fault.format(texts[wrong.argmax()])}")
    return values[codes]


def links_of(frame: pd.DataFrame, roles: Roles, weighted: bool, place: Place) -> Edges:
    """A row with one name is a node, perhaps an isolated one."""
    columns = [frame.iloc[:, i].to_numpy() for i in roles[:2]]
    kind = None if columns[0].dtype == columns[1].dtype else object
    codes, nodes = _distinct(np.stack(columns, axis=1, dtype=kind).ravel())
    first, second = codes[0::2], codes[1::2]
    linked, given = second >= 0, np.zeros(len(frame), bool)
    weights = ones = np.ones(len(frame), np.int32)  # adding these up is faster than floats
    if roles.weight is not None and roles.weight < frame.shape[1]:
        cells = frame.iloc[:, roles.weight]
        weights = _weights(cells, place) if weighted else weights
        given = ~np.isnan(weights) if weighted else cells.notna().to_numpy()
    if (nameless := ((first < 0) & linked) | (given & ~linked)).any():
        raise ValueError(f"{place(int(nameless.argmax()))}: a node's name is missing")
    if weighted and given.any() and (bare := linked & ~given).any():
        raise ValueError(
            f"{place(int(bare.argmax()))}: the weight is missing, though other links have one"
        )
    kinds = [] if roles.kind is None else _distinct(frame.iloc[:, roles.kind].to_numpy(object))[1]
    rows = slice(None) if linked.all() else linked
    weights = (weights if given.any() else ones)[rows]
    return Edges(nodes, first[rows], second[rows], weights, "directed" in map(str.casefold, kinds))


def two_sided(edges: Edges) -> Edges:
    """The same name on the left and on the right is two nodes."""
    left, first = np.unique(edges.first, return_inverse=True)
    right, second = np.unique(edges.second, return_inverse=True)
    names = [f"left {edges.nodes[i]}" for i in left] + [f"right {edges.nodes[i]}" for i in right]
    return Edges(names, first, len(left) + second, edges.weights)


def _numbers(frame: pd.DataFrame) -> np.ndarray:
    """NaN where a cell is no number."""
    if all(dtype.kind in "biuf" for dtype in frame.dtypes):
        return frame.to_numpy(float, na_value=np.nan)
    codes, texts = _distinct(frame.to_numpy(object).ravel())
    values = np.array([as_number(text.replace(",", ".")) for text in texts] + [np.nan])
    return values[codes].reshape(frame.shape)


def _names(cells: pd.Series) -> list[str]:
    return ["" if pd.isna(cell) else _name(cell) for cell in cells]


def as_matrix(
    frame: pd.DataFrame, header: list[str] | None, layout: GraphLayout | None
) -> Edges | None:
    """The table as an adjacency matrix, or `None` if it is a list of links."""
    if layout not in (None, GraphLayout.MATRIX) or len(frame) > frame.shape[1] + _TITLE_ROWS:
        return None
    if header is None and (frame.shape[1] > 3 or layout):
        frame = frame.iloc[int(np.argmax(frame.count(axis=1) > 1)) :]
        top = _names(frame.iloc[0])
        if len(frame) == frame.shape[1] + 1 or math.isnan(as_number(top[0])):
            header, frame = top, frame.iloc[1:]
    rows, labelled = len(frame), False
    if frame.shape[1] == rows + 1 > 2:
        names = _names(frame.iloc[:, 0])
        above = {fold(name): i for i, name in enumerate((header or [])[-rows:], 1)}
        if header and header[-rows:] == names:
            header, frame, labelled = names, frame.iloc[:, 1:], True
        elif len(above) == rows and set(above) == set(map(fold, names)):
            header, frame, labelled = names, frame.iloc[:, [above[fold(x)] for x in names]], True
        elif layout:
            header, frame = names, frame.iloc[:, 1:]
    if not rows == frame.shape[1] > 1:
        if layout:
            raise ValueError(f"a matrix must be square, but this is {rows} x {frame.shape[1]}")
        return None
    if np.isnan(values := _numbers(frame)).any():
        if layout or labelled:
            row, column = np.argwhere(np.isnan(values))[0] + 1
            raise ValueError(f"row {row}, column {column} of the matrix is not a number")
        return None
    edges = from_matrix(values, header if header and len(header) == rows else numbered(rows))
    likely = np.isin(values, (0, 1)).all() or not values.diagonal().any()
    likely |= rows > 2 and not edges.directed
    likely &= labelled or not (header and unnamed_roles(header))
    if layout or (labelled and rows > 2) or (likely and rows > 3):
        return edges
    if likely:
        raise ValueError(
            "it could be an adjacency matrix or an edge list; "
            f"use {layout_option(GraphLayout.MATRIX)} or --layout {GraphLayout.EDGES}"
        )
    return None


def from_data_frame(frame: pd.DataFrame, weighted: bool, layout: GraphLayout | None) -> Edges:
    names = list(map(str, frame.columns))
    roles = named_roles(names)
    # An index that names the columns shows a matrix, unless both are pandas' own numbers.
    square = len(frame) == len(names) and not isinstance(frame.index, pd.RangeIndex)
    if layout is None and square and list(map(str, frame.index)) == names:
        layout = GraphLayout.MATRIX
    if roles is None and (matrix := as_matrix(frame, names, layout)):
        return matrix
    indexed = Roles(1, 2, 3) if layout == GraphLayout.INDEXED else unnamed_roles(names)
    if roles is None and not 2 <= len(names) - bool(indexed) <= 3:
        raise ValueError(
            "a table of links has two columns of names and perhaps one of weights; "
            "among more, name them 'source', 'target' and 'weight'"
        )
    edges = links_of(frame, roles or indexed or Roles(), weighted, lambda row: f"row {row + 1}")
    return two_sided(edges) if layout == GraphLayout.BIPARTITE else edges
