"""The model: `P[x, y] = q[z[x], z[y]] / s[z[y]]`, for labels `z` and cluster sizes `s`."""

from typing import Any

import equinox as eqx
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from jaxdrop.clustering.labels import as_labels
from jaxdrop.numerics.checks import as_count

MAX_DENSE_STATES = 2**13
MAX_STATES = 2**24


def check_dense(what: str, rows: int) -> None:
    if rows > MAX_DENSE_STATES:
        raise ValueError(f"{what} is dense, and limited to {MAX_DENSE_STATES:,} rows, not {rows:,}")


class BlockChain(eqx.Module):
    """A block Markov chain, from `block_chain`, `fit_chain` or `perturb`.

    Attributes:
        transitions: `q`, a row for each history of clusters, the oldest as the leading digit.
        stationary: the law of the history from which a path starts.
        labels: each state's cluster.
    """

    transitions: Any
    stationary: Any
    labels: Any

    @property
    def states(self) -> int:
        return self.labels.shape[-1]

    @property
    def clusters(self) -> int:
        return self.transitions.shape[-1]

    @property
    def order(self) -> int:
        """How many past clusters the next one depends on."""
        histories = self.transitions.shape[-2]
        return 0 if histories == 1 else round(np.log(histories) / np.log(self.clusters))

    @property
    def sizes(self) -> Int[np.ndarray, " clusters"]:
        return np.bincount(self.labels, minlength=self.clusters)

    def first_order(self) -> tuple[Float[np.ndarray, "k k"], Float[np.ndarray, " k"]]:
        """`q` as a square matrix, and the stationary law `pi` of the clusters."""
        if self.order > 1:
            raise ValueError(f"this needs a chain of order 0 or 1, not {self.order}")
        q = np.asarray(self.transitions, float)
        if self.order == 0:
            return np.tile(q, (self.clusters, 1)), q[0]
        return q, np.asarray(self.stationary, float)

    def state_law(self) -> Float[np.ndarray, " states"]:
        """The stationary law of the states: `pi[z[x]] / s[z[x]]`."""
        return self.first_order()[1][self.labels] / self.sizes[self.labels]

    def transition_matrix(self) -> Float[np.ndarray, "states states"]:
        """`P` as an array."""
        check_dense("a transition matrix", self.states)
        return self.first_order()[0][np.ix_(self.labels, self.labels)] / self.sizes[self.labels]

    def transition_operator(self) -> LinearOperator:
        """`P`, with no n x n array."""
        return self._blocks(self.first_order()[0])

    def expected_counts(self, steps: int) -> LinearOperator:
        """`N = steps diag(state_law) P`, the mean of a path's counts, with no n x n array."""
        q, pi = self.first_order()
        return self._blocks(steps * (pi / np.maximum(self.sizes, 1))[:, None] * q)

    def _blocks(self, table: np.ndarray) -> LinearOperator:
        entries = np.ones(self.states), (np.arange(self.states), self.labels)
        members = aslinearoperator(scipy.sparse.csr_array(entries, (self.states, self.clusters)))
        return members @ aslinearoperator(table / np.maximum(self.sizes, 1)) @ members.T


def _check_one_closed_class(moves: Float[np.ndarray, "histories histories"]) -> None:
    before, after = np.nonzero(moves)
    count, classes = connected_components(scipy.sparse.csr_array(moves), connection="strong")
    closed = count - len(set(classes[before[classes[before] != classes[after]]]))
    if closed > 1:
        raise ValueError(
            f"the chain has {closed} closed classes, so no single stationary law to start from"
        )


def stationary_law(q: Float[np.ndarray, "histories clusters"]) -> Float[np.ndarray, " histories"]:
    (histories, clusters), (before, step) = q.shape, np.nonzero(q)
    moves = np.zeros((histories, histories))
    np.add.at(moves, (before, (before * clusters + step) % histories), q[before, step])
    if not q.all():
        _check_one_closed_class(moves)
    law = np.linalg.solve(np.eye(histories) - moves.T + 1, np.ones(histories)).clip(0)
    return law / law.sum()


def _labels_from_ratios(states: int, ratios: Any, clusters: int) -> Int[np.ndarray, " states"]:
    shares = np.full(clusters, 1 / clusters) if ratios is None else np.asarray(ratios, float)
    if shares.shape != (clusters,) or not (shares > 0).all() or not np.isclose(shares.sum(), 1):
        raise ValueError(f"ratios must be {clusters} positive numbers that sum to 1")
    sizes = np.floor(states * shares * (1 + 1e-12)).astype(int)  # 100 * 0.29 is under 29
    sizes[0] = states - sizes[1:].sum()
    return np.repeat(np.arange(clusters), sizes)


def as_stochastic(name: str, rows: Any) -> Float[np.ndarray, "rows columns"]:
    matrix = np.atleast_2d(np.asarray(rows, float))
    if matrix.ndim != 2 or not matrix.size or not (matrix >= 0).all():
        raise ValueError(f"{name} must be a matrix of probabilities")
    sums = matrix.sum(axis=1)
    if (wrong := np.abs(sums - 1) > 1e-5).any():
        raise ValueError(f"row {wrong.argmax()} of {name} sums to {sums[wrong][0]:g}, not 1")
    return matrix / sums[:, None]


def block_chain(
    transitions: Any, *, states: int | None = None, ratios: Any = None, labels: Any = None
) -> BlockChain:
    """A chain on `states` states in clusters of the given `ratios`, or with the given `labels`.

    `transitions` has `K^r` rows of `K` probabilities for order `r`; one row makes the steps
    independent. Cluster `k > 0` has `floor(states * ratios[k])` states, and cluster 0 the rest.

    >>> block_chain([[0.6, 0.4], [0.4, 0.6]], states=5).labels
    array([0, 0, 0, 1, 1])
    """
    q = as_stochastic("transitions", transitions)
    histories, clusters = q.shape
    if histories not in [clusters**order for order in range(histories.bit_length())]:
        raise ValueError(f"transitions has {clusters} columns, so it needs {clusters}^order rows")
    check_dense("transitions", histories)
    if (states is None) == (labels is None) or (labels is not None and ratios is not None):
        raise ValueError("give either states, with ratios if you like, or labels")
    if labels is None:
        labels = _labels_from_ratios(as_count("states", states, most=MAX_STATES), ratios, clusters)
    labels = as_labels(labels)
    if not np.array_equal(np.unique(labels), np.arange(clusters)):
        raise ValueError(f"each of the {clusters} clusters needs a state, and each state a cluster")
    return BlockChain(q, stationary_law(q), labels)
