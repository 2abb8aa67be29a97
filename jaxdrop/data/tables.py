"""Text tables. pandas parses them; this module finds the layout that gives numbers."""

import csv
import io
import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.data.dataset import Dataset, check_size, make_dataset

_SEPARATORS = ",", ";", "\t", "|", " "
_TARGET_NAMES = "target", "label", "class", "y"
_SAMPLE_LINES = 100


class _Layout(NamedTuple):
    separator: str
    decimal: str
    skipped: int  # lines above the first row of data
    header: list[str] | None
    columns: int


class _Table(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    targets: list[str]


def _as_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """NaN wherever a cell is not a number with this decimal mark."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    text = cells.astype("string").str.strip().str.lower().replace({"true": "1", "false": "0"})
    if decimal == ",":
        text = text.str.translate(str.maketrans(",.", ".,"))
    return pd.to_numeric(text, errors="coerce").astype(float)


def _layout(lines: list[str], separator: str, decimal: str) -> _Layout | None:
    """The first row with numbers and the usual count of cells is data; the one above, a header."""
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[tuple[int, list[str]]] = []
    start = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows.append((start, [cell.strip() for cell in cells]))
        start = reader.line_num
    columns = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0] if rows else 0
    if columns < 2:
        return None
    numbers = [_as_numbers(pd.Series(cells), decimal).notna().sum() for _, cells in rows]
    usual = np.median(numbers)
    first = next((i for i, count in enumerate(numbers) if count > max(usual - 1, 0) / 2), None)
    if first is None:
        return None
    # A header may itself have numbers for names, such as wavelengths or 0, 1, 2.
    top = rows[first][1]
    named = first + 1 < len(rows) and sum(map(bool, top)) - numbers[first] > columns - usual
    counted = [cell for cell in top if cell.isdigit()] == [str(i) for i in range(numbers[first])]
    above = rows[first - 1][1] if first else []
    has_header = 2 * sum(map(bool, above)) > columns or (
        len(above) == 2 == columns and all(above[1:])
    )
    if not has_header and (named or (counted and numbers[first] > 2)) and first + 1 < len(rows):
        return _Layout(separator, decimal, rows[first + 1][0], top, columns)
    return _Layout(separator, decimal, rows[first][0], above if has_header else None, columns)


def _target_columns(names: list[str], targets: list[str]) -> list[int]:
    folded = [name.casefold() for name in names]
    if not targets:
        usual = [i for i, name in enumerate(folded) if name in _TARGET_NAMES]
        if len(usual) > 1:
            raise ValueError(f"choose the target among the columns {[names[i] for i in usual]}")
        return usual or [len(names) - 1]
    positions = []
    for target in targets:
        found = [i for i, name in enumerate(names) if name == target]
        found = found or [i for i, name in enumerate(folded) if name == target.strip().casefold()]
        if len(found) != 1:
            shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
            raise ValueError(f"{len(found) or 'no'} columns are named {target!r} among {shown}")
        positions += found
    return list(dict.fromkeys(positions))


def _read_cells(text: str, layout: _Layout) -> tuple[pd.DataFrame, list[str]]:
    """The cells, indexed by line, without empty rows, empty columns or a saved row index."""
    frame = pd.read_csv(
        # Blanked, a title's stray quote does no harm, and pandas still counts its line.
        io.StringIO("\n" * layout.skipped + text.split("\n", layout.skipped)[-1]),
        skiprows=layout.skipped,
        sep=r"\s+" if layout.separator == " " else layout.separator,
        decimal=layout.decimal,
        header=None,
        skipinitialspace=True,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    ).dropna(how="all")
    frame.index += layout.skipped + 1
    size = frame.shape[1]
    if layout.header is None:
        frame = frame.dropna(axis=1, how="all")
        return frame, [str(i + 1) for i in range(frame.shape[1])]
    header = layout.header + [""] * (size - len(layout.header))
    if len(layout.header) == size - 1 and frame[size - 1].notna().any():
        header = ["", *layout.header]  # R leaves out the cell above its row names
    if any(header[size:]):
        raise ValueError(f"the header has {len(header)} columns, but the first row has {size}")
    index = [0] if header[0] in ("", "Unnamed: 0") and frame[0].is_unique else []
    kept = [i for i in range(size) if i not in index and (header[i] or frame[i].notna().any())]
    return frame[kept], [header[i] or str(i + 1) for i in kept]


def _parse(text: str, layout: _Layout, targets: list[str]) -> _Table:
    """Read `text` under one layout, or say which cell is not a number."""
    check_size(text.count("\n"), layout.columns)
    frame, names = _read_cells(text, layout)
    chosen = _target_columns(names, targets)
    if len(chosen) == len(names):
        raise ValueError("no column is left for the inputs")
    cells = [frame.iloc[:, i] for i in range(len(names))]
    numbers = np.column_stack([_as_numbers(column, layout.decimal) for column in cells])
    bad = ~np.isfinite(numbers)
    y = numbers[:, chosen]
    # A column of mostly numbers, under either mark, has a faulty cell: it is not a list of classes.
    digits = cells[chosen[0]].astype("string").str.fullmatch(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")
    if len(chosen) == 1 and bad[:, chosen].any() and digits.mean() < 0.5:
        y = cells[chosen[0]].astype("string").str.strip().str.casefold().fillna("").to_numpy(str)
        bad[:, chosen[0]] = np.isin(y, ["", "na", "nan", "n/a", "#n/a", "null", "?"])
    if bad.any():
        row, column = np.argwhere(bad)[0]
        cell = cells[column].iloc[row]
        fault = "a value is missing" if pd.isna(cell) else f"{str(cell)!r} is not a finite number"
        hint = "; if these are labels, make it the target" if bad[:, column].all() else ""
        raise ValueError(f"line {frame.index[row]}, column {names[column]!r}: {fault}{hint}")
    return _Table(np.delete(numbers, chosen, axis=1), y, [names[i] for i in chosen])


def _numeric_share(lines: list[str], layout: _Layout) -> float:
    rows = csv.reader(lines[layout.skipped :], delimiter=layout.separator, skipinitialspace=True)
    cells = pd.Series([cell for cell in itertools.chain.from_iterable(rows) if cell.strip()])
    return float(_as_numbers(cells, layout.decimal).notna().mean())


def read_table(path: Path, targets: list[str], classes: bool | None) -> Dataset:
    """The table under the one separator and decimal mark that make all its inputs numbers."""
    text = path.read_text(encoding="utf-8-sig")
    lines = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    marks = [(s, d) for s in _SEPARATORS for d in ".,"]
    layouts = [layout for mark in marks if (layout := _layout(lines, *mark))]
    if not layouts:
        raise ValueError("found no table: it needs rows of numbers in at least two columns")
    tables, faults = [], []
    for layout in sorted(layouts, key=lambda layout: -_numeric_share(lines, layout)):
        try:
            tables.append(_parse(text, layout, targets))
        except ValueError as fault:
            faults.append(fault)
    if not tables:
        raise faults[0]
    first = tables[0]
    if not all(np.array_equal(t.x, first.x) and np.array_equal(t.y, first.y) for t in tables):
        raise ValueError(
            "a comma could be the separator or the decimal mark; add a header row, "
            "or save the file with decimal points"
        )
    source = f"{path}, target {', '.join(map(repr, first.targets))}"
    return make_dataset(first.x, first.y, source, classes)
