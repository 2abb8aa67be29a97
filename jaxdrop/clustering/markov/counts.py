"""Sparse counts of the steps between states."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import coo_array, csr_array, get_index_dtype

from jaxdrop.clustering.markov.chain import MAX_STATES
from jaxdrop.clustering.markov.products import Entries, shared_csr, unchecked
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
    return as_sparse(steps_of(paths, states))


def steps_of(paths: list[np.ndarray], states: int) -> Entries:
    """An entry of one for each step, in paths that are known to be valid."""
    paths = [path.astype(np.int32, copy=False) for path in paths]
    sources, targets = (joined([path[end] for path in paths]) for end in (np.s_[:-1], np.s_[1:]))
    parts = [(sources[own], targets[own]) for own in even_slices(len(sources))]
    ones = np.ones(max(len(rows) for rows, _ in parts), np.float32)
    return Entries([unchecked(ones[: len(x)], x, y, (states, states)) for x, y in parts])


def _by_rows(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int) -> csr_array:
    matrix = unchecked(values, rows, columns, (size, size))
    matrix.has_canonical_format = True  # or SciPy would sort each row to sum its repeats
    return matrix.tocsr()


def counted(steps: Entries) -> Entries:
    """With one entry for each pair of states. No row is sorted, which would take longer."""
    ones = np.ones(max(part.nnz for part in steps.parts), get_index_dtype(maxval=len(steps)))

    def listed(part: coo_array) -> csr_array:
        return _by_rows(ones[: part.nnz], part.row, part.col, steps.size)

    def summed(rows: tuple[int, int]) -> coo_array:
        """A sum of matrices also adds up the repeats in each."""
        first, *others = (_only_rows(matrix, *rows) for matrix in lists)
        return sum(others or [csr_array(first.shape, dtype=first.dtype)], first).tocoo(copy=False)

    lists = in_threads(listed, steps.parts)
    starts = np.sum([matrix.indptr for matrix in lists], axis=0)
    cuts = np.searchsorted(starts, [own.start for own in even_slices(len(steps))]).tolist()
    return Entries(in_threads(summed, list(itertools.pairwise([*cuts, steps.size]))), by_rows=True)


def _only_rows(matrix: csr_array, low: int, high: int) -> csr_array:
    """The other rows are zero."""
    first, last = matrix.indptr[[low, high]]
    starts = matrix.indptr.clip(first, last) - first
    return shared_csr(matrix.data[first:last], matrix.indices[first:last], starts)


def as_sparse(steps: Entries) -> csr_array:
    """The counts, in SciPy's canonical form."""
    whole = get_index_dtype(maxval=len(steps))

    def in_order(part: coo_array) -> csr_array:
        """Two changes of format sort the rows in linear time."""
        matrix = _by_rows(np.ones(part.nnz, whole), part.col, part.row, steps.size).tocsc()
        matrix.sum_duplicates()
        return matrix.T

    matrix = functools.reduce(operator.add, in_threads(in_order, steps.parts))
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
