"""Sparse counts of the steps between states."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import coo_array, csr_array

from jaxdrop.clustering.markov.chain import MAX_STATES
from jaxdrop.clustering.markov.products import in_threads, thread_count
from jaxdrop.clustering.markov.sequences import as_sequences, joined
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
    sources, targets = (
        joined([path[part] for path in paths]).astype(np.int32, copy=False)
        for part in (np.s_[:-1], np.s_[1:])
    )
    threads = thread_count(len(sources))
    parts = zip(np.array_split(sources, threads), np.array_split(targets, threads), strict=True)
    first, *others = in_threads(lambda steps: _counted(steps, states), list(parts))
    counts = sum(others, first)
    return with_entries(counts, counts.data.astype(int))


def _counted(steps: tuple[np.ndarray, np.ndarray], states: int) -> csr_array:
    listed = coo_array((np.ones(len(steps[0]), bool), steps), (states, states))
    # Two changes of format sort the steps in linear time. SciPy would sort each row to sum them.
    listed.has_canonical_format = True
    ordered = listed.tocsc().tocsr()
    counts = with_entries(ordered, ordered.data.astype(ordered.indptr.dtype))
    counts.sum_duplicates()
    return counts


def with_entries(matrix: csr_array, entries: np.ndarray) -> csr_array:
    """A matrix that shares the indices of this one."""
    return csr_array((entries, matrix.indices, matrix.indptr), matrix.shape)


def as_counts(counts: Any) -> csr_array:
    """A square matrix of counts, dense or sparse, as sparse floats."""
    shape = np.shape(counts)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"counts must be a square matrix, but its shape is {shape}")
    matrix = csr_array(counts if scipy.sparse.issparse(counts) else np.asarray(counts))
    matrix = with_entries(matrix, matrix.data.astype(float, copy=False))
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
