"""Where a table's samples begin, under its title, comments and header."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from jaxdrop.data.cells import (
    FORMULA_ERROR,
    GAPS_AMONG_NUMBERS,
    HEADER_OPTIONS,
    SEPARATORS,
    Row,
    as_number,
    fold,
    is_number,
    is_quantity,
    split_rows,
)
from jaxdrop.data.columns import TARGET_NAMES, Request, name_key

SAMPLE_ROWS = 100
# A wide table is judged by its outer columns, which hold its labels.
_OUTER_COLUMNS = 32


class Start(NamedTuple):
    """`names` is `None` if there is no header."""

    names: list[str] | None
    first: Row
    numeric: bool  # whether the first column holds numbers


def _is_gap(cell: str) -> bool:
    return fold(cell) in GAPS_AMONG_NUMBERS


def _is_marked(row: Row) -> bool:
    return row.cells[0].startswith(("#", "%")) and not FORMULA_ERROR.fullmatch(row.cells[0])


class _Columns:
    """What each column holds in the table's last rows."""

    def __init__(self, last: list[Row], width: int, request: Request) -> None:
        self.width = width
        self.wanted = {*TARGET_NAMES, *map(name_key, request.targets + request.ignore)}
        self.last = [row for row in last if len(row.cells) == width][-SAMPLE_ROWS:]
        self.numeric, self.text = [], []
        for i in (i for i in range(width) if min(i, width - 1 - i) < _OUTER_COLUMNS):
            votes = [is_quantity(row.cells[i]) for row in self.last if not _is_gap(row.cells[i])]
            # The latest decide, since in a short file the earlier ones are its preamble.
            if any(2 * sum(part) >= len(part) > 0 for part in (votes, votes[-5:])):
                self.numeric.append(i)
            elif votes:
                self.text.append(i)
        self.all_marked = 2 * sum(map(_is_marked, self.last[-5:])) > len(self.last[-5:])

    def is_comment(self, row: Row) -> bool:
        if not _is_marked(row) or self.all_marked:
            return False
        if len(row.cells) != self.width:
            return True
        if row.cells[0] == "#" and all(row.cells):  # the name of a column
            return False
        labelled = 0 not in self.numeric and (any(self.numbers(row)) or row.cells[0][1:2] != " ")
        return not labelled

    def numbers(self, row: Row) -> list[bool]:
        cells = [row.cells[i] for i in self.numeric if i < len(row.cells)]
        return [is_quantity(cell) for cell in cells if not _is_gap(cell)]

    def fills(self, row: Row) -> bool:
        """A title fills few cells."""
        full = 2 * sum(map(bool, row.cells)) > self.width - (row.cells[0] == "")
        return full and abs(len(row.cells) - self.width) <= 1

    def is_sample(self, row: Row) -> bool:
        if self.is_comment(row):
            return False
        if not self.numeric:
            return len(row.cells) == self.width and self.fills(row)
        votes = self.numbers(row)
        # A short row of mostly numbers is a faulty sample, and no title.
        if len(row.cells) != self.width:
            return 2 * sum(votes) > len(self.numeric) and all(votes)
        if not votes:  # only gaps, which a title or an index's header leaves empty
            return any(row.cells[i] for i in self.numeric) or any(self.recurs(row, []))
        return 2 * sum(votes) > len(votes)

    def is_faulty(self, row: Row) -> bool:
        """Whether a row that `is_sample` rejects has the width and some of the numbers of one."""
        return len(row.cells) == self.width and any(self.numbers(row))

    def has_wanted_name(self, cells: list[str]) -> bool:
        return any(name_key(cell) in self.wanted for cell in cells if not is_number(cell))

    def recurs(self, row: Row, below: list[Row]) -> list[bool]:
        """For each column of labels, whether this row's cell is one of those below it."""
        others = {r.start: r.cells for r in below + self.last if len(r.cells) == self.width}
        others = {start: cells for start, cells in others.items() if start > row.start}
        votes = []
        for i in self.text:
            if i < len(row.cells) and not _is_gap(row.cells[i]):
                labels = Counter(fold(cells[i]) for cells in others.values())
                if fold(row.cells[i]) in labels or 2 * len(labels) <= len(others):
                    votes.append(fold(row.cells[i]) in labels)
        return votes


def _ambiguous(row: Row) -> ValueError:
    shown = ", ".join(row.cells[:6]) + ", ..." * (len(row.cells) > 6)
    return ValueError(
        f"line {row.start + 1} ({shown}) is ambiguous: it could be the header or the first "
        f"sample; {HEADER_OPTIONS}"
    )


def _above_fractions(row: Row, below: list[Row], columns: _Columns) -> bool:
    """Whether the row has a whole number above a column that is never written so."""
    full = [r.cells for r in below if len(r.cells) == len(row.cells) == columns.width]
    return bool(full) and any(
        row.cells[i].isdecimal() and not any(cells[i].isdecimal() for cells in full)
        for i in columns.numeric
    )


def _stands_out(row: Row, below: list[Row]) -> bool:
    """Whether each whole number in the row is far above all in its column, as a year would be."""
    return all(
        not any(10 * abs(as_number(r.cells[i])) > int(cell) for r in below if i < len(r.cells))
        for i, cell in enumerate(row.cells)
        if cell.isdecimal()
    )


