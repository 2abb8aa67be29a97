"""Text tables, parsed by pandas in one pass."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.data import formats
from jaxdrop.data.cells import GAPS, split_rows
from jaxdrop.data.columns import Request
from jaxdrop.data.dataset import Dataset, check_size
from jaxdrop.data.files import BLOCK, File
from jaxdrop.data.frames import Table, as_dataset, under_header
from jaxdrop.data.headers import SAMPLE_ROWS, Start, find_start
from jaxdrop.data.layouts import Layout, candidate_layouts, check_decimal_mark

_GAP_SPELLINGS = [*GAPS, *map(str.upper, GAPS), "NaN"]
_COMMENTS = re.compile(r"^[#%]+([ \t].*)?$", re.MULTILINE)
_FENCES = re.compile(r"^```\w*$", re.MULTILINE)
_FILLER = ' \t\r\n,;|"'
# The characters at each end of a file by which its layout is judged.
_SAMPLE = 2**16
# No row of the most columns is longer, even with 500 characters in each.
_LONGEST_LINE = 2**23
# With more lines than this in a block, two blocks hold enough to judge by.
_SHORT_LINES = 100
_NO_TABLE = "found no table: it needs rows of at least two columns"


class _Blocks(io.TextIOBase):
    """Blocks of text as a stream for pandas, which takes whatever length it is given."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks

    def read(self, size: int | None = -1) -> str:
        return next(self._blocks, "")


def _last_lines(ending: bytes, whole: bool) -> list[str]:
    """Enough of them to judge by. A cut may fall inside a character; pandas checks the text."""
    for size in _SAMPLE, 4 * _SAMPLE, len(ending):
        lines = ending[-size:].splitlines()[not whole or size < len(ending) :]
        if len(lines) > 5:
            break
    return [line.decode("utf-8-sig", "replace") for line in lines]


class _Outline(NamedTuple):
    """What one pass over a file shows.

    Attributes:
        marked: whether it may hold comments or fences.
        last_space: the position of its last space, or -1.
    """

    lines: int
    last: list[str]
    marked: bool
    last_space: int


def _outline(file: File) -> _Outline:
    """In constant memory. Refuses too large a table."""
    count, unbroken, blocks, whole, width, marked, last_space = 0, 0, [], True, 0, False, -1
    for i, block in enumerate(file.blocks()):
        codes = np.frombuffer(block, np.uint8)
        breaks = np.count_nonzero(codes == ord("\n")) or np.count_nonzero(codes == ord("\r"))
        count, unbroken = count + int(breaks), 0 if breaks else unbroken + len(block)
        marked = marked or any(mark in block for mark in b"#%`")
        last_space = i * BLOCK + block.rindex(b" ") if b" " in block else last_space
        if unbroken > _LONGEST_LINE:
            raise ValueError(f"a line is past the limit of {_LONGEST_LINE:,} bytes")
        if block.lstrip(_FILLER.encode()):
            blocks.append(block)
            enough = 2 if breaks > _SHORT_LINES else 3 * _LONGEST_LINE // 2 // BLOCK
            blocks, whole = blocks[-enough:], whole and len(blocks) <= enough
        if i == 64:  # a file of this size is worth a look, for a quick refusal
            layouts = candidate_layouts(_last_lines(b"".join(blocks), whole))
            width = layouts[0].columns if layouts else 0
        check_size(count, max(width, 1))
    ending = b"".join(blocks)
    # The last row keeps its own empty cells, but not the empty rows after it.
    end = re.compile(rb"[\r\n]|$").search(ending, len(ending.rstrip(_FILLER.encode())))
    last = _last_lines(ending[: end.start() if end else None], whole)
    return _Outline(count + 1, last, marked, last_space)


def _find_start(file: File, count: int, last: list[str], layout: Layout, request: Request) -> Start:
    """Reads ever more of the file, since a preamble can have any length."""
    size, separator = _SAMPLE, layout.separator
    last_rows = list(split_rows(last[-3 * SAMPLE_ROWS :], separator))
    # Numbered as if they came after all others, unless the whole file is at hand.
    last_rows = [row._replace(start=row.start + count) for row in last_rows]
    while True:
        head = file.head(size)
        whole = len(head) < size
        lines = head.split("\n")[: None if whole else -1]
        if whole:
            last_rows = list(split_rows(lines, separator))
        rows = split_rows(lines, separator)
        start = find_start(rows, last_rows, layout.columns, separator, request)
        if start and (whole or start.first.end + 3 < len(lines)):
            return start
        if whole:
            raise ValueError(_NO_TABLE)
        size *= 4


