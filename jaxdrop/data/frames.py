"""From a table of any format to samples: gaps are counted, and text becomes one-hot."""

import dataclasses
import functools
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.data.columns import Request, choose_columns
from jaxdrop.data.dataset import DROP_OPTION, FEW_CLASSES, Dataset, check_size, make_dataset
from jaxdrop.data.values import Column, read_column

_TOTALS = {"total", "totals", "grand total", "sum"}


class Table(NamedTuple):
    """A frame with columns named by text, whose index counts a file's `unit`: lines or rows."""

    frame: pd.DataFrame
    unit: str
    decimal: str = "."


def _is_index(name: str, cells: pd.Series) -> bool:
    if not re.fullmatch(r"(Unnamed: 0(\.\d+)*)?", name):
        return False
    # Frames that were joined count from 0 again.
    return cells.is_unique or (cells.dtype.kind in "if" and cells.diff().eq(1).mean() > 0.5)


def _without_index(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Without the row names that pandas and R save. A nameless column gets its number."""
    first = 0
    while first < len(names) and _is_index(names[first], frame.iloc[:, first]):
        first += 1
    numbered = [name or str(i + 1) for i, name in enumerate(names)]
    return frame.iloc[:, first:].set_axis(numbered[first:], axis=1)


def from_frame(frame: pd.DataFrame) -> Table:
    check_size(*frame.shape)
    frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
    return Table(_without_index(frame, [str(name) for name in frame.columns]), "row")


def under_header(frame: pd.DataFrame, header: list[str] | None) -> pd.DataFrame:
    """Names the numbered columns of a file, and leaves out those with neither name nor values."""
    size = frame.shape[1]
    names = [""] * size if header is None else header
    if len(names) == size - 1:
        # R leaves out the cell above its row names; others end each row with a separator.
        names = ["", *names] if frame[size - 1].notna().any() else [*names, ""]
    if len(names) < size or any(names[size:]):
        raise ValueError(f"the header has {len(names)} columns, but the rows have {size}")
    kept = [i for i in range(size) if names[i] or frame[i].notna().any()]
    frame = frame if len(kept) == size else frame[kept]
    if header is None:
        return frame.set_axis([str(i + 1) for i in kept], axis=1)
    return _without_index(frame, [names[i] for i in kept])


def _check_identifiers(columns: dict[int, Column], names: list[str]) -> None:
    found = []
    for i, column in columns.items():
        if column.labels is not None:
            distinct, rows = len(column.labels), np.count_nonzero(column.values >= 0)
            if distinct > max(0.9 * rows, 1) or distinct > max(rows / 2, FEW_CLASSES):
                found.append(f"{names[i]!r} ({distinct:,} values in {rows:,} rows)")
    if found:
        raise ValueError(
            f"a text column with nearly as many values as rows is an identifier: "
            f"{', '.join(found[:20])}; leave it out with --ignore (in Python, ignore=)"
        )


def _check_totals(table: Table, columns: dict[int, Column]) -> None:
    for column in columns.values():
        last = column.values[-1]
        label = column.labels[last] if column.labels and last >= 0 else None
        if label in _TOTALS and np.count_nonzero(column.values == last) == 1:
            raise ValueError(
                f"{table.unit} {table.frame.index[-1]} is marked {label!r}, so it may be no "
                "sample; delete it, or rename it"
            )


def _complete_rows(table: Table, columns: dict[int, Column], drop: bool) -> np.ndarray | slice:
    gaps = {i: c.gaps for i, c in sorted(columns.items()) if c.gaps is not None and c.gaps.any()}
    if not gaps:
        return slice(None)
    incomplete, names = functools.reduce(np.logical_or, gaps.values()), table.frame.columns
    if drop and not incomplete.all():
        return ~incomplete
    row = int(incomplete.argmax())
    first = next(i for i in gaps if gaps[i][row])
    most = sorted(gaps, key=lambda i: -np.count_nonzero(gaps[i]))[:20]
    counts = ", ".join(f"{names[i]!r}: {np.count_nonzero(gaps[i]):,}" for i in most)
    remedy = "no row is complete, so leave out a column with --ignore (in Python, ignore=)"
    if not incomplete.all():
        remedy = f"to drop {incomplete.sum():,} of the {len(incomplete):,} rows, use {DROP_OPTION}"
    raise ValueError(
        f"{table.unit} {table.frame.index[row]}, column {names[first]!r}: a value is missing. "
        f"Gaps by column: {counts}{', ...' * (len(gaps) > len(most))}; {remedy}"
    )


def _matrix(columns: list[Column], rows: np.ndarray | slice) -> np.ndarray:
    """The columns side by side, each of labels as one column for each label that is left."""
    parts = [column.values[rows] for column in columns]
    levels = [
        None if column.labels is None else np.flatnonzero(np.bincount(part))
        for column, part in zip(columns, parts, strict=True)
    ]
    edges = np.cumsum([0, *(1 if kept is None else len(kept) for kept in levels)])
    check_size(len(parts[0]), int(edges[-1]))
    matrix = np.empty((edges[-1], len(parts[0])))
    for part, kept, start, end in zip(parts, levels, edges, edges[1:], strict=False):
        matrix[start:end] = part if kept is None else part == kept[:, None]
    return matrix.T


def _own_block(table: Table, inputs: list[int]) -> np.ndarray | None:
    """A text file's adjacent columns of numbers, as pandas has them. That often saves a copy."""
    block = table.frame.iloc[:, inputs[0] : inputs[0] + len(inputs)]
    adjacent = inputs == list(range(inputs[0], inputs[0] + len(inputs)))
    numeric = all(dtype.kind in "if" for dtype in block.dtypes)
    if not (table.unit == "line" and adjacent and numeric):
        return None
    matrix = block.to_numpy(float)
    matrix.flags.writeable = True  # nothing else holds the frame
    return matrix


def as_dataset(table: Table, source: str, request: Request) -> Dataset:
    frame, names = table.frame, list(table.frame.columns)
    if frame.empty:
        raise ValueError(f"there are no samples: the table's shape is {frame.shape}")
    inputs, outputs = choose_columns(names, request)

    def read(i: int) -> Column:
        def place(row: int) -> str:
            return f"{table.unit} {frame.index[row]}, column {names[i]!r}"

        nominal = bool(request.classes) and [i] == outputs
        return read_column(frame.iloc[:, i], table.decimal, place, nominal)

    columns = {i: read(i) for i in sorted(inputs + outputs)}
    _check_identifiers({i: columns[i] for i in inputs}, names)
    _check_totals(table, columns)
    rows = _complete_rows(table, columns, request.drop_incomplete)
    classes, targets = request.classes, [columns[i] for i in outputs]
    for place, (i, column) in enumerate(zip(outputs, targets, strict=True)):
        if column.labels is not None and (classes is False or len(outputs) > 1):
            values = pd.to_numeric(pd.Series(column.labels), errors="coerce").to_numpy(float)
            if np.isnan(values).any():
                raise ValueError(f"the outputs must be real numbers, but {names[i]!r} holds text")
            targets[place] = Column(values[column.values], None)
        elif column.labels is not None:
            classes, targets[place] = True, Column(column.values, None)
    x = _own_block(table, inputs) if isinstance(rows, slice) else None
    x = _matrix([columns[i] for i in inputs], rows) if x is None else x
    source += f", target {', '.join(repr(names[i]) for i in outputs)}"
    if one_hot := tuple(names[i] for i in inputs if columns[i].labels is not None):
        source += f"; one-hot: {', '.join(map(repr, one_hot[:30]))}{', ...' * (len(one_hot) > 30)}"
    found = make_dataset(x, _matrix(targets, rows), source, classes, dropped=len(frame) - len(x))
    return dataclasses.replace(found, one_hot=one_hot)
