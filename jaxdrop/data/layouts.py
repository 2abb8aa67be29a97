"""A text table's separator, decimal mark and width, judged by its last lines."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from jaxdrop.data.cells import SEPARATORS, is_number, split_rows

# Each line counts this much of the next, so that a long preamble cannot outvote a short table.
_DECAY = 0.8
_LINES = 30
# Spaces also occur inside cells. Unless those are quoted, a split at spaces counts for little.
_SPLIT_SCORE, _SPACE_SCORE = 0.25, 0.01
_COMMENT = re.compile(r"\s*([#%]+(\s|$)|```)")


class Layout(NamedTuple):
    separator: str
    decimal: str
    columns: int


def candidate_layouts(lines: list[str]) -> list[Layout]:
    """The layouts under which most of the text is numbers in rows of one width."""
    lines = [line for line in lines if line.strip(' \t,;|"') and not _COMMENT.match(line)]
    scores: dict[Layout, float] = defaultdict(float)
    for separator in SEPARATORS:
        rows = list(split_rows(lines[-_LINES:], separator))
        for age, (_, _, cells) in enumerate(reversed(rows)):
            for decimal in ".," if len(cells) > 1 else "":
                share = sum(len(x) for x in cells if is_number(x, decimal)) / sum(map(len, cells))
                bare = separator == " " and not any(" " in cell for cell in cells)
                score = share + (_SPACE_SCORE if bare else _SPLIT_SCORE)
                scores[Layout(separator, decimal, len(cells))] += _DECAY**age * score
    best = max(scores.values(), default=0)
    return [layout for layout, score in scores.items() if score == best]


def check_decimal_mark(blocks: Iterable[str], layout: Layout) -> None:
    """Refuse a file whose every decimal mark could as well separate thousands."""
    if layout.decimal == "." and layout.separator != ";":
        return
    quote = '"' if layout.decimal == layout.separator else ""
    pattern = re.compile(rf"{quote}-?(?<!\d)(\d+)[{layout.decimal}](\d+){quote}")
    example = None
    for block in blocks:
        for match in pattern.finditer(block) if layout.decimal in block else ():
            if len(match[2]) != 3 or len(match[1]) > 3 or match[1].startswith("0"):
                return
            example = match[0]
    if example:
        raise ValueError(
            f"the mark in {example} could be a decimal mark or separate thousands; "
            "save the file with commas between cells, decimal points and no thousands marks"
        )
