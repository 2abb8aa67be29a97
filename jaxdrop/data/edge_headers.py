"""What stands above an edge list's links: comments, a title and a header."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from jaxdrop.data.cells import SEPARATORS, Row, is_number, split_rows

SAMPLE_LINES = 200
_FIRST_NAMES = "source", "src", "from", "head", "u", "node1", "vertex1", "id1", "fromnodeid"
_SECOND_NAMES = "target", "dst", "to", "tail", "v", "node2", "vertex2", "id2", "tonodeid"
_WEIGHT_NAMES = "weight", "weights", "value", "count", "links", "w", "strength"
_INDEX_NAMES = "", "unnamed0", "index"
_PAIRED = re.compile(r"(\w{3,})[1ax] \1[2by]")
_BOUNDARY = r'\s,;|"'


class Roles(NamedTuple):
    """The positions of the columns."""

    first: int = 0
    second: int = 1
    weight: int | None = 2
    kind: int | None = None


class Heading(NamedTuple):
    """`rows` are the first links. `roles` are known only from a header."""

    rows: list[Row]
    header: Row | None
    roles: Roles | None


def is_numeric(cell: str) -> bool:
    return is_number(cell) or is_number(cell, ",")


def _key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


def named_roles(cells: list[str]) -> Roles | None:
    names = list(map(_key, cells))
    first, second, weight, kind = (
        next((names.index(name) for name in known if name in names), None)
        for known in (_FIRST_NAMES, _SECOND_NAMES, _WEIGHT_NAMES, ("type",))
    )
    return None if first is None or second is None else Roles(first, second, weight, kind)


def unnamed_roles(cells: list[str]) -> Roles | None:
    """The columns after a saved row index, if the header shows one."""
    return Roles(1, 2, 3) if len(cells) in (3, 4) and _key(cells[0]) in _INDEX_NAMES else None


def without_comments(text: str) -> tuple[str, list[str]]:
    """The text with empty lines for its comments, and the comments that open it."""
    end = re.match(r"(?:\s*+(?:[#%]|```).*+)*+", text).end()  # type: ignore[union-attr]
    opening, body = text[:end].split("\n"), text[end:]
    if "#" in body or "%" in body or "`" in body:
        body = re.sub(r"(?m)^[ \t]*([#%]+([ \t].*)?|```.*)$", "", body)
    # A comment's mark stands alone, or opens the file: `#tag` may be a node's name.
    tagged = ("#" in body or "%" in body) and re.search(r"(?m)(^|[\s,;|\"])[#%]\w", body)
    kept = [x if tagged and not re.match(r"\s*([#%]+(\s|$)|```)", x) else "" for x in opening]
    return "\n".join(kept) + body, [x for x, name in zip(opening, kept, strict=True) if not name]


def find_separator(last: list[str]) -> str:
    """The mark in most of the last lines, the latest counting most."""
    sample = [re.sub(r'"[^"]*"', "x", line.strip()) for line in reversed(last) if line.strip()]
    sample = [re.sub(r"(?<=[,;|])\t", "", line) for line in sample]  # such a tab is padding
    shares = {m: sum(0.8**i * (m in line) for i, line in enumerate(sample)) for m in SEPARATORS}
    separator = next((m for m in SEPARATORS if 2 * shares[m] > max(shares.values())), " ")
    # Some put a tab before the weight alone, or align their columns with both.
    numbers = re.compile(r"[\d.\s]*\d +\d[\d.\s]*")
    return " " if separator == "\t" and all(map(numbers.fullmatch, sample[:5])) else separator


def trimmed(row: Row) -> Row:
    cells = list(itertools.dropwhile(lambda cell: not cell, reversed(row.cells)))
    return row._replace(cells=cells[::-1])


def occurs_once(cell: str, text: str) -> bool:
    escaped = re.escape(cell)
    pattern = rf"{escaped}(?<![^{_BOUNDARY}]{escaped})(?![^{_BOUNDARY}])"
    return len(list(itertools.islice(re.finditer(pattern, text), 2))) < 2


def _top_rows(text: str, separator: str, last: list[Row]) -> list[Row]:
    """The rows up to a good many that are shaped like the last ones."""

    def shape(row: Row) -> tuple[bool, ...]:
        return tuple(map(is_numeric, row.cells[:4]))

    usual = {shape(row) for row in last[-3:]}
    for size in (2**12 * 8**i for i in itertools.count()):
        lines = text[:size].split("\n")[: None if size >= len(text) else -1]
        rows = list(map(trimmed, split_rows(lines, separator)))
        if size >= len(text) or sum(shape(row) in usual for row in rows) >= SAMPLE_LINES:
            break
    return rows


def _names_the_ends(row: Row, below: list[Row], text: str) -> bool:
    """Whether a row is a header such as `who,whom,times` or `protein1,protein2`."""
    if len(row.cells) < 2 or not below:
        return False
    if unnamed_roles(row.cells) and (row.cells[0] == "" or below[0].cells[0].isdecimal()):
        return True
    heads_weights = len(row.cells) == 3 and not is_numeric(row.cells[2])
    if heads_weights and all(len(r.cells) == 3 and is_numeric(r.cells[2]) for r in below[:5]):
        return all(occurs_once(cell, text) for cell in row.cells)
    paired = _PAIRED.fullmatch(" ".join(map(_key, row.cells[:2])))
    if paired and not any(paired[1] in _key(cell) for r in below for cell in r.cells):
        return all(occurs_once(cell, text) for cell in row.cells[:2])
    # pandas' default names, above nodes that are words.
    counted = row.cells == list(map(str, range(len(row.cells))))
    return counted and not any(is_numeric(cell) for r in below for cell in r.cells[:2])


def find_heading(
    text: str, comments: list[str], separator: str, last: list[Row], header: bool | None
) -> Heading:
    rows = _top_rows(text, separator, last)
    if header is False or not rows:
        return Heading(rows, None, None)
    for i, row in enumerate(rows):
        roles = named_roles(row.cells)
        if roles and all(occurs_once(row.cells[column], text) for column in roles[:2]):
            return Heading(rows[i + 1 :], row, roles)
    width = Counter(len(row.cells) for row in last).most_common(1)[0][0]
    numeric = [all(map(is_numeric, row.cells)) for row in rows]
    # The first of the rows of numbers that run to the end.
    first = len(rows) - len(list(itertools.takewhile(bool, reversed(numeric))))
    if 0 < first < len(rows) and all(is_numeric(cell) for cell in last[-1].cells):
        title, nearest = rows[:first], rows[first - 1]
        words = [cell for cell in nearest.cells[:2] if cell]
        if not any(numeric[:first]) and (
            not any(is_numeric(cell) for row in title for cell in row.cells[:2])
            or not any(is_numeric(cell) or not occurs_once(cell, text) for cell in words)
        ):
            if len(nearest.cells) > 1:
                return Heading(rows[first:], nearest, unnamed_roles(nearest.cells))
            rows = rows[first:]
    titles = len(list(itertools.takewhile(lambda row: len(row.cells) < 2, rows)))
    if titles < len(rows) and _names_the_ends(rows[titles], rows[titles + 1 :], text):
        return Heading(rows[titles + 1 :], rows[titles], unnamed_roles(rows[titles].cells))
    if header:
        return Heading(rows[1:], rows[0], None)
    for comment, mark in itertools.product(reversed(comments[-SAMPLE_LINES:]), SEPARATORS):
        for _, _, cells in split_rows([comment.lstrip("#% \t")], mark):
            if len(cells) == width and (roles := named_roles(cells)):
                return Heading(rows, None, roles)
    return Heading(rows, None, None)
