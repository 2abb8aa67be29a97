"""One column of a table, as numbers or as labels."""

import numbers
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.data.cells import GAPS, GAPS_AMONG_NUMBERS, as_number, find_slip, fold, is_quantity
from jaxdrop.data.dataset import FEW_CLASSES

# Says where the cell in this row of the column is.
Place = Callable[[int], str]


class Column(NamedTuple):
    """`values` are numbers, or else indices into the sorted `labels`. `gaps` may be `None`."""

    values: np.ndarray
    gaps: np.ndarray | None
    labels: list[str] | None = None


def _is_scale(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether few whole numbers and repeated words are levels, such as `2`, `4` and `more`."""
    words = np.isnan(values)
    few = len(values) <= FEW_CLASSES and bool(np.all(values[~words] % 1 == 0))
    return bool(few and words.any() and counts[words].min() >= max(2, counts.sum() / FEW_CLASSES))


def _check_spelling(labels: np.ndarray, codes: np.ndarray, place: Place) -> None:
    counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    if slip := find_slip(labels.tolist(), counts.tolist()):
        raise ValueError(
            f"{place(int(np.argmax(codes == slip[0])))}: the label {labels[slip[0]]!r} occurs "
            f"once, and may be a slip for {slip[1]!r}; spell them alike, or rename it"
        )


def _numbers(values: np.ndarray, place: Place) -> Column:
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return Column(values, None)
    if (infinite := np.isinf(values)).any():
        row = int(infinite.argmax())
        raise ValueError(f"{place(row)}: {str(values[row])!r} is not a finite number")
    return Column(values, np.isnan(values))


def read_column(cells: pd.Series, decimal: str, place: Place, nominal: bool) -> Column:
    """Each distinct cell is judged once. `nominal` makes labels of a column with any text."""
    if cells.dtype.kind in "biuf":
        plain = isinstance(cells.dtype, np.dtype)
        return _numbers(
            cells.to_numpy() if plain else cells.to_numpy(float, na_value=np.nan), place
        )
    try:
        codes, distinct = pd.factorize(cells)
    except (TypeError, NotImplementedError):
        codes, distinct = None, None
    if codes is None or distinct is None or cells.dtype.kind == "c":
        raise ValueError(f"{place(0)}: a cell must be one real number or text; use --ignore")
    found = [x.decode() if isinstance(x, bytes) else x for x in distinct.tolist()]
    values = np.array(
        [x if isinstance(x, numbers.Real) else as_number(str(x), decimal) for x in found], float
    )
    # The index -1 of a gap finds an entry that is appended for it.
    counts, words = np.bincount(codes + 1, minlength=len(found) + 1)[1:], np.isnan(values)
    texts = {int(i): fold(str(found[i])) for i in np.flatnonzero(words)}
    filled = ~words
    filled[[i for i, text in texts.items() if text not in GAPS_AMONG_NUMBERS]] = True
    quantity = ~words
    quantity[[i for i, text in texts.items() if is_quantity(text)]] = True
    numeric = 2 * int(counts[quantity].sum()) >= max(int(counts[filled].sum()), 1)
    if numeric and (filled & ~quantity).any():
        numeric = not nominal and not _is_scale(values[filled], counts[filled])
    if numeric and not isinstance(cells.dtype, pd.CategoricalDtype):
        if (wrong := np.append(filled & words, False)[codes]).any():
            row = int(wrong.argmax())
            raise ValueError(f"{place(row)}: {str(cells.iloc[row])!r} is not a finite number")
        return _numbers(np.append(values, np.nan)[codes], place)
    # pandas parses a long file in parts, so one number can arrive both parsed and as text.
    names = np.array([texts[i] if words[i] else f"{x:.17g}" for i, x in enumerate(values)], object)
    known = np.array([name not in GAPS for name in names], bool)
    ranks = np.full(len(names) + 1, -1)
    labels, ranks[:-1][known] = np.unique(names[known], return_inverse=True)
    codes = ranks[codes]
    _check_spelling(labels, codes, place)
    return Column(codes, codes < 0, labels.tolist())
