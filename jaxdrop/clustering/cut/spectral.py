"""Three classical objectives, and their spectral solvers."""

import warnings
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator, eigsh, lobpcg

from jaxdrop.clustering.cut.graph import Graph, as_graph, with_isolated
from jaxdrop.clustering.cut.model import Counts
from jaxdrop.clustering.cut.scoring import count
from jaxdrop.clustering.labels import k_means, renumbered
from jaxdrop.numerics.checks import as_choice, as_count
from jaxdrop.numerics.status import Status, StatusError

_DENSE_NODES = 500
_MAX_ITERATIONS = 1000


def _counts(graph: Any, labels: Any) -> Counts:
    graph = as_graph(graph)
    labels = graph.checked_labels(labels)
    return count(graph, labels, int(labels.max()) + 1)


def modularity(graph: Any, labels: Any) -> float:
    """`sum_c [N_c / m - (D_c / 2m)^2]`, for `m` links, `N_c` inside `c`, and degrees `D_c`.

    >>> modularity(jnp.kron(jnp.eye(2), 1 - jnp.eye(3)), [0, 0, 0, 1, 1, 1])
    0.5
    """
    _, volumes, inner = _counts(graph, labels)
    return float((2 * inner / volumes.sum() - (volumes / volumes.sum()) ** 2).sum())


def ratio_cut(graph: Any, labels: Any) -> float:
    """Half the sum over groups of the links that leave one, over its nodes.

    >>> ratio_cut(1 - jnp.eye(4), [0, 0, 1, 1])
    2.0
    """
    sizes, volumes, inner = _counts(graph, labels)
    return float(((volumes - 2 * inner) / np.maximum(sizes, 1)).sum() / 2)


def normalised_cut(graph: Any, labels: Any) -> float:
    """Half the sum over groups of the links that leave one, over its degrees.

    >>> round(normalised_cut(1 - jnp.eye(4), [0, 0, 1, 1]), 3)
    0.667
    """
    _, volumes, inner = _counts(graph, labels)
    return float(((volumes - 2 * inner) / np.maximum(volumes, 1)).sum() / 2)


def lowest_modes(graph: Graph, groups: int, normalised: bool) -> tuple[np.ndarray, bool]:
    """The lowest solutions of `L v = lambda v`, or `lambda diag(d) v`, and whether they settled."""
    degrees = np.maximum(graph.degrees, 1)
    scales = scipy.sparse.diags_array(degrees**-0.5 if normalised else np.ones(graph.size))
    laplacian = scales @ (scipy.sparse.diags_array(graph.degrees) - graph.adjacency) @ scales
    if graph.size <= max(_DENSE_NODES, 10 * groups):
        vectors = scipy.linalg.eigh(laplacian.toarray(), subset_by_index=(0, groups - 1))[1]
        return scales @ vectors, True
    # A block method, since each component of the graph repeats the eigenvalue zero.
    diagonal = degrees * scales.diagonal() ** 2
    start = np.random.default_rng(0).standard_normal((graph.size, groups))
    tolerance, inverse = 1e-6 * np.median(diagonal), scipy.sparse.diags_array(1 / diagonal)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        values, vectors = lobpcg(
            laplacian, start, M=inverse, tol=tolerance, maxiter=_MAX_ITERATIONS, largest=False
        )
    residuals = np.linalg.norm(laplacian @ vectors - vectors * values, axis=0)
    return scales @ vectors, bool(residuals.max() <= 100 * tolerance)


def _modularity_signs(graph: Graph) -> np.ndarray:
    column = aslinearoperator(graph.degrees[:, None] / (2 * graph.links) ** 0.5)
    operator = aslinearoperator(graph.adjacency) - column @ column.T
    if graph.size <= _DENSE_NODES:
        return np.linalg.eigh(operator @ np.eye(graph.size))[1][:, -1] > 0
    start = np.random.default_rng(0).standard_normal(graph.size)
    return eigsh(operator, 1, which="LA", v0=start)[1][:, 0] > 0


def spectral_cut(
    graph: Any, groups: int = 2, *, method: str = "normalised", restarts: int = 10, seed: int = 0
) -> np.ndarray:
    """Each node's group by the relaxation of `modularity`, or of the `ratio` or `normalised` cut.

    The first takes the signs of the top eigenvector of `A - d d' / 2m`, so it makes two groups.
    The others run k-means on the lowest eigenvectors of the Laplacian. Isolated nodes join the
    largest group.

    >>> spectral_cut(jnp.kron(jnp.eye(2), 1 - jnp.eye(3)), method="modularity")
    array([0, 0, 0, 1, 1, 1])
    """
    method = as_choice("method", method, ("modularity", "ratio", "normalised"))
    graph = as_graph(graph)
    graph, kept = graph.without_isolated(groups := graph.checked_groups(groups))
    if method == "modularity":
        if groups != 2:
            raise ValueError(f"the modularity method makes two groups, not {groups}")
        return with_isolated(renumbered(_modularity_signs(graph)), kept)
    modes, settled = lowest_modes(graph, groups, method == "normalised")
    if not settled:
        raise StatusError(Status.UNRESOLVED)
    return with_isolated(k_means(modes, groups, seed, as_count("restarts", restarts)), kept)
