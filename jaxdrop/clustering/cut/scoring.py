"""The log joint probability of a graph and a partition."""

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy.special import gammaln

from jaxdrop.clustering.cut.constraint import log_constraint_probability
from jaxdrop.clustering.cut.graph import Graph, as_graph
from jaxdrop.clustering.cut.model import Counts, Model, degree_terms, group_terms, link_terms
from jaxdrop.numerics.checks import as_count


def count(graph: Graph, labels: np.ndarray, groups: int) -> Counts:
    matrix = graph.adjacency
    own = np.repeat(labels, np.diff(matrix.indptr))
    return Counts(
        np.bincount(labels, minlength=groups).astype(float),
        np.bincount(labels, graph.degrees, groups),
        np.bincount(own, matrix.data * (own == labels[matrix.indices]), groups) / 2,
    )


def graph_terms(graph: Graph, groups: int) -> float:
    """The uniform prior of the labels, and the factorials of the Poisson laws."""
    diagonal = graph.adjacency.diagonal()
    between = (gammaln(graph.adjacency.data + 1).sum() - gammaln(diagonal + 1).sum()) / 2
    loops = (gammaln(diagonal / 2 + 1) + diagonal / 2 * np.log(2)).sum()
    return float(-graph.size * np.log(groups) - between - loops)


def constraint_arguments(
    laws: tuple[np.ndarray, np.ndarray], density_ratios: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The shapes and the ratios `r` of `P`, from the shapes and rates of `eta`."""
    shapes, rates = laws
    return shapes, rates[..., 1:] / (density_ratios * rates[..., :1])


@functools.lru_cache(maxsize=64)
def _remembered(shapes: tuple[float, ...], ratios: tuple[float, ...]) -> float:
    return float(log_constraint_probability(shapes, ratios))


def log_prior_constraint(model: Model, groups: int) -> float:
    """`log P` under the prior. Every score needs it, and its quadrature outweighs the rest."""
    arguments = constraint_arguments(model.prior(groups), model.ratios(groups))
    return _remembered(*map(tuple, arguments)) if model.constrained else 0.0


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The parts of a score that depend on the partition, for a model with nothing left to infer."""

    model: Model
    groups: int

    def __post_init__(self) -> None:
        if self.model.concentration is None:
            raise ValueError("a score needs a concentration, as in Model(concentration=1)")
        if self.model.constrained and self.model.density_ratio is None:
            raise ValueError("a score needs a density_ratio, as in Model(density_ratio=1)")

    def block_terms(self, counts: Counts) -> Any:
        groups = group_terms(counts.sizes, counts.volumes, self.model.concentration).sum(-1)
        return groups + link_terms(counts, *self.model.prior(self.groups))

    def arguments(self, counts: Counts) -> tuple[np.ndarray, np.ndarray]:
        laws = counts.posterior(*self.model.prior(self.groups))
        return constraint_arguments(laws, self.model.ratios(self.groups))

    def constraint_term(self, counts: Counts) -> Any:
        if not self.model.constrained:
            return np.zeros(counts.sizes.shape[:-1])
        return log_constraint_probability(*self.arguments(counts))

    def constant(self, graph: Graph) -> float:
        own = degree_terms(*graph.degree_counts, self.model.concentration)
        before = log_prior_constraint(self.model, self.groups)
        return float(own + graph_terms(graph, self.groups) - before)


def score(graph: Any, labels: Any, model: Model, *, groups: int | None = None) -> Any:
    """`log p(graph, labels)` under `model`, with `t` and `eta` integrated out.

    `labels` is a vector, a mapping by node, or a matrix with a partition in each row. `groups` is
    the largest label plus one, unless some groups are empty.

    >>> triangles = jnp.kron(jnp.eye(2), 1 - jnp.eye(3))
    >>> score(triangles, [[0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 0, 1]], Model(concentration=1)).round(1)
    array([-22.6, -32.3])
    """
    graph, several = as_graph(graph), np.ndim(labels) == 2
    rows = np.array([graph.checked_labels(row) for row in (labels if several else [labels])])
    least = max(int(rows.max()) + 1, 2)
    groups = graph.checked_groups(least if groups is None else as_count("groups", groups, least))
    scorer = Scorer(model, groups)
    counts = Counts(*np.stack([count(graph, row, groups) for row in rows], axis=1))
    scores = scorer.block_terms(counts) + scorer.constraint_term(counts) + scorer.constant(graph)
    return scores if several else float(scores[0])
