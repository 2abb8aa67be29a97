"""Files of symbols: words, cells between a separator, characters, or FASTA sequences."""

import csv
import io
import itertools
import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable

from jaxdrop.data.cells import HEADER_OPTIONS
from jaxdrop.data.files import MAX_TEXT_BYTES, File, naming, require

_SAMPLE = 1000
# A title shows only above this many symbols, of which at most one in `_RARE` occurs once.
_LEAST_SYMBOLS, _RARE, _TITLE_LINES = 20, 1000, 20
_FASTA_SUFFIXES = ".fa", ".fasta", ".faa", ".fas", ".ffn", ".fna"
_FASTA_START = re.compile(r"\s*(?:;.*\s+)*>.*\s+[A-Za-z*.-]{4,}[ \t]*$", re.MULTILINE)
_CHARACTERS = "--characters (in Python, characters=True)"


def _check_separator(text: str) -> None:
    words = text.split(None, _SAMPLE)[:_SAMPLE]
    for mark in ",;|":
        # The last symbol of a line has no separator after it.
        ends = text[: 100 * _SAMPLE].count("\n") + 1
        marked = sum(mark in word for word in words)
        inside = sum(bool(re.search(rf"\D[{mark}]\S", word)) for word in words)
        if (
            marked > 0.9 * len(words)
            or (marked > len(words) / 2 and marked + ends >= len(words))
            or inside > len(words) / 5  # prose has a space after each mark
        ):
            raise ValueError(
                f"many symbols hold {mark!r}; with --separator, give {mark!r} as the separator, "
                "or ' ' if it is part of them"
            )


def _cells(lines: list[str], separator: str) -> Iterable[list[str]]:
    """A spreadsheet quotes a cell that holds the separator."""
    for number, line in enumerate(lines, 1):
        cells = line.split(separator)
        if '"' in line and separator in (",", ";", "|", "\t"):
            try:
                cells = next(
                    csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
                )
            except csv.Error as fault:
                raise ValueError(f"line {number} has a stray quotation mark: {fault}") from None
        if not line.startswith("```"):
            yield list(map(sys.intern, filter(None, map(str.strip, cells))))


def _rows(text: str, separator: str) -> list[list[str]]:
    others = [mark for mark in ",;|\t" if separator != " " and text.count(mark) > text.count("\n")]
    if others and separator not in text:
        raise ValueError(
            f"it has no {separator!r}, but many {others[0]!r}; give that as the separator"
        )
    return [row for row in _cells(text.split("\n"), separator) if row]


def _lone_cells(rows: list[list[str]], header: bool | None) -> int:
    """How many open a table. Unless a `header` is declared, they must also never recur."""
    count = len(list(itertools.takewhile(lambda row: len(row) == 1, rows)))
    if not 0 < count < len(rows):
        return 0
    lone, below = {row[0] for row in rows[:count]}, rows[count:]
    return count if header or all(len(row) > 1 and lone.isdisjoint(row) for row in below) else 0


def _unusual_lines(top: list[list[str]], rest: list[list[str]]) -> int:
    """How many of the `top` lines are mostly symbols that occur once, as hardly any others do."""

    def opening(most: int | None) -> tuple[list[list[str]], Counter[str]]:
        counts = Counter(itertools.islice(itertools.chain.from_iterable([*top, *rest]), most))
        unusual = (2 * sum(counts[x] == 1 for x in row[:_SAMPLE]) > len(row) for row in top)
        return top[: len(list(itertools.takewhile(bool, unusual)))], counts

    if not opening(_SAMPLE)[0]:  # as in most files, which saves counting
        return 0
    title, counts = opening(None)
    for symbol in itertools.chain.from_iterable(title):
        counts[symbol] -= 1
    usual = [count for count in counts.values() if count]
    total = sum(usual)
    closed = total >= max(_LEAST_SYMBOLS, 4 * len(usual)) and usual.count(1) <= total / _RARE
    return len(title) * closed


def _read_fasta(text: str) -> list[list[str]]:
    """Lower case only marks repeats."""
    require("Bio", "fasta")
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    if not (text := re.sub(r"(?m)^;.*\n?", "", text).lstrip()).startswith(">"):
        raise ValueError("a FASTA file must open with a line that starts with '>'")
    sequences = []
    for title, letters in SimpleFastaParser(io.StringIO(text)):
        if stray := re.search(r"[^A-Za-z*.\t-]", letters):
            raise ValueError(f"the FASTA sequence {title!r} holds {stray[0]!r}, which is no letter")
        sequences.append(list(letters.upper().replace("\t", "")))
    return sequences


def _in_one_width(sequences: list[list[str]]) -> list[list[str]]:
    """Symbols that differ only in width take the first one's spelling."""
    first: dict[str, str] = {}
    symbols = dict.fromkeys(itertools.chain.from_iterable(sequences))
    same = {x: first.setdefault(unicodedata.normalize("NFKC", x), x) for x in symbols}
    return sequences if len(first) == len(same) else [[same[x] for x in s] for s in sequences]


def _split(
    text: str, separator: str | None, characters: bool, lines: bool, header: bool | None
) -> list[list[str]]:
    text = unicodedata.normalize("NFC", text)
    rows: Iterable[Iterable[str]]
    titles = 0
    if characters:
        rows = map(str.strip, text.split("\n"))
    elif separator is None:
        _check_separator(text.lstrip().partition("\n")[2] if header else text)
        rows = map(str.split, text.split("\n"))
    else:
        rows = _rows(text, "\t" if separator == r"\t" else separator)
        titles = _lone_cells(rows, header) if header is not False else 0
    # Interned, so that memory holds each distinct symbol once.
    rows = (map(sys.intern, row) for row in rows)
    top = list(itertools.islice(filter(None, map(list, rows)), max(titles, _TITLE_LINES)))
    sequences = list(map(list, rows if lines else [itertools.chain.from_iterable(rows)]))
    if header is None and (count := titles or (not characters and _unusual_lines(top, sequences))):
        title = " ".join(top[0])[:60]
        more = f"; if the title has {count} lines, delete them" * (count > max(titles, 1))
        raise ValueError(f"{title!r} could be a title or a symbol; {HEADER_OPTIONS}{more}")
    top = top[max(titles, 1) :] if header else top
    if lines:
        sequences[:0] = top
    else:
        sequences[0][:0] = itertools.chain.from_iterable(top)
    return sequences if characters or text.isascii() else _in_one_width(sequences)


def load_symbols(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    characters: bool = False,
    lines: bool = False,
    header: bool | None = None,
) -> list[list[str]]:
    """The file's sequences: one in all, or one for each FASTA record. Letter case is kept.

    Args:
        separator: what separates symbols, besides the end of a line. By default, white space.
        characters: make each character within a line a symbol, spaces too.
        lines: make each line a sequence.
        header: whether to skip the first line, or the lines of a title above a table.
    """
    if separator == "":
        raise ValueError(f"the separator is empty; for single characters, use {_CHARACTERS}")
    if characters and separator is not None:
        raise ValueError(f"give either a separator or {_CHARACTERS}")
    with naming(path):
        file = File(path, MAX_TEXT_BYTES)
        text = file.text()
        if separator is None and (file.suffix in _FASTA_SUFFIXES or _FASTA_START.match(text)):
            sequences = _read_fasta(text)
        else:
            sequences = _split(text, separator, characters, lines, header)
        if not (found := [sequence for sequence in sequences if sequence]):
            raise ValueError("it holds no symbols")
        return found
