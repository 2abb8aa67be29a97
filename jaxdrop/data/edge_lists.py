"""Edge lists in text: two names and perhaps a weight on each line, parsed by pandas."""

import ast
import functools
import io
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.data.cells import HEADER_OPTIONS, NUMPY_SCALAR, Row, split_rows
from jaxdrop.data.dataset import check_size
from jaxdrop.data.edge_headers import (
    SAMPLE_LINES,
    Heading,
    Roles,
    find_heading,
    find_separator,
    occurs_once,
    trimmed,
    without_comments,
)
from jaxdrop.data.edge_tables import as_matrix, links_of, two_sided
from jaxdrop.data.edges import Edges, GraphLayout, layout_option
from jaxdrop.data.files import File
from jaxdrop.data.tables import read_csv

# SNAP's and KONECT's ways to say so.
_DIRECTED = re.compile(
    r"^[#%\s]*asym\b|(?<![\w-])(?<!not )(?<!not a )directed\b(?!\W+(false|no|0)\b)", re.IGNORECASE
)
_BIPARTITE = re.compile(r"^[#%\s]*bip\b|(?<![\w-])(?<!not )bipartite\b", re.IGNORECASE)
_KONECT = re.compile(r"\s*%\s*(sym|asym|bip)\b")
# The characters that are checked at once. They fit in the cache.
_PIECE = 2**17
_WIDE = (
    "but a link is two names and perhaps a weight; to have more, add a header that names "
    f"'source', 'target' and 'weight', or use {layout_option(GraphLayout.MATRIX)}"
)


@functools.lru_cache(maxsize=2**10)
def _weight_in(attributes: str) -> str:
    """NetworkX ends a line with a dictionary."""
    try:
        return str(ast.literal_eval(NUMPY_SCALAR.sub(r"\1", attributes)).get("weight", 1))
    except (ValueError, SyntaxError, AttributeError, TypeError):
        return attributes


class _Outline(NamedTuple):
    """About how many `lines` the links take, and how they are written.

    Attributes:
        plain: whether each whole number has one spelling, and not two as `7` and `007`.
        padded: whether there is white space besides single separators and line ends.
    """

    lines: int
    plain: bool
    padded: bool


def _outline(body: str, separator: str) -> _Outline:
    lines, plain = 0, "+" not in body
    padded = ("\t" if separator == " " else " ") in body
    for start in range(0, len(body), _PIECE):
        # With a character to spare on each side.
        piece = (body[start - 1] if start else " ") + body[start : start + _PIECE + 1] + " "
        codes = np.frombuffer(piece.encode(), np.uint8)
        lines += int(np.count_nonzero(codes == ord("\n")))
        blank = codes[:-1] <= ord(" ")
        padded = padded or bool((blank[1:] & blank[:-1]).any())
        # Few zeros start a cell, so only those are looked at.
        zeros = np.flatnonzero((codes[1:-1] == ord("0")) & ((codes[:-2] - ord("0")) >= 10))
        leading = ((codes[zeros + 2] - ord("0")) < 10) & (codes[zeros] != ord("."))
        plain = plain and not (leading | (codes[zeros] == ord("-"))).any()
    return _Outline(lines, plain, padded)


def _read_rows(body: str, path: Path | None, separator: str, heading: Heading) -> pd.DataFrame:
    """Whole numbers are parsed as such, which is several times faster. All else stays text."""
    rows, (count, plain, padded) = heading.rows, _outline(body, separator)
    lines = [line[0] for line in itertools.islice(re.finditer("(?m)^.*", body), SAMPLE_LINES)]
    named = len(heading.header.cells) if heading.header and heading.roles else 0
    width = max(3, named, *(len(row.cells) for row in split_rows(lines, separator)))
    check_size(count, width)

    def read(numeric: list[int]) -> pd.DataFrame:
        text = {i: object for i in range(width) if i not in numeric}
        source = path or io.BytesIO(body.encode())
        return read_csv(source, separator, rows[0].start, width, padded, dtype=text, na_values=[""])

    def holds(pattern: str, i: int) -> bool:
        return all(i < len(r.cells) and re.fullmatch(pattern, r.cells[i]) for r in rows)

    used = max(len(row.cells) for row in rows)
    whole = [i for i in range(used) if holds(r"\d+", i)] if plain else []
    frame = read([*whole, *range(used, width)])
    if any(frame[i].dtype.kind != "i" for i in whole) or frame.iloc[:, used:].notna().any(
        axis=None
    ):
        frame = read([])
    while frame.shape[1] > max(2, named) and frame.iloc[:, -1].isna().all():
        frame = frame.iloc[:, :-1]
    return frame


