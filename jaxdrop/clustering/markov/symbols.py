"""From sequences of any symbols to their clusters, in one call."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jaxdrop.clustering.labels import renumbered
from jaxdrop.clustering.markov.chain import MAX_STATES, BlockChain
from jaxdrop.clustering.markov.counts import as_sparse, steps_of
from jaxdrop.clustering.markov.estimation import fitted
from jaxdrop.clustering.markov.recovery import recover
from jaxdrop.clustering.markov.sequences import encode, looked_up
from jaxdrop.numerics.checks import as_count


@dataclasses.dataclass(frozen=True, repr=False)
class Clustering:
    """The clusters of a sequence's symbols.

    Attributes:
        labels: each symbol's cluster. Its order is that of the states of `chain` and `counts`.
        chain: the fitted chain.
        seen_once: the symbols whose labels rest on a single visit.
        emptied: how many of the clusters asked for ended with no symbol.
        stable: whether the last round of improvement moved nothing.
    """

    labels: dict[Hashable, int]
    chain: BlockChain
    seen_once: list[Hashable]
    emptied: int
    stable: bool
    _states: list[np.ndarray]

    @functools.cached_property
    def paths(self) -> list[np.ndarray]:
        """Each sequence as clusters, ready for `select_order`."""
        compact = self.chain.labels.astype(np.int16)
        return [looked_up(compact, path) for path in self._states]

    @functools.cached_property
    def counts(self) -> csr_array:
        """The steps between symbols."""
        return as_sparse(steps_of(self._states, len(self.labels)))

    @property
    def members(self) -> list[list[Hashable]]:
        """Each cluster's symbols, the most visited first."""
        symbols, visits = list(self.labels), self.counts.sum(axis=0) + self.counts.sum(axis=1)
        order = np.lexsort((-visits, self.chain.labels))
        parts = np.split(order, np.cumsum(self.chain.sizes)[:-1])
        return [[symbols[state] for state in part] for part in parts]

    def __repr__(self) -> str:
        return f"Clustering({len(self.labels)} symbols, sizes {self.chain.sizes.tolist()})"


def _check_length(paths: list[np.ndarray], visits: np.ndarray, clusters: int) -> None:
    steps, repeated = sum(len(path[1:]) for path in paths), int((visits > 1).sum())
    if steps <= clusters**2 or repeated < clusters:
        raise ValueError(
            f"the sequence is too short for {clusters} clusters, which need over {clusters**2:,} "
            f"steps and {clusters} symbols that repeat; it has {steps:,} steps and "
            f"{len(visits):,} distinct symbols, of which {repeated:,} repeat"
        )


def cluster(
    sequence: Any, clusters: int, *, robust: bool = True, rounds: int = 10, seed: int = 0
) -> Clustering:
    """Group the symbols that come after, and lead to, the same groups.

    Args:
        sequence: hashable symbols; or several sequences, as lists or arrays. No step is counted
            from the end of one to the start of the next.
        robust: allow for symbols of very different frequency. `False` is the published method.
        rounds: the most rounds of improvement after the spectral step.
        seed: of k-means.

    >>> cluster("banana bandana cabana".replace(" ", ""), clusters=2).labels["a"]
    0
    """
    clusters = as_count("clusters", clusters)
    symbols, paths = encode(sequence)
    steps = steps_of(paths, as_count("states", len(symbols), 0, MAX_STATES))
    ends = np.array([path[-1] for path in paths if len(path)], int)
    visits = steps.totals + np.bincount(ends, minlength=len(symbols))
    _check_length(paths, visits, clusters)
    _, found, between = recover(steps, clusters, robust, rounds, seed)
    order = list(dict.fromkeys(found.labels.tolist()))
    chain = fitted(between[np.ix_(order, order)], renumbered(found.labels))
    return Clustering(
        labels=dict(zip(symbols, chain.labels.tolist(), strict=True)),
        chain=chain,
        seen_once=[symbols[state] for state in np.flatnonzero(visits == 1)],
        emptied=clusters - chain.clusters,
        stable=found.stable,
        _states=paths,
    )
