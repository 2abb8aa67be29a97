"""A sparse matrix's products, on several threads. SciPy uses one, but releases the GIL."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.sparse import coo_array, csr_array

from jaxdrop.clustering.threads import even_slices, in_threads

# SciPy takes longer on so few columns at once than on each in turn.
_FEW_COLUMNS = 4
# A matrix with an entry for so large a share of its places is multiplied as a dense one.
_DENSE = 0.5
_BINS = 16

_empty = functools.lru_cache(16)(coo_array)


def unchecked(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: Any) -> coo_array:
    """SciPy's constructor would read every index twice, and is slow even with none."""
    matrix = copy.copy(_empty(shape))
    matrix.data, matrix.coords, matrix.has_canonical_format = values, (rows, columns), False
    return matrix


def shared_csr(values: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> csr_array:
    """A square matrix. SciPy's constructor would copy a part of a larger array."""
    matrix = csr_array((len(starts) - 1,) * 2)
    matrix.data, matrix.indices, matrix.indptr = values, columns, starts
    return matrix


def _compressed(part: coo_array) -> csr_array:
    rows = np.arange(part.shape[0] + 1, dtype=part.row.dtype)
    return shared_csr(part.data, part.col, part.row.searchsorted(rows).astype(rows.dtype))


def _product(matrix: Any, columns: np.ndarray) -> np.ndarray:
    if columns.shape[1] <= _FEW_COLUMNS:
        return np.array([matrix @ column for column in columns.T]).T
    return matrix @ columns


def _summed(function: Callable[[Any], np.ndarray], parts: list[Any]) -> np.ndarray:
    return functools.reduce(operator.iadd, in_threads(function, parts))


class Entries:
    """A square matrix as a list of entries for each thread. Entries at one place add up."""

    def __init__(self, parts: list[coo_array], *, by_rows: bool = False) -> None:
        self.parts, self.size, self.by_rows = parts, parts[0].shape[0], by_rows

    @classmethod
    def of(cls, matrix: csr_array) -> "Entries":
        whole = matrix.tocoo(copy=False)
        parts = [(whole.data[x], whole.row[x], whole.col[x]) for x in even_slices(whole.nnz)]
        return cls([unchecked(*part, whole.shape) for part in parts], by_rows=True)

    def __len__(self) -> int:
        return sum(len(part.data) for part in self.parts)

    @functools.cached_property
    def transposed(self) -> "Entries":
        return Entries([unchecked(x.data, x.col, x.row, x.shape) for x in self.parts])

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Entries":
        """With `function` of the entries that are stored."""
        parts = in_threads(lambda x: unchecked(function(x.data), x.row, x.col, x.shape), self.parts)
        return Entries(parts, by_rows=self.by_rows)

    @functools.cached_property
    def _factors(self) -> list[Any]:
        """Listed by rows, each sum would wait in memory for the last: four times CSR's time."""
        return list(map(_compressed, self.parts)) if self.by_rows else self.parts

    @functools.cached_property
    def _dense(self) -> Float[np.ndarray, "size size"]:
        return _summed(coo_array.toarray, self.parts)

    def times(self, columns: Float[np.ndarray, "size count"]) -> Float[np.ndarray, "size count"]:
        """The product is taken in the entries' dtype."""
        columns = columns.astype(self.parts[0].dtype)
        if len(self) >= _DENSE * self.size**2:
            return (self._dense @ columns).astype(float)
        return _summed(lambda part: _product(part, columns), self._factors).astype(float)

    def by_group(
        self, group_of: Callable[[np.ndarray], np.ndarray], groups: int
    ) -> Float[np.ndarray, "size groups"]:
        """Each row's sum over each group of columns: one pass, however many groups there are."""
        shape = self.size, groups
        return _summed(
            lambda x: unchecked(x.data, x.row, group_of(x.col), shape).toarray(), self.parts
        )

    @functools.cached_property
    def binned(self) -> Float[np.ndarray, "size bins"]:
        """Each row's sums over a few arbitrary groups. They bound the entries within them."""
        return self.by_group(lambda states: states & (_BINS - 1), _BINS)

    @functools.cached_property
    def totals(self) -> Float[np.ndarray, " size"]:
        return np.einsum("ij->i", self.binned).astype(float)