def _check_first_line(row: Row, frame: pd.DataFrame, text: str) -> None:
    """Refuse a first line that could be a title, or the counts of nodes and links."""
    cells, rest = row.cells, len(frame) - 1
    if len(cells) == 1 and cells[0].split()[1:] and rest and occurs_once(cells[0], text):
        raise ValueError(f"line {row.start + 1} could be a title or a node; {HEADER_OPTIONS}")
    if not (rest > 1 and len(cells) <= 3 and all(map(str.isdecimal, cells))):
        return
    counts = list(map(int, cells))
    if len(counts) > 1 and not {rest, rest / 2} & set(counts):
        return
    names = links_of(frame.iloc[1:], Roles(weight=None), False, str).nodes
    fewest = max(len(names), *(int(name) for name in names if name.isdecimal()), 0)
    match counts:
        case [nodes]:
            counted = nodes in (rest, len(names), fewest, fewest + 1)
        case [nodes, links]:
            counted = (links in (rest, rest / 2) and nodes >= fewest) or (
                nodes == rest and links == len(names)
            )
        case _:
            counted = counts[2] == rest and max(counts[:2]) >= fewest
    if counted:
        raise ValueError(
            f"line {row.start + 1} could be a link, or the counts of nodes and lines; to skip it "
            f"or to keep it, {HEADER_OPTIONS}"
        )


def _could_be_default_names(edges: Edges, uses: np.ndarray) -> bool:
    """Whether a first row `0,1` is out of place as a link.

    It is in place in a path, or where the rows go on counting and it is not their only repeat.
    """
    first, second, weights = edges.first, edges.second, edges.weights
    if weights[0] != 1 and weights[0] not in weights[1:]:
        return True
    if uses[first[0]] == 1:
        return bool(np.mean(first[1:] == second[:-1]) < 1)
    if ((first[1:] == first[0]) & (second[1:] == second[0])).any():
        return pd.Index(first[1:].astype(int) * len(uses) + second[1:]).is_unique
    if {edges.nodes[first[1]], edges.nodes[second[1]]} <= {"0", "1", "2"}:
        return False
    # In a ring or a grid most nodes are linked to the next, though not on the next row.
    numbers = pd.to_numeric(edges.nodes, errors="coerce")
    return bool(2 * np.count_nonzero(numbers[second] - numbers[first] == 1) < len(uses))


def _check_first_link(row: Row, edges: Edges, separator: str) -> None:
    """Refuse a first link that stands apart from the rest."""
    if len(row.cells) < 2 or len(edges.first) < 3:
        return
    counted = separator != " " and row.cells == list(map(str, range(len(row.cells))))
    if not counted and edges.first[0] in edges.first[1:]:
        return  # as in most files, which saves counting
    uses = np.bincount(np.concatenate([edges.first, edges.second]))
    apart = len(edges.first) > 5 and uses[edges.first[0]] == uses[edges.second[0]] == 1
    if (counted and _could_be_default_names(edges, uses)) or (
        apart and (uses[edges.first[2:]] + uses[edges.second[2:]] > 2).all()
    ):
        raise ValueError(
            f"line {row.start + 1} could be a heading or a link; {HEADER_OPTIONS}, "
            "or put the header 'source target' just above the first link"
        )


def _check_index(frame: pd.DataFrame) -> None:
    """Refuse three columns of which the first only counts the rows, unless they are a path."""
    if frame.shape[1] != 3 or len(frame) < 4 or frame[0].dtype.kind != "i":
        return
    index = frame[0].to_numpy()
    if index[0] in (0, 1) and index[-1] == index[0] + len(index) - 1 and all(np.diff(index) == 1):
        path = frame[1].dtype.kind == "i" and np.mean(frame[1] == index + 1) > 0.5
        shared = frame[2].isin(frame[1]).mean() > 0.5 or frame[2].dtype.kind != "i"
        if not path and shared and frame[2].nunique() > 2:
            raise ValueError(
                "the first column could be a row index or the links' first ends; "
                f"use {layout_option(GraphLayout.INDEXED)} or --layout {GraphLayout.EDGES}"
            )