def _body(file: File, start: Start) -> Iterator[str]:
    """Whole lines from the first sample on. A comment among numbers becomes an empty line."""
    with file.open_text() as text:
        for _ in range(start.first.start):
            text.readline()
        while block := text.read(BLOCK // 4) + text.readline():
            block = _FENCES.sub("", block) if "`" in block else block
            marked = start.numeric and ("#" in block or "%" in block)
            yield _COMMENTS.sub("", block) if marked else block


def _spell_gaps(blocks: Iterable[str], numbers: np.ndarray) -> np.ndarray:
    """Which of these lines, all without a value, are not simply empty."""
    found, passed = np.zeros(len(numbers), bool), 0
    for block in blocks:
        count = block.count("\n") + (not block.endswith("\n"))
        low, high = np.searchsorted(numbers, [passed, passed + count])
        lines = block.split("\n") if high > low else []
        for i in range(low, high):
            line = lines[numbers[i] - passed].lower()
            found[i] = bool(line.strip(_FILLER)) and set(re.split(r'[\s,;|"]', line)) <= set(GAPS)
        passed += count
    return found


def read_csv(
    text: Any, separator: str, skipped: int, width: int, padded: bool, **options: Any
) -> pd.DataFrame:
    """Columns numbered from 0, after `skipped` lines: a path has them, a stream is past them.

    It is a fifth faster if no cell can be `padded` with spaces.
    """
    if isinstance(text, Path):
        options, skipped = options | {"skiprows": skipped, "compression": None}, 0
    try:
        with warnings.catch_warnings():
            # A column of both numbers and text is sorted out later, cell by cell.
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            return pd.read_csv(
                text,
                sep=r"\s+" if separator == " " and padded else separator,
                header=None,
                names=range(width),
                skipinitialspace=padded,
                keep_default_na=False,
                **options,
            )
    except pd.errors.ParserError as fault:
        if long := re.search(r"line (\d+), saw (\d+)", str(fault)):
            raise ValueError(
                f"line {int(long[1]) + skipped} has {long[2]} cells, but those above have {width}"
            ) from None
        if quote := re.search(r"inside string starting at row (\d+)", str(fault)):
            line = int(quote[1]) + skipped + 1
            raise ValueError(f"line {line}: a quotation mark is never closed") from None
        raise


def _parse(file: File, outline: _Outline, layout: Layout, request: Request) -> Dataset:
    start = _find_start(file, outline.lines, outline.last, layout, request)
    skipped, width = start.first.start, max(layout.columns, len(start.first.cells))
    check_size(outline.lines - skipped - 1, width)
    options: dict[str, Any] = {
        "decimal": layout.decimal,
        "na_values": _GAP_SPELLINGS,
        "skip_blank_lines": False,
    }
    top = file.head(_SAMPLE).partition("\n")[0]
    path = None if outline.marked else file.direct_path(skipped, layout.separator)
    padded = layout.separator == " " or outline.last_space >= (len(top) if skipped else 0)
    text = path or _Blocks(_body(file, start))
    frame = read_csv(text, layout.separator, skipped, width, padded, **options)
    empty = np.flatnonzero(frame[0].isna())
    if len(empty := empty[frame.iloc[empty].isna().all(axis=1)]):
        frame = frame.drop(index=frame.index[empty[~_spell_gaps(_body(file, start), empty)]])
    frame.index += skipped + 1
    table = Table(under_header(frame, start.names), "line", layout.decimal)
    found = as_dataset(table, str(file.path), request)
    check_decimal_mark(_body(file, start), layout)
    return found


def read_text_table(file: File, request: Request) -> Dataset:
    outline = _outline(file)
    count, last = outline.lines, outline.last
    if formats.is_libsvm(last):
        return as_dataset(formats.read_libsvm(file), str(file.path), request)
    head = file.head(_SAMPLE)
    if file.suffix == ".arff" or formats.is_arff(head):
        return as_dataset(formats.read_arff(file, count), str(file.path), request)
    faults = []
    # Several are left only if the last lines do not show the decimal mark.
    for layout in candidate_layouts(last):
        try:
            return _parse(file, outline, layout, request)
        except ValueError as fault:
            faults.append(fault)
            if "is not a finite number" not in str(fault):
                break
    raise faults[0] if faults else ValueError(_NO_TABLE)
