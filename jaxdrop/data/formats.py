"""Tables in LIBSVM, ARFF, Excel and Parquet files, each by its library's reader."""

__lazy_modules__ = ["scipy.io", "sklearn"]

import io
import re
import warnings
import zipfile
from typing import Any

import numpy as np
import pandas as pd
from scipy.io import arff
from sklearn import datasets

from jaxdrop.data.cells import Row
from jaxdrop.data.columns import Request
from jaxdrop.data.dataset import check_size
from jaxdrop.data.files import MAX_TEXT_BYTES, File, check_bytes, require
from jaxdrop.data.frames import Table, from_frame, under_header
from jaxdrop.data.headers import SAMPLE_ROWS, find_start

_LIBSVM_ROW = re.compile(r"[-+.,\deE]+(\s+qid:\d+)?(\s+\d+:[^\s:,;]+)*")
# A sheet's cells are Python objects, and its empty ones take no room in the file.
_MOST_SHEET_CELLS = 2**25


def is_libsvm(lines: list[str]) -> bool:
    rows = [row for line in lines[-SAMPLE_ROWS:] if (row := line.partition("#")[0].strip())]
    fitting = list(filter(_LIBSVM_ROW.fullmatch, rows))
    return 2 * len(fitting) > len(rows) and any(":" in row for row in fitting)


def read_libsvm(file: File) -> Table:
    """The inputs are named by their indices. One that a row leaves out is zero."""
    try:
        with file.open() as stream:
            x, y = datasets.load_svmlight_file(stream, zero_based=True)
    except (ValueError, OverflowError) as fault:
        raise ValueError(f"not LIBSVM rows of a label and index:value pairs: {fault}") from None
    first = int(0 not in x.indices)
    check_size(x.shape[0], x.shape[1] - first)
    frame = pd.DataFrame(x[:, first:].toarray(), columns=range(first, x.shape[1]), copy=False)
    return from_frame(frame.assign(label=y))


def is_arff(head: str) -> bool:
    return re.search(r"^\s*@relation\s", head, re.IGNORECASE | re.MULTILINE) is not None


def read_arff(file: File, lines: int) -> Table:
    """A nominal attribute holds labels, even if they are numbers."""
    text = File(file.path, MAX_TEXT_BYTES).text() if file.path.is_file() else file.text()
    check_size(lines, len(re.findall(r"(?i)@attribute\s", text)))
    try:
        records, meta = arff.loadarff(io.StringIO(text))
    except (arff.ArffError, NotImplementedError, ValueError, IndexError, StopIteration) as fault:
        raise ValueError(
            "SciPy reads ARFF with full rows of numeric, date and ASCII nominal attributes, "
            f"and cannot read this one ({str(fault) or 'it has no data'}); save it as CSV"
        ) from None
    frame = pd.DataFrame(records)
    for name, kind in zip(meta.names(), meta.types(), strict=True):
        if kind == "nominal":
            frame[name] = pd.Categorical(records[name].astype(str))
    return from_frame(frame)


def _seekable(file: File) -> Any:
    return io.BytesIO(b"".join(file.blocks())) if file.packed else file.open()


def _first_sheet(stream: Any) -> tuple[str, pd.DataFrame]:
    with zipfile.ZipFile(stream) as archive:
        check_bytes(sum(entry.file_size for entry in archive.infolist()), MAX_TEXT_BYTES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about styles, which are not read
        with pd.ExcelFile(stream, engine="openpyxl") as book:
            for sheet in book.book.worksheets:
                if (sheet.max_row or 0) * (sheet.max_column or 0) > _MOST_SHEET_CELLS:
                    raise ValueError(
                        f"the sheet {sheet.title!r} spans over the limit of "
                        f"{_MOST_SHEET_CELLS:,} cells; save it as CSV"
                    )
                cells = pd.read_excel(book, sheet.title, header=None, dtype=object, na_filter=False)
                if min(cells.shape) > 1:
                    return sheet.title, cells
    raise ValueError("found no table: no sheet has rows of at least two columns")


def read_excel(file: File, request: Request) -> tuple[str, Table]:
    """The name of the first sheet that holds a table, and that table."""
    require("openpyxl", "excel")
    try:
        with _seekable(file) as stream:
            sheet, cells = _first_sheet(stream)
    except (KeyError, SyntaxError, zipfile.BadZipFile) as fault:
        raise ValueError(f"not an Excel workbook: {fault}") from None
    filled = cells.ne("")
    cells = cells.where(filled).loc[filled.any(axis=1), filled.any(axis=0)]

    def as_row(values: tuple[Any, ...]) -> Row:
        return Row(values[0], values[0] + 1, ["" if pd.isna(x) else str(x) for x in values[1:]])

    last = list(map(as_row, cells.tail(SAMPLE_ROWS).itertuples(name=None)))
    rows = map(as_row, cells.itertuples(name=None))
    if not (start := find_start(rows, last, cells.shape[1], "\t", request)):
        raise ValueError(f"found no table in the sheet {sheet!r}")
    frame = cells.loc[start.first.start :].infer_objects()
    frame.index, frame.columns = frame.index + 1, pd.Index(np.arange(frame.shape[1]))
    return sheet, Table(under_header(frame, start.names), "row")


def read_parquet(file: File) -> Table:
    require("pyarrow", "parquet")
    from pyarrow import ArrowException, parquet

    try:
        with _seekable(file) as stream:
            meta = parquet.read_metadata(stream)
            check_size(meta.num_rows, meta.num_columns)
            groups = map(meta.row_group, range(meta.num_row_groups))
            check_bytes(sum(group.total_byte_size for group in groups), 2 * file.most)
            return from_frame(pd.read_parquet(stream, engine="pyarrow"))
    except ArrowException as fault:
        raise ValueError(f"not a Parquet table: {fault}") from None
