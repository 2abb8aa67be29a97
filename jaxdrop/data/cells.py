"""What a cell of text holds: a number, a gap or a label."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

GAPS = "", "na", "nan", "n/a", "#n/a", "<na>", "null", "?"
# These can be labels, so they are gaps only among numbers.
GAPS_AMONG_NUMBERS = *GAPS, "none", "-", "--", ".", "n.a.", "missing"
SEPARATORS = "\t", ";", "|", ",", " "
# What a spreadsheet saves for a formula that failed, such as #DIV/0!.
FORMULA_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A")
# Marks that end a label by a slip. A sign or a hyphen means something, as in the grade A-.
PUNCTUATION = ".,;:!?*'\"`)]\N{IDEOGRAPHIC FULL STOP}\N{IDEOGRAPHIC COMMA} "
HEADER_OPTIONS = "use --header or --no-header (in Python, header=True or False)"
# NumPy's `repr` of a scalar, which ends up in files written by `str(dict)` or an f-string.
NUMPY_SCALAR = re.compile(r"(?:np|numpy)\.(?:float|u?int)\d+\(([^()\n]*)\)", re.IGNORECASE)
_CURRENCY = "[$\N{EURO SIGN}\N{POUND SIGN}\N{YEN SIGN}\N{INDIAN RUPEE SIGN}]"
_QUANTITY = re.compile(
    rf"[-+(']?{_CURRENCY}?\s?-?[.,]?\d[\d.,\s'\u2019]*(e[-+]?\d+|[-)%]|{_CURRENCY})?"
    r"|-?\d+[.,]\d+\s?[^\W\d]{1,4}"
)
_DECIMAL_COMMA = str.maketrans(",.", ".,")
_TRUTH = {"true": 1.0, "false": 0.0}


class Row(NamedTuple):
    """The cells on the lines from `start` up to `end`, counted from 0."""

    start: int
    end: int
    cells: list[str]


def as_number(cell: str, decimal: str = ".") -> float:
    """NaN if the cell is not a number with this decimal mark."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    try:
        if "_" in cell:  # Python would read 1_2 as twelve
            return math.nan
        return float(cell.translate(_DECIMAL_COMMA) if decimal == "," else cell)
    except ValueError:
        if scalar := NUMPY_SCALAR.fullmatch(cell.strip()):
            return as_number(scalar[1])
        return _TRUTH.get(cell.strip().lower(), math.nan)


def is_number(cell: str, decimal: str = ".") -> bool:
    return not math.isnan(as_number(cell, decimal))


def is_quantity(cell: str) -> bool:
    """A number however it is written, such as `$1,200`, `12%` or `3.5 kg`. It is no label."""
    return is_number(cell) or _QUANTITY.fullmatch(cell.strip()) is not None


def fold(label: str) -> str:
    """Without differences of Unicode form, width, letter case or white space."""
    if not label.isascii():
        label = re.sub("[\u00ad\u200b\u2060\ufeff]", "", unicodedata.normalize("NFKC", label))
    return " ".join(label.casefold().split())


def find_slip(labels: Sequence[str], counts: Sequence[int]) -> tuple[int, str] | None:
    """A label that occurs once, and a common one that differs only by punctuation at its end."""
    stems = [label.rstrip(PUNCTUATION) for label in labels]
    common = {stem: x for stem, x, count in zip(stems, labels, counts, strict=True) if count > 1}
    slips = (i for i, stem in enumerate(stems) if counts[i] == 1 and stem and stem in common)
    return next(((i, common[stems[i]]) for i in slips), None)


def split_rows(lines: list[str], separator: str) -> Iterator[Row]:
    """The rows that are not empty. For a look at a few lines; pandas reads the whole."""

    def cells_from(start: int, stop: int, strict: bool) -> tuple[list[str], int]:
        texts = (lines[i].strip(" ") + "\n" for i in range(start, stop))
        if separator == " ":
            texts = (text.replace("\t", " ").strip() + "\n" for text in texts)
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=strict)
        return next(reader), start + reader.line_num

    start = 0
    while start < len(lines):
        if '"' not in lines[start]:
            cells, end = lines[start].split(None if separator == " " else separator), start + 1
        else:
            try:
                cells, end = cells_from(start, min(start + 100, len(lines)), strict=True)
            except csv.Error:  # a stray quote must not swallow the lines after it
                try:
                    cells, end = cells_from(start, start + 1, strict=False)
                except csv.Error:  # under the wrong separator, a long line is one overlong cell
                    cells, end = [lines[start]], start + 1
        if any(cells := [cell.strip() for cell in cells]):
            yield Row(start, end, cells)
        start = end
