"""Estimates of a chain from its counts."""

from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from jaxdrop.clustering.labels import as_labels, one_hot
from jaxdrop.clustering.markov.chain import BlockChain, block_chain, check_dense
from jaxdrop.clustering.markov.counts import as_counts
from jaxdrop.clustering.markov.products import Entries
from jaxdrop.clustering.markov.sequences import looked_up


def shares(totals: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Each row over its sum. A row of zeros stays so."""
    sums = totals.sum(axis=1, keepdims=True)
    return totals / np.where(sums > 0, sums, 1)


def fit_chain(counts: Any, labels: Any) -> BlockChain:
    """The most likely chain with these labels: `q = C / R` by rows, and `pi = R / steps`.

    `C` counts the steps between clusters, and `R` has its row sums. A cluster that is never left
    gets the overall law of the next cluster as its row, so that the chain can be simulated.

    >>> fit_chain([[0, 2, 1], [1, 0, 0], [1, 0, 0]], [0, 0, 1]).transitions
    array([[0.75, 0.25],
           [1.  , 0.  ]])
    """
    matrix = as_counts(counts)
    labels = as_labels(labels, matrix.shape[0])
    return fitted(steps_between(Entries.of(matrix), labels), labels)


def steps_to(counts: Entries, labels: np.ndarray) -> Float[np.ndarray, "states clusters"]:
    compact = labels.astype(np.int32)
    return counts.by_group(lambda states: looked_up(compact, states), int(labels.max()) + 1)


def steps_between(counts: Entries, labels: np.ndarray) -> Float[np.ndarray, "clusters clusters"]:
    check_dense("a fitted chain", clusters := int(labels.max()) + 1)
    return one_hot(labels, clusters).T @ steps_to(counts, labels)


def fitted(between: Float[np.ndarray, "clusters clusters"], labels: np.ndarray) -> BlockChain:
    leaving = between.sum(axis=1)
    rows = np.where(leaving[:, None] > 0, between, between.sum(axis=0))
    return BlockChain(shares(rows), leaving / leaving.sum(), labels)


def estimators(counts: Any, labels: Any) -> dict[str, LinearOperator]:
    """Three estimates of `P`, from the most variance to the most bias.

    `empirical` is the counts by rows, zero for a state never left; `block` is `fit_chain`'s;
    `uniform` is `1/n`.

    >>> estimators([[1, 3], [2, 2]], [0, 1])["empirical"] @ [0, 1]
    array([0.75, 0.5 ])
    """
    matrix = as_counts(counts)
    leaving = matrix.sum(axis=1)
    scales = scipy.sparse.diags_array(1 / np.where(leaving > 0, leaving, 1))
    return {
        "empirical": aslinearoperator(scales @ matrix),
        "block": fit_chain(matrix, labels).transition_operator(),
        "uniform": block_chain([1], states=len(leaving)).transition_operator(),
    }
