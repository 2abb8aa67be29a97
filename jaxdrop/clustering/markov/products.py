"""A sparse matrix's products, on several threads. SciPy uses one, but releases the GIL."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator

# A thread needs this many entries to repay its start. Memory holds back any more threads.
_LEAST_ENTRIES, _MOST_THREADS = 2**18, 4


def thread_count(entries: int) -> int:
    return max(min(entries // _LEAST_ENTRIES, os.cpu_count() or 1, _MOST_THREADS), 1)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS)


def in_threads[Result](function: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    later = [_pool(os.getpid()).submit(function, item) for item in items[1:]]
    return [function(items[0]), *(each.result() for each in later)]


class Products(LinearOperator):
    """`matrix` with other `entries`, in whose dtype the products are taken."""

    def __init__(self, matrix: csr_array, entries: np.ndarray) -> None:
        super().__init__(float, matrix.shape)
        self.entries, self.blocks, starts = entries, [], matrix.indptr
        shares = np.linspace(0, matrix.nnz, thread_count(matrix.nnz) + 1)[1:-1]
        for low, high in itertools.pairwise([0, *np.searchsorted(starts, shares), len(starts) - 1]):
            own, block = slice(starts[low], starts[high]), csr_array((high - low, matrix.shape[1]))
            # The constructor would copy a part of a larger array.
            parts = entries[own], matrix.indices[own], starts[low : high + 1] - starts[low]
            transpose = block.T
            for each in block, transpose:
                each.data, each.indices, each.indptr = parts
            self.blocks.append((slice(low, high), block, transpose))

    def _matmat(self, columns: np.ndarray) -> np.ndarray:
        columns = columns.astype(self.entries.dtype)
        return np.concatenate(in_threads(lambda x: x[1] @ columns, self.blocks), dtype=float)

    def _rmatmat(self, columns: np.ndarray) -> np.ndarray:
        columns = columns.astype(self.entries.dtype)
        return np.sum(in_threads(lambda x: x[2] @ columns[x[0]], self.blocks), 0, float)

    _matvec, _rmatvec = _matmat, _rmatmat
