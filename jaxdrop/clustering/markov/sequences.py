"""Users' sequences of symbols, as paths of whole numbers."""

__lazy_modules__ = ["pandas"]

import array
import contextlib
import enum
import itertools
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pandas

from jaxdrop.clustering.markov.chain import MAX_STATES

_PIECE = 2**15


def _is_sequence(item: Any) -> bool:
    if hasattr(item, "ndim"):
        return item.ndim > 0
    return isinstance(item, Iterable) and not isinstance(item, str | bytes | tuple | frozenset)


def as_sequences(sequence: Any) -> list[Any]:
    """One sequence or several, as a list of them. A string or a tuple within is one symbol."""
    if hasattr(sequence, "__array__"):
        sequence = np.asarray(sequence)
        if sequence.ndim not in (1, 2) or sequence.shape[1:] == (1,):
            raise ValueError(
                f"an array must be one sequence, or a sequence in each row, not {sequence.shape}"
            )
    elif isinstance(sequence, Set | Mapping) or not isinstance(sequence, Iterable):
        raise ValueError(f"a {type(sequence).__name__} is not a sequence of symbols")
    elif not isinstance(sequence, list):
        sequence = list(sequence)
    if len(sequence) and _is_sequence(sequence[0]):
        if not all(map(_is_sequence, sequence)):
            raise ValueError("give either symbols or sequences of symbols, not a mixture")
        return [np.asarray(one) if hasattr(one, "__array__") else list(one) for one in sequence]
    return [sequence]


def joined(paths: list[Any]) -> np.ndarray:
    """A single path is not copied."""
    return np.concatenate(paths) if len(paths) > 1 else paths[0]


def _as_integers(sequence: Any) -> np.ndarray | None:
    """`None` unless it holds whole numbers of 64 bits alone."""
    if isinstance(sequence, np.ndarray):
        whole = sequence.ndim == 1 and sequence.dtype.kind in "iu" and sequence.dtype != np.uint64
        return sequence if whole else None
    with contextlib.suppress(TypeError, OverflowError):
        if not sequence or not isinstance(sequence[0], bool | enum.Enum):
            return np.asarray(array.array("q", sequence))  # NumPy would round floats
    return None


def _pieces(path: np.ndarray) -> list[slice]:
    """NumPy widens indices before it uses them, which is cheap only for what fits in the cache."""
    return [slice(start, start + _PIECE) for start in range(0, len(path), _PIECE)]


def looked_up(table: np.ndarray, path: np.ndarray) -> np.ndarray:
    """`table[path]`, for a path that is within it."""
    found = np.empty(len(path), table.dtype)
    for piece in _pieces(path):
        table.take(path[piece], out=found[piece], mode="clip")
    return found


def _visited(path: np.ndarray, states: int) -> np.ndarray:
    seen = np.zeros(states, bool)
    for piece in _pieces(path):
        seen[path[piece].astype(np.intp)] = True
        if seen.all():
            break
    return seen


def _encode_integers(sequences: list[Any]) -> tuple[list[int], list[np.ndarray]]:
    every = joined(sequences)
    if every.min(initial=0) >= 0 and (most := int(every.max(initial=0))) < MAX_STATES:
        seen = _visited(every, most + 1)
        symbols = np.flatnonzero(seen)
        # A copy either way, since results are made from it after the caller may have changed it.
        numbers = np.cumsum(seen, dtype=np.int32) - 1
        codes = every.astype(np.int32) if seen.all() else looked_up(numbers, every)
    else:
        codes, symbols = pandas.factorize(every, sort=True)
    return symbols.tolist(), np.split(codes, np.cumsum([len(one) for one in sequences])[:-1])


def encode(sequence: Any) -> tuple[list[Any], list[np.ndarray]]:
    """The distinct symbols, sorted if they can be, and each sequence as indices into them."""
    sequences = as_sequences(sequence)
    integers = [_as_integers(one) for one in sequences]
    if all(one is not None for one in integers):
        return _encode_integers(integers)
    sequences = [one.tolist() if isinstance(one, np.ndarray) else one for one in sequences]
    try:
        symbols = list(dict.fromkeys(itertools.chain.from_iterable(sequences)))
    except TypeError as fault:
        raise ValueError(f"symbols must be hashable: {fault}") from None
    if not all(isinstance(same := x == x, bool | np.bool_) and same for x in symbols):
        raise ValueError("a symbol is NaN or missing; split the sequence there, or name the gap")
    with contextlib.suppress(TypeError):
        symbols = sorted(symbols)
    index = {symbol: i for i, symbol in enumerate(symbols)}.__getitem__
    return symbols, [np.fromiter(map(index, one), np.int32, len(one)) for one in sequences]
