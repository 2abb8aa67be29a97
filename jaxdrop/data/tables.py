"""Text tables, parsed by pandas under the one layout that makes every input a number."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.data.columns import choose_columns
from jaxdrop.data.dataset import Dataset, check_size, make_dataset, within_limits
from jaxdrop.data.layouts import (
    Layout,
    as_numbers,
    candidate_layouts,
    check_decimal_mark,
    most_columns,
)

_MISSING_LABELS = "", "na", "nan", "n/a", "#n/a", "null", "?"
# The characters that tell a table's width, and the bytes in which its lines are counted.
_HEAD, _BLOCK = 2**21, 2**22


class _Table(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    targets: list[str]


def _read_cells(text: str, layout: Layout) -> tuple[pd.DataFrame, list[str]]:
    """The cells by line, less empty rows, nameless empty columns and a saved row index."""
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
    size, filled = frame.shape[1], frame.notna().any().to_numpy()
    header = [str(i + 1) for i in range(size)] if layout.header is None else layout.header
    if len(header) == size - 1:
        # R leaves out the cell above its row names; others end each row with a separator.
        header = ["", *header] if filled[-1] else [*header, ""]
    if len(header) < size or any(header[size:]):
        raise ValueError(f"the header has {len(header)} columns, but the first row has {size}")
    kept = [i for i in range(size) if filled[i] or (layout.header and header[i])]
    if header[kept[0]] in ("", "Unnamed: 0") and frame[kept[0]].is_unique:
        kept = kept[1:]
    return frame[kept], [header[i] or str(i + 1) for i in kept]


def _parse(text: str, layout: Layout, targets: list[str], ignore: list[str]) -> _Table:
    """Read `text` under one layout, or say which cell is not a number."""
    frame, names = _read_cells(text, layout)
    inputs, outputs = choose_columns(names, targets, ignore)
    used = sorted(inputs + outputs)
    cells, names = [frame.iloc[:, i] for i in used], [names[i] for i in used]
    chosen = [used.index(i) for i in outputs]
    numbers = np.column_stack([as_numbers(column, layout.decimal) for column in cells])
    bad, y = ~np.isfinite(numbers), numbers[:, chosen]
    if len(chosen) == 1 and bad[:, chosen].any():
        labels = cells[chosen[0]].astype("string").fillna("").str.strip().str.casefold()
        # A column of mostly numbers, however written, has a faulty cell and is no list of classes.
        if labels.str.fullmatch(r"[-+(]?[\d.,\s]+(e[-+]?\d+|[-)%])?").mean() < 0.5:
            y = labels.to_numpy(str)
            bad[:, chosen[0]] = np.isin(y, _MISSING_LABELS)
    if bad.any():
        row, column = np.argwhere(bad)[0]
        cell = cells[column].iloc[row]
        fault = "a value is missing" if pd.isna(cell) else f"{str(cell)!r} is not a finite number"
        text_columns = [i for i in np.flatnonzero(bad.all(axis=0)) if i not in chosen]
        hint = "; make the column the target, or ignore it" * (column in text_columns)
        if others := [repr(names[i]) for i in text_columns if i != column]:
            hint += f" (no numbers either: {', '.join(others[:20])})"
        raise ValueError(f"line {frame.index[int(row)]}, column {names[column]!r}: {fault}{hint}")
    check_decimal_mark(text, layout)
    return _Table(np.delete(numbers, chosen, axis=1), y, [names[i] for i in chosen])


def _check_unread(path: Path) -> None:
    """Refuse a table that is too large by its first lines, before the whole is in memory."""
    with path.open("rb") as stream:
        lines = sum(block.count(b"\n") for block in iter(lambda: stream.read(_BLOCK), b""))
    with path.open(encoding="utf-8-sig") as text:
        head = text.read(_HEAD)
    if not within_limits(lines, most_columns(head)) and (layouts := candidate_layouts(head)):
        check_size(lines, layouts[0].columns)


def read_table(path: Path, targets: list[str], ignore: list[str], classes: bool | None) -> Dataset:
    if path.stat().st_size > _HEAD:  # a pipe has no size, and can be read only once
        _check_unread(path)
    text = path.read_text(encoding="utf-8-sig")
    layouts = candidate_layouts(text)
    if not layouts:
        raise ValueError("found no table: it needs rows of numbers in at least two columns")
    check_size(text.count("\n"), layouts[0].columns)
    tables, faults = [], []
    for layout in layouts:
        try:
            tables.append(_parse(text, layout, targets, ignore))
        except ValueError as fault:
            faults.append(fault)
    if not tables:
        raise faults[0]
    first = tables[0]
    if not all(np.array_equal(t.x, first.x) and np.array_equal(t.y, first.y) for t in tables):
        raise ValueError(
            "two choices of separator and decimal mark give different numbers; "
            "save the file with a header, commas between cells and decimal points"
        )
    source = f"{path}, target {', '.join(map(repr, first.targets))}"
    return make_dataset(first.x, first.y, source, classes)
