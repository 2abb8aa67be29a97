"""A map of partitions in the plane, with an objective as its height."""

__lazy_modules__ = ["scipy.spatial", "sklearn.manifold"]

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jaxtyping import PRNGKeyArray
from scipy.spatial import KDTree, distance
from sklearn.manifold import smacof

from jaxdrop.clustering.cut.graph import as_graph
from jaxdrop.clustering.cut.spectral import spectral_cut
from jaxdrop.clustering.labels import as_labels, renumbered, variation_of_information
from jaxdrop.numerics.checks import as_count, as_scalar

MAX_PARTITIONS, MAX_RESOLUTION = 2000, 256


@dataclasses.dataclass(frozen=True)
class Landscape:
    """`partitions` lie at `points` with heights `values`; `grid[i, j]` is at `(x[j], y[i])`."""

    partitions: np.ndarray
    points: np.ndarray
    values: np.ndarray
    x: np.ndarray
    y: np.ndarray
    grid: np.ndarray


def _generator(key: PRNGKeyArray) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))


def _distinct(partitions: Any) -> np.ndarray:
    rows = {row.tobytes(): row for row in partitions}.values()
    return np.unique([renumbered(as_labels(row)) for row in rows], axis=0)


def _sibson(points: np.ndarray, values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each cell spreads its nearest sample's value over the disc that reaches that sample."""

    cells = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    radii, nearest = KDTree(points).query(cells)
    discs = (distance.cdist(row, cells) <= radii for row in np.split(cells, len(y)))
    return np.array([covering @ values[nearest] / covering.sum(axis=1) for covering in discs])


def landscape(
    key: PRNGKeyArray,
    partitions: Any,
    objective: Callable[[np.ndarray], Any],
    *,
    count: int = 300,
    resolution: int = 64,
) -> Landscape:
    """Up to `count` distinct `partitions`, and half as many mixtures of two, placed by metric MDS.

    Distances are variations of information. `objective` maps labels to a number. The last axis of
    `partitions` runs over the nodes.

    >>> partitions = [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1]]
    >>> landscape(key, partitions, lambda labels: labels.sum(), resolution=8).grid.shape
    (8, 8)
    """

    count = as_count("count", count, 2, most=MAX_PARTITIONS)
    resolution = as_count("resolution", resolution, 2, most=MAX_RESOLUTION)
    random, given = _generator(key), np.asarray(partitions)
    pool = _distinct(given.reshape(-1, given.shape[-1]))
    if len(pool) < 2:
        raise ValueError("a landscape needs at least two distinct partitions")
    pool = random.permutation(pool)[:count]
    first = random.integers(len(pool), size=len(pool) // 2)
    second = (first + random.integers(1, len(pool), len(first))) % len(pool)
    halves = random.permuted(np.tile(np.arange(pool.shape[1]) % 2 == 0, (len(first), 1)), axis=1)
    pool = _distinct(np.vstack([pool, np.where(halves, pool[first], pool[second])]))

    values = np.array([objective(labels) for labels in pool], float)
    distances = variation_of_information(pool)
    squares = distances**2 - (distances**2).mean(axis=0)
    spreads, axes = np.linalg.eigh(squares.mean(axis=1, keepdims=True) - squares)
    classical = axes[:, -2:] * np.sqrt(spreads[-2:].clip(0) / 2)
    points = smacof(distances, init=classical, n_init=1, normalized_stress=False)[0]
    middle, reach = (points.max(0) + points.min(0)) / 2, 0.55 * np.ptp(points, axis=0).max()
    x, y = middle[:, None] + reach * np.linspace(-1, 1, resolution)
    return Landscape(pool, points, values, x, y, _sibson(points, values, x, y))


def perturbed_cuts(
    key: PRNGKeyArray,
    graph: Any,
    groups: int = 2,
    *,
    method: str = "normalised",
    runs: int = 200,
    share: int | float = 0.01,
) -> np.ndarray:
    """Samples for a spectral method: its cuts after moving a `share` of the links at random.

    >>> perturbed_cuts(key, jnp.kron(jnp.eye(2), 1 - jnp.eye(4)), runs=3).shape
    (3, 8)
    """
    graph, random = as_graph(graph), _generator(key)
    links = scipy.sparse.triu(graph.adjacency, 1, "coo")
    loops = scipy.sparse.diags_array(graph.adjacency.diagonal())
    moved = int(np.ceil(as_scalar("share", share, 0, 1, "[]") * links.nnz))
    cuts = []
    for _ in range(as_count("runs", runs)):
        ends, chosen = np.array(links.coords), random.choice(links.nnz, moved, replace=False)
        ends[0, chosen] = random.integers(graph.size, size=moved)
        ends[1, chosen] = (ends[0, chosen] + random.integers(1, graph.size, moved)) % graph.size
        half = scipy.sparse.coo_array((links.data, tuple(ends)), links.shape)
        cuts.append(spectral_cut(half + half.T + loops, groups, method=method))
    return np.array(cuts)