def _is_header_of_numbers(row: Row, below: list[Row], columns: _Columns) -> bool:
    """Such as `0,1,2` or `400,410,420,kind`."""
    whole = [int(cell) for cell in row.cells if cell.isdecimal()]
    numbers = [as_number(cell) for cell in row.cells if is_number(cell)]
    fractions = len(whole) == len(numbers) and _above_fractions(row, below, columns)
    # pandas numbers its columns from 0, and again for each frame that was joined on.
    if whole[:2] == [0, 1] and all(b in (0, a + 1) for a, b in itertools.pairwise(whole)):
        counted = whole == list(range(len(numbers)))
        if (counted and (len(whole) > 3 or not row.cells[0])) or (fractions and max(whole) > 1):
            return True
        if counted or fractions:
            raise _ambiguous(row)
    ordered = len(numbers) > 2 and len({a < b for a, b in itertools.pairwise(numbers)}) == 1
    if ordered and not all(columns.numbers(row)):
        return True
    index = ordered and len(numbers) > 3 and not row.cells[0] and 0 in columns.numeric
    new_labels = columns.recurs(row, below) and len(below) > 5 and len(whole) == len(numbers)
    if index or (new_labels and (fractions or _stands_out(row, below))):
        raise _ambiguous(row)
    return False


def _is_header(row: Row, below: list[Row], columns: _Columns) -> bool:
    """Whether a row that could be a sample is a header. A name does not recur in its column."""
    recurs = columns.recurs(row, below)
    new = [
        cell
        for i, cell in enumerate(row.cells)
        if columns.has_wanted_name([cell]) and not any(r.cells[i : i + 1] == [cell] for r in below)
    ]
    if new and 2 * sum(recurs) <= len(recurs):
        return True
    if columns.numeric:
        return not any(recurs) and _is_header_of_numbers(row, below, columns)
    if 0 < 2 * sum(recurs) <= len(recurs):
        raise _ambiguous(row)
    return not any(recurs)


def _has_fractions(header: Row, columns: _Columns) -> bool:
    """Whether a header could as well be a sample with a word in it."""
    if (
        columns.has_wanted_name(header.cells)
        or 2 * sum(columns.numbers(header)) < columns.width - 1
    ):
        return False
    return any("." in cell and is_number(cell) for cell in header.cells)


def _commented_names(comments: list[Row], separator: str, columns: _Columns) -> list[str] | None:
    """`np.savetxt` writes the header as it is given, whatever separates the numbers."""
    found = []
    for row in reversed(comments[-SAMPLE_ROWS:]):
        text = separator.join(row.cells).lstrip("#% ").strip(separator)
        for mark in separator.strip(" ") or "\t", *SEPARATORS:
            found += [split.cells for split in split_rows([text], mark)]
    fitting = (x for x in found if len(x) == columns.width and not all(map(is_number, x)))
    return max(fitting, key=columns.has_wanted_name, default=None)


def _header_among(above: list[Row], below: list[Row], columns: _Columns) -> Row | None:
    """The nearest full row that is no faulty sample, unless another names the target."""
    full = [row for row in above if not columns.is_comment(row) and columns.fills(row)]

    def rank(row: Row) -> tuple[bool, ...]:
        fits, named = len(row.cells) == columns.width, columns.has_wanted_name(row.cells)
        names = [cell for cell in row.cells if not _is_gap(cell)]
        plain = not any(columns.numbers(row) + columns.recurs(row, below))
        return named and fits, plain and len(set(names)) == len(names) > 0

    return max(reversed(full[-SAMPLE_ROWS:]), key=rank, default=None)


def find_start(
    rows: Iterable[Row], last: list[Row], width: int, separator: str, request: Request
) -> Start | None:
    """`None` if no sample is among `rows`. `last` are the table's last rows."""
    columns, rows, above = _Columns(last, width, request), iter(rows), []
    while (row := next(rows, None)) and not columns.is_sample(row):
        above.append(row)
    if row is None:
        return None
    below = [row, *itertools.islice(rows, SAMPLE_ROWS)]
    if len(below) == 1 and not columns.numeric:
        return None
    plain = [r for r in above if not columns.is_comment(r)]
    names = _commented_names([r for r in above if columns.is_comment(r)], separator, columns)
    header = _header_among(plain, below, columns) if columns.numeric else None
    if header and names and columns.has_wanted_name(names) > columns.has_wanted_name(header.cells):
        header = None
    # A row with a fault in it stays a sample, so that the fault is reported.
    first = above[-1] if plain and plain[-1] == above[-1] and columns.is_faulty(above[-1]) else row
    if request.header is False:
        return Start(None, header or first, 0 in columns.numeric)
    if header and request.header is None and _has_fractions(header, columns):
        raise _ambiguous(header)
    undecided = header is None and (names is None or not columns.numeric) and len(below) > 1
    if undecided and (request.header or _is_header(row, below[1:], columns)):
        header = row
    if header is None:
        return Start(names, first, 0 in columns.numeric)
    after = (r for r in plain + below if r.start >= header.end and not columns.is_comment(r))
    return Start(header.cells, next(after), 0 in columns.numeric)
