"""A sparse matrix's products, on several threads. SciPy uses one, but releases the GIL."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csc_array, csr_array

from jaxdrop.clustering.threads import even_slices, in_threads

# On a large matrix, SciPy takes longer on so few columns at once than on each in turn.
_FEW_COLUMNS, _MANY_ENTRIES = 4, 2**15


def _sharing(kind: Any, shape: tuple[int, int], *parts: np.ndarray) -> Any:
    """SciPy's constructor would copy a part of a larger array, and so would its transpose."""
    matrix = kind(shape)
    matrix.data, matrix.indices, matrix.indptr = parts
    return matrix


def row_block(matrix: csr_array, low: int, high: int) -> csr_array:
    """These rows, without a copy."""
    if high - low == matrix.shape[0]:
        return matrix
    starts = matrix.indptr[low : high + 1]
    own, shape = slice(starts[0], starts[-1]), (high - low, matrix.shape[1])
    return _sharing(csr_array, shape, matrix.data[own], matrix.indices[own], starts - starts[0])


def even_ranges(starts: np.ndarray) -> list[tuple[int, int]]:
    """For each thread some rows, with about as many entries. `starts` is as CSR's `indptr`."""
    cuts = np.searchsorted(starts, [x.start for x in even_slices(int(starts[-1]))[1:]]).tolist()
    return list(itertools.pairwise([0, *cuts, len(starts) - 1]))


def _product(matrix: Any, columns: np.ndarray) -> np.ndarray:
    if columns.ndim == 2 and columns.shape[1] <= _FEW_COLUMNS and len(matrix.data) > _MANY_ENTRIES:
        return np.array([matrix @ column for column in columns.T]).T
    return matrix @ columns


class RowBlocks:
    """A square matrix as one block of rows for each thread. Products have the entries' dtype."""

    def __init__(self, blocks: list[csr_array]) -> None:
        self.blocks, self.size = blocks, blocks[0].shape[1]
        self._transposes = [
            _sharing(csc_array, x.shape[::-1], x.data, x.indices, x.indptr) for x in blocks
        ]
        self._cuts = list(itertools.accumulate((x.shape[0] for x in blocks), initial=0))

    @classmethod
    def of(cls, matrix: csr_array) -> "RowBlocks":
        return cls([row_block(matrix, *rows) for rows in even_ranges(matrix.indptr)])

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "RowBlocks":
        """With `function` of the entries that are stored."""

        def of(x: csr_array) -> csr_array:
            return _sharing(csr_array, x.shape, function(x.data), x.indices, x.indptr)

        return RowBlocks(in_threads(of, self.blocks))

    def joined(self) -> csr_array:
        """A copy, in SciPy's canonical form."""
        # Two changes of format sort the rows in linear time.
        blocks = in_threads(lambda block: block.tocsc().tocsr(), self.blocks)
        return scipy.sparse.vstack(blocks, "csr") if blocks[1:] else blocks[0]

    def times(self, columns: np.ndarray) -> np.ndarray:
        columns = columns.astype(self.blocks[0].dtype)
        return np.concatenate(in_threads(lambda x: _product(x, columns), self.blocks), dtype=float)

    def transposed_times(self, columns: np.ndarray) -> np.ndarray:
        columns = columns.astype(self.blocks[0].dtype)

        def part(i: int) -> np.ndarray:
            return _product(self._transposes[i], columns[self._cuts[i] : self._cuts[i + 1]])

        return np.sum(in_threads(part, range(len(self.blocks))), 0, float)
