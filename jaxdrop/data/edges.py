"""A graph as a file lists it, before its links are added up."""

import enum
from typing import Any, NamedTuple

import numpy as np

from jaxdrop.data.dataset import check_size


class GraphLayout(enum.StrEnum):
    """What the rows of a text table are, where the file does not say."""

    EDGES = "edges"
    INDEXED = "indexed"
    BIPARTITE = "bipartite"
    MATRIX = "matrix"


def layout_option(layout: GraphLayout) -> str:
    return f"--layout {layout} (in Python, layout='{layout}')"


class Edges(NamedTuple):
    """Each link runs from a node in `first` to one in `second`, both indices into `nodes`."""

    nodes: list[str]
    first: np.ndarray
    second: np.ndarray
    weights: np.ndarray
    directed: bool = False


def numbered(count: int) -> list[str]:
    return list(map(str, range(1, count + 1)))


def from_matrix(matrix: np.ndarray, nodes: list[str]) -> Edges:
    """An entry on the diagonal counts loops, as NetworkX writes it."""
    check_size(*matrix.shape)
    first, second = np.nonzero(matrix)
    directed = not np.array_equal(matrix, matrix.T, equal_nan=True)
    return Edges(nodes, first, second, matrix[first, second].astype(float), directed)


def from_links(nodes: dict[Any, str], links: list[tuple[Any, Any, Any]], directed: bool) -> Edges:
    """`nodes` maps the identifiers that `links` use to names."""
    index = {node: i for i, node in enumerate(nodes)}
    try:
        ends = np.array([(index[a], index[b]) for a, b, _ in links], int).reshape(-1, 2)
    except KeyError as fault:
        raise ValueError(f"a link ends at {fault}, which is not among the nodes") from None
    weights = np.array([weight for *_, weight in links], float)
    return Edges(list(nodes.values()), ends[:, 0], ends[:, 1], weights, directed)
