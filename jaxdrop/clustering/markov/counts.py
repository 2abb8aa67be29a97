"""Sparse counts of the steps between states."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from jaxdrop.clustering.markov.chain import MAX_STATES
from jaxdrop.clustering.markov.sequences import as_sequences
from jaxdrop.numerics.checks import as_count


def count_transitions(paths: Any, *, states: int | None = None) -> csr_array:
    """`counts[x, y]`, the number of steps from `x` to `y`, within one path or each of several.

    >>> count_transitions([[0, 1, 1], [0, 1]]).toarray()
    array([[0, 2],
           [0, 1]])
    """
    paths = [path for path in map(np.asarray, as_sequences(paths)) if path.size]
    if not paths or any(p.ndim != 1 or p.dtype.kind not in "iu" or p.min() < 0 for p in paths):
        raise ValueError("a path must hold states numbered from 0; `cluster` takes any symbols")
    seen = int(max(path.max() for path in paths)) + 1
    states = as_count("states", seen if states is None else states, seen, MAX_STATES)
    # Sorting one array of codes is several times faster than SciPy's sum of duplicates.
    dtype = np.uint32 if states < 2**16 else np.int64
    steps = np.concatenate([p[:-1].astype(dtype) * states + p[1:].astype(dtype) for p in paths])
    codes, times = np.unique(steps, return_counts=True)
    starts = np.searchsorted(codes, np.arange(states + 1, dtype=dtype) * states)
    columns = (codes % states).astype(np.int32)
    return csr_array((times, columns, starts.astype(np.int32)), (states, states))


def as_counts(counts: Any) -> csr_array:
    """A square matrix of counts, dense or sparse, as sparse floats."""
    shape = np.shape(counts)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"counts must be a square matrix, but its shape is {shape}")
    matrix = csr_array(counts if scipy.sparse.issparse(counts) else np.asarray(counts), dtype=float)
    if not (matrix.data.min(initial=0) >= 0 and 0 < matrix.data.sum() < np.inf):
        raise ValueError("counts must be finite and not negative, and hold at least one step")
    return matrix


def trim(counts: Any) -> csr_array:
    """Zero the rows and columns of the `floor(n exp(-steps/n))` most visited states.

    >>> trim([[0, 1, 0], [0, 1, 0], [1, 0, 0]]).toarray()
    array([[0., 0., 0.],
           [0., 0., 0.],
           [1., 0., 0.]])
    """
    matrix = as_counts(counts)
    visits = matrix.sum(axis=0)
    if not (trimmed := math.floor(len(visits) * math.exp(-visits.sum() / len(visits)))):
        return matrix
    kept = np.ones(len(visits))
    kept[np.argsort(-visits, kind="stable")[:trimmed]] = 0
    mask = scipy.sparse.diags_array(kept)
    return csr_array(mask @ matrix @ mask)