def _roles(heading: Heading, above: list[str], layout: GraphLayout | None) -> Roles:
    """`above` are the lines before the first link."""
    # R leaves out the cell above its row numbers, and between spaces pandas' empty one is lost.
    header, rows, shift = heading.header, heading.rows, False
    if header and len(header.cells) + 1 == len(rows[0].cells):
        starts = (0, 1) if above[header.start].startswith(" ") else (1,)
        shift = any(all(row.cells[0] == str(i) for i, row in enumerate(rows, x)) for x in starts)
    roles = heading.roles or Roles()
    if (shift and layout is None) or (layout == GraphLayout.INDEXED and not heading.roles):
        weight, kind = (None if i is None else i + 1 for i in roles[2:])
        return Roles(roles.first + 1, roles.second + 1, weight, kind)
    return roles


def _last_lines(text: str) -> list[str]:
    """`rsplit` would copy all the rest."""
    start = len(text)
    for _ in range(SAMPLE_LINES):
        start = text.rfind("\n", 0, max(start, 0))
    return text[start + 1 :].split("\n")


def _is_as_saved(body: str, saved: str, skipped: int) -> bool:
    rest = saved.split("\n", skipped)[-1]
    return rest == body or rest.rstrip("\n") == body[:-1]


def parse_edge_list(
    file: File, saved: str, weighted: bool, header: bool | None, layout: GraphLayout | None
) -> Edges:
    """`saved` is the file's text."""
    text, comments = without_comments(saved)
    if "{" in text:
        text = re.sub(r"(?m)\{(?<=[ \t,;|]\{).*\}(?=[ \t]*$)", lambda m: _weight_in(m[0]), text)
    if not re.fullmatch(r"[^ \t\n,;|]\n", text[-2:]):
        text = text.rstrip(" \t\n,;|") + "\n"
    separator = find_separator(_last_lines(text))
    if separator in ",;|" and "\t" in text:
        text = text.replace(separator + "\t", separator)
    last_rows = list(map(trimmed, split_rows(_last_lines(text), separator)))
    heading = find_heading(text, comments, separator, last_rows, header) if last_rows else None
    if not (heading and heading.rows):
        raise ValueError("found no links: a line needs the names of two nodes")
    top = heading.rows[0]
    *above, body = text.split("\n", top.start)
    roles = _roles(heading, above, layout)
    path = file.direct_path(top.start, separator) if _is_as_saved(body, saved, top.start) else None
    frame = _read_rows(body, path, separator, heading)

    def place(row: int) -> str:
        lines = enumerate(body.split("\n"), top.start + 1)
        filled = (i for i, line in lines if line.strip(" " if separator == "\t" else " \t"))
        return f"line {next(itertools.islice(filled, row, None), '?')}"

    names = heading.header and heading.header.cells
    if (heading.roles is None or roles.first == 1) and (matrix := as_matrix(frame, names, layout)):
        return matrix
    # KONECT's fourth column is a time.
    most = roles.second + 2 + any(map(_KONECT.match, comments))
    if heading.roles is None and frame.shape[1] > most:
        row = int(frame.iloc[:, most:].notna().any(axis=1).to_numpy().argmax())
        raise ValueError(f"{place(row)} has {frame.iloc[row].count()} cells, {_WIDE}")
    unsure = header is None and heading.header is None and heading.roles is None
    if unsure:
        _check_first_line(top, frame, text)
    if layout is None and heading.roles is None and roles.first == 0:
        _check_index(frame)
    edges = links_of(frame, roles, weighted, place)
    if unsure:
        _check_first_link(top, edges, separator)
    if layout == GraphLayout.BIPARTITE:
        return two_sided(edges)
    bipartite = not layout and any(map(_BIPARTITE.search, comments))
    if bipartite and np.isin(edges.first, edges.second).any():
        raise ValueError(
            "the graph is bipartite, so a name in both columns could be two nodes or one; "
            f"use {layout_option(GraphLayout.BIPARTITE)} or --layout {GraphLayout.EDGES}"
        )
    return edges._replace(directed=edges.directed or any(map(_DIRECTED.search, comments)))
