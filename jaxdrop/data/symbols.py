"""Files of symbols between white space."""

import itertools
import os
import sys

from jaxdrop.data.faults import naming, read_text

_SAMPLE = 1000


def _check_separator(text: str) -> None:
    words = text.split(None, _SAMPLE)[:_SAMPLE]
    for mark in ",;|":
        # The last symbol of a line has no separator after it.
        ends = text[: 100 * _SAMPLE].count("\n") + 1
        marked = sum(mark in word for word in words)
        if marked > 0.9 * len(words) or (marked > len(words) / 2 and marked + ends >= len(words)):
            raise ValueError(
                f"most symbols hold {mark!r}; give {mark!r} as the separator, "
                "or ' ' if it is part of them"
            )


def load_symbols(
    path: str | os.PathLike[str], *, separator: str | None = None, lines: bool = False
) -> list[list[str]]:
    """The file's sequences: one in all, or with `lines` one for each line.

    White space always separates symbols, and so does `separator`. Letter case is kept.
    """
    with naming(path):
        text = read_text(path)
        if separator is None:
            _check_separator(text)
        elif separator:
            text = text.replace(separator, " ")
        # Interned, so that memory holds each distinct symbol once.
        rows = (map(sys.intern, line.split()) for line in text.split("\n"))
        sequences = map(list, rows if lines else [itertools.chain.from_iterable(rows)])
        if not (found := [sequence for sequence in sequences if sequence]):
            raise ValueError("it holds no symbols")
        return found
