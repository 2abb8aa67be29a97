"""Where a text table's numbers are: its separator, decimal mark and header row."""

import csv
import re
import statistics
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

_SEPARATORS = ",", ";", "\t", "|", " "
_SAMPLE_LINES = 100


class Layout(NamedTuple):
    separator: str
    decimal: str
    skipped: int  # lines above the first row of data
    header: list[str] | None
    columns: int
    numeric_share: float


class _Row(NamedTuple):
    start: int
    end: int
    cells: list[str]
    numbers: np.ndarray

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def as_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """NaN wherever a cell is not a number with this decimal mark."""
    if not pd.api.types.is_numeric_dtype(cells):
        text = cells.astype("string").str.strip().str.lower().replace({"true": "1", "false": "0"})
        marks = {",": ".", ".": ","} if decimal == "," else {}
        text = text.str.translate(str.maketrans(marks | {"\N{MINUS SIGN}": "-"}))
        cells = pd.to_numeric(text, errors="coerce")
    return cells.to_numpy(float, na_value=np.nan)


def _rows(lines: list[str], separator: str, decimal: str) -> list[_Row]:
    reader = csv.reader((x.strip(" ") for x in lines), delimiter=separator, skipinitialspace=True)
    rows, start = [], 0
    for raw in reader:
        if any(cells := [cell.strip() for cell in raw]):
            numbers = as_numbers(pd.Series(cells), decimal)
            rows.append(_Row(start, reader.line_num, cells, numbers[~np.isnan(numbers)]))
        start = reader.line_num
    return rows


def _has_numbers_for_names(row: _Row, usual_text: int | float) -> bool:
    """Whether `row` is a header such as `0,1,2` or `400,410,420,label`."""
    counted = [str(i) for i in range(len(row.numbers))] == [x for x in row.cells if x.isdigit()]
    ordered = len(set(np.sign(np.diff(row.numbers)))) == 1
    return len(row.numbers) > 2 and (
        counted or (ordered and row.filled - len(row.numbers) > usual_text)
    )


def _layout(lines: list[str], separator: str, decimal: str) -> Layout | None:
    try:
        rows = _rows(lines, separator, decimal)
    except csv.Error:  # under the wrong separator, a wide table's line is one overlong cell
        return None
    if not any(len(row.numbers) for row in rows):
        return None
    columns = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    usual = statistics.median(len(row.numbers) for row in rows)
    first = next(i for i, row in enumerate(rows) if 2 * len(row.numbers) > max(usual - 1, 0))
    # A title fills few cells. Of the fuller rows the first is the header, so no data is skipped.
    above = [row for row in rows[:first] if 2 * row.filled >= columns + (row.cells[0] != "")]
    headers = sorted(above, key=lambda row: abs(len(row.cells) - columns))
    headers = [row for row in headers if abs(len(row.cells) - columns) <= 1]
    usual_text = statistics.median(row.filled - len(row.numbers) for row in rows[first:])
    if first + 1 < len(rows) and not headers and _has_numbers_for_names(rows[first], usual_text):
        headers = [rows[first]]
    if headers:
        data = [row for row in rows if row.start >= headers[0].end]
    else:
        data = [r for r in rows[:first] if len(r.cells) == columns and len(r.numbers)] + rows[
            first:
        ]
    share = sum(len(row.numbers) for row in data) / sum(row.filled for row in data)
    header = headers[0].cells if headers else None
    return (
        Layout(separator, decimal, data[0].start, header, columns, share) if columns > 1 else None
    )


def most_columns(text: str) -> int:
    """A cheap bound on the columns of every candidate layout."""
    lines = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    return 1 + max(line.count(separator) for line in lines for separator in _SEPARATORS)


def candidate_layouts(text: str) -> list[Layout]:
    """The layouts that find the most numbers in the first lines."""
    lines = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    marks = [(separator, ".") for separator in _SEPARATORS]
    marks += [(s, ",") for s in _SEPARATORS if "," in text and (s != "," or '"' in text)]
    layouts = [layout for mark in marks if (layout := _layout(lines, *mark))]
    most = max((layout.numeric_share for layout in layouts), default=0)
    return [layout for layout in layouts if layout.numeric_share == most]


def check_decimal_mark(text: str, layout: Layout) -> None:
    """Refuse a file whose every decimal mark could as well separate thousands."""
    if layout.decimal == "." and layout.separator != ";":
        return
    quote = '"' if layout.decimal == layout.separator else ""
    example = None
    body = text.split("\n", layout.skipped)[-1]
    for match in re.finditer(rf"{quote}-?(\d+)[{layout.decimal}](\d+){quote}", body):
        if len(match[2]) != 3 or len(match[1]) > 3 or match[1].startswith("0"):
            return
        example = match[0]
    if example:
        raise ValueError(
            f"the mark in {example} could be a decimal mark or separate thousands; "
            "save the file with commas between cells, decimal points and no thousands marks"
        )
