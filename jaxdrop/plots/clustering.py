"""Clusters of a sequence, and partitions of a graph."""

from typing import Any

import numpy as np
import scipy.sparse
from matplotlib.axes import Axes

from jaxdrop.clustering.cut import Landscape, Samples
from jaxdrop.clustering.labels import as_labels
from jaxdrop.clustering.markov import FitSpectra
from jaxdrop.plots.axes import given_or_new, logarithmic

_MOST_PIXELS, _MOST_CHAINS, _MOST_RECORDS = 400, 15, 200


def plot_sorted_matrix(matrix: Any, labels: Any, ax: Axes | None = None) -> Axes:
    """An adjacency or a matrix of counts, ordered by group and then by degree."""
    entries = scipy.sparse.coo_array(matrix)
    size = entries.shape[0]
    labels = as_labels(list(labels.values()) if isinstance(labels, dict) else labels, size)
    ax, pixels = given_or_new(ax), min(size, _MOST_PIXELS)
    places = np.argsort(np.lexsort((-entries.sum(axis=1), labels))) * pixels // size
    cells = scipy.sparse.coo_array((1.0 * entries.data, tuple(places[[*entries.coords],])))
    cells.resize(pixels, pixels)
    ax.imshow(np.log1p(cells.toarray()), cmap="Greys", extent=(0, size, size, 0))
    for edge in np.cumsum(np.bincount(labels))[:-1].tolist():
        ax.axhline(edge, color="C3", linewidth=0.8)
        ax.axvline(edge, color="C3", linewidth=0.8)
    return ax


def plot_fit_spectra(spectra: FitSpectra, ax: Axes | None = None) -> Axes:
    """The singular values of the counts, of the fitted chain's and of their difference."""
    ax = given_or_new(ax)
    for name, values in spectra._asdict().items():
        ax.plot(np.arange(1, len(values) + 1), values, "o-", label=name)
    ax.set(xlabel="rank", ylabel="singular value")
    ax.legend(frameon=False)
    return ax


def plot_landscape(landscape: Landscape, ax: Axes | None = None) -> Axes:
    """The interpolated objective, each partition as a dot, and the highest as a star."""
    ax = given_or_new(ax)
    filled = ax.contourf(landscape.x, landscape.y, landscape.grid, 20)
    ax.plot(*landscape.points.T, "k.", markersize=1.5)
    ax.plot(*landscape.points[landscape.values.argmax()], "r*", markersize=12)
    ax.set(xticks=[], yticks=[], aspect="equal")
    ax.figure.colorbar(filled, ax=ax, label="objective")
    return ax


def _traced(samples: Samples) -> tuple[slice, slice]:
    return np.s_[:_MOST_CHAINS, :: -(-len(samples.sweeps) // _MOST_RECORDS)]


def _plot_traces(samples: Samples, values: np.ndarray, name: str, ax: Axes | None) -> Axes:
    ax = given_or_new(ax)
    ax.plot(samples.sweeps[_traced(samples)[1]], values.T, linewidth=0.7)
    ax.set(xlabel="sweep", ylabel=name)
    return ax


def plot_score_traces(samples: Samples, ax: Axes | None = None) -> Axes:
    """The scores of up to 15 chains."""
    return _plot_traces(samples, samples.scores(_traced(samples)), "score", ax)


def plot_concentration_traces(samples: Samples, ax: Axes | None = None) -> Axes:
    """The concentrations of up to 15 chains."""
    ax = _plot_traces(samples, samples.concentration[_traced(samples)], "concentration", ax)
    logarithmic(ax, "y")
    return ax
