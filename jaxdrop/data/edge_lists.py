"""Edge lists: two names and perhaps a weight on each line."""

import ast
import csv
import itertools
import re
from collections import Counter
from typing import NamedTuple

_SEPARATORS = "\t", ",", ";", "|", " "
_SAMPLE_LINES = 200
_FIRST_NAMES = "source", "src", "from", "head", "u", "node1", "vertex1", "id1", "fromnodeid"
_SECOND_NAMES = "target", "dst", "to", "tail", "v", "node2", "vertex2", "id2", "tonodeid"
_WEIGHT_NAMES = "weight", "weights", "value", "count", "links"
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class Edges(NamedTuple):
    nodes: list[str]
    ends: list[tuple[str, str]]
    weights: list[float]
    directed: bool


class _Row(NamedTuple):
    line: int
    cells: list[str]


def _split(lines: list[tuple[int, str]], separator: str) -> list[_Row]:
    texts = (text.replace("\t", " ") if separator == " " else text for _, text in lines)
    reader, rows = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True), []
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(_Row(lines[reader.line_num - 1][0], cells))
    except csv.Error as fault:
        raise ValueError(f"line {lines[reader.line_num - 1][0]}: {fault}") from None
    return rows


def _plain_weight(attributes: re.Match[str]) -> str:
    """NetworkX ends a line with a dictionary."""
    try:
        return f"{attributes[1]}{ast.literal_eval(attributes[2]).get('weight', 1)}"
    except (ValueError, SyntaxError, AttributeError):
        return attributes[0]


def _rows(text: str) -> list[_Row]:
    if text.lstrip().lower().startswith(("%%matrixmarket", "*vertices", "<")):
        raise ValueError("this is no edge list or GML; read it with SciPy or NetworkX, in Python")
    text = re.sub(r"([ \t,;|])(\{.*\})[ \t]*$", _plain_weight, text, flags=re.MULTILINE)
    numbered = enumerate(map(str.strip, text.split("\n")), 1)
    # A comment's mark stands alone, or opens the file: `#tag` may be a node's name.
    lines = [(i, line) for i, line in numbered if line and not re.match(r"[#%]+(\s|$)|```", line)]
    marked = len(list(itertools.takewhile(lambda pair: pair[1][0] in "#%", lines)))
    if marked and not any("#" in line or "%" in line for _, line in lines[marked:]):
        lines = lines[marked:] or lines
    sample = [re.sub(r'"[^"]*"', "x", line) for _, line in lines[:_SAMPLE_LINES]]
    shares = {mark: sum(mark in line for line in sample) for mark in _SEPARATORS}
    most = max(shares.values())
    separator = next((m for m in ("\t", ";", "|", ",") if 2 * shares[m] > most), " ")
    return _split(lines, separator)


def _key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


def _named_columns(header: _Row) -> list[int | None] | None:
    names = [_key(cell) for cell in header.cells]
    columns = [
        next((names.index(name) for name in known if name in names), None)
        for known in (_FIRST_NAMES, _SECOND_NAMES, _WEIGHT_NAMES, ("type",))
    ]
    return None if None in columns[:2] else columns


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _find_links(rows: list[_Row]) -> tuple[list[_Row], list[int | None]]:
    """The rows under the title and the header, and the columns of ends, weight and type."""
    uses = Counter(cell for row in rows for cell in row.cells)
    for i, row in enumerate(rows[:_SAMPLE_LINES]):
        columns = _named_columns(row)
        if columns and all(uses[row.cells[c]] == 1 for c in columns[:2] if c is not None):
            return rows[i + 1 :], columns
    plain: list[int | None] = [0, 1, 2, None]
    numeric = [all(map(_is_number, row.cells)) for row in rows]
    if True in numeric and all(numeric[(first := numeric.index(True)) :]):
        if not any(_is_number(cell) for row in rows[:first] for cell in row.cells[:2]):
            rows = rows[first:]
    elif len(rows) > 1 and len(rows[0].cells) == 3 and not _is_number(rows[0].cells[2]):
        rows = rows[1:] if all(uses[cell] == 1 for cell in rows[0].cells) else rows
    elif len(rows) > 5:
        apart = [len(r.cells) > 1 and all(uses[c] == 1 for c in r.cells[:2]) for r in rows]
        if apart[0] and not any(apart[2:]):
            raise ValueError(
                f"line {rows[0].line} could be a heading or a link; "
                "put the header 'source target' just above the first link"
            )
    if wide := next((row for row in rows if len(row.cells) > 3), None):
        raise ValueError(
            f"line {wide.line} has {len(wide.cells)} cells, but a link is two names and perhaps "
            "a weight; to have more, add a header that names 'source', 'target' and 'weight'"
        )
    return rows, plain


def _weight(cell: str, line: int) -> float:
    if not _is_number(cell):
        raise ValueError(f"line {line}: the weight {cell!r} is not a number")
    if _THOUSANDS.fullmatch(cell):
        raise ValueError(f"line {line}: the mark in {cell} could be decimal or separate thousands")
    return float(cell.replace(",", "."))


def parse_edge_list(text: str, weighted: bool) -> Edges:
    """A line with one name is a node, perhaps an isolated one."""
    rows, columns = _find_links(_rows(text))
    nodes: dict[str, None] = {}
    ends, weights, directed, unweighted = [], [], False, []
    for line, cells in rows:
        first, second, weight, kind = (
            cells[c] if c is not None and c < len(cells) else "" for c in columns
        )
        if not first or (weight and not second):
            raise ValueError(f"line {line}: a node's name is missing")
        nodes[first] = None
        if second:
            nodes[second] = None
            ends.append((first, second))
            weights.append(_weight(weight, line) if weight and weighted else 1.0)
            directed |= kind.casefold() == "directed"
            if not weight:
                unweighted.append(line)
    if weighted and 0 < len(unweighted) < len(ends):
        raise ValueError(
            f"line {unweighted[0]}: the weight is missing, though other links have one"
        )
    return Edges(list(nodes), ends, weights, directed)
