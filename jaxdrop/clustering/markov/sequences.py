"""Users' sequences of symbols, as paths of whole numbers."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from jaxdrop.clustering.markov.chain import MAX_STATES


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
    else:
        sequence = list(sequence)
    if len(sequence) and _is_sequence(sequence[0]):
        if not all(map(_is_sequence, sequence)):
            raise ValueError("give either symbols or sequences of symbols, not a mixture")
        return [np.asarray(one) if hasattr(one, "__array__") else list(one) for one in sequence]
    return [sequence]


def _small_integers(sequence: Any) -> bool:
    whole = isinstance(sequence, np.ndarray) and sequence.dtype.kind in "iu" and sequence.ndim == 1
    return bool(whole and sequence.size and sequence.min() >= 0 and sequence.max() < MAX_STATES)


def encode(sequence: Any) -> tuple[list[Any], list[np.ndarray]]:
    """The distinct symbols, sorted if they can be, and each sequence as indices into them."""
    sequences = as_sequences(sequence)
    if all(map(_small_integers, sequences)):
        seen = np.bincount(np.concatenate(sequences, dtype=np.intp, casting="unsafe")) > 0
        ranks = np.cumsum(seen, dtype=np.int32) - 1
        return np.flatnonzero(seen).tolist(), [ranks[one] for one in sequences]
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
