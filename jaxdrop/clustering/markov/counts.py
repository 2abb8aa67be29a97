"""Sparse counts of the steps between states."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import coo_array, csr_array, get_index_dtype

from jaxdrop.clustering.markov.chain import MAX_STATES
from jaxdrop.clustering.markov.products import RowBlocks, even_ranges, row_block
from jaxdrop.clustering.markov.sequences import as_sequences, joined
from jaxdrop.clustering.threads import even_slices, in_threads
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
    return as_sparse(count_steps(paths, states))


def count_steps(paths: list[np.ndarray], states: int) -> RowBlocks:
    """The counts of paths that are known to be valid. No row is sorted, which would take longer."""
    ends = [joined([path[part] for path in paths]) for part in (np.s_[:-1], np.s_[1:])]
    steps, shape = len(ends[0]), (states, states)

    def listed(part: slice) -> csr_array:
        pairs = tuple(end[part].astype(np.int32, copy=False) for end in ends)
        matrix = coo_array((np.ones(len(pairs[0]), get_index_dtype(maxval=steps)), pairs), shape)
        matrix.has_canonical_format = True  # or SciPy would sort each row to sum its repeats
        return matrix.tocsr()

    def summed(rows: tuple[int, int]) -> csr_array:
        """A sum of matrices also adds up the repeats in each."""
        first, *others = (row_block(matrix, *rows) for matrix in lists)
        return sum(others or [csr_array(first.shape, dtype=first.dtype)], first)

    lists = in_threads(listed, even_slices(steps))
    starts = np.sum([matrix.indptr for matrix in lists], axis=0)
    return RowBlocks(in_threads(summed, even_ranges(starts)))


def as_sparse(counts: RowBlocks) -> csr_array:
    matrix = counts.joined()
    matrix.data = matrix.data.astype(int)
    return matrix


def as_counts(counts: Any) -> csr_array:
    """A square matrix of counts, dense or sparse, as sparse floats."""
    shape = np.shape(counts)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"counts must be a square matrix, but its shape is {shape}")
    matrix = csr_array(counts if scipy.sparse.issparse(counts) else np.asarray(counts))
    entries = matrix.data.astype(float, copy=False)
    matrix = csr_array((entries, matrix.indices, matrix.indptr), matrix.shape)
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
