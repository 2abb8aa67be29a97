"""A linear network whose graph is a tree: one input at the root, one output at each leaf."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxdrop.filters.bernoulli import AbstractBernoulli, DropBlock, as_plain_bernoulli, probability
from jaxdrop.numerics import models
from jaxdrop.numerics.checks import as_count, as_floats, is_concrete
from jaxdrop.numerics.status import Status
from jaxdrop.problems.curvature.analysis import Analysis
from jaxdrop.problems.curvature.dense import unscaled_eigenpairs
from jaxdrop.problems.curvature.hessian import Found
from jaxdrop.problems.curvature.interface import Curvature, HessianAt
from jaxdrop.problems.curvature.matrix_free import MatrixFree
from jaxdrop.problems.curvature.scaling import filled
from jaxdrop.problems.curvature.stationary import Stationary
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.linear.layers import as_regression
from jaxdrop.problems.network import Network

# The most leaves for which the leaves x leaves matrix is formed.
_DENSE_LEAVES = 4096


def regular_tree(branching: Sequence[int]) -> tuple[int, ...]:
    """The `parents` of a tree in which each vertex of level l has `branching[l]` children.

    >>> jd.regular_tree([1, 2, 2])
    (-1, 0, 0, 1, 1, 2, 2)
    """
    parents: list[int] = []
    level = range(-1, 0)
    for children in branching:
        first = len(parents)
        parents += np.repeat(level, as_count("branching", children)).tolist()
        level = range(first, len(parents))
    return tuple(parents)


@functools.lru_cache(maxsize=32)
def _paths(parents: tuple[int, ...]) -> np.ndarray:
    if not parents or any(not -1 <= parent < edge for edge, parent in enumerate(parents)):
        raise ValueError("parents must give each edge an earlier edge, or -1 at the root")
    above = np.array(parents)
    levels = [np.setdiff1d(np.arange(len(above)), above)]
    while (above[levels[0]] >= 0).all():
        levels.insert(0, above[levels[0]])
    if (above[levels[0]] >= 0).any():
        raise ValueError("every leaf of the tree must be at the same depth")
    return np.stack(levels, axis=1)


def _loss(paths: Array | np.ndarray, w: Array, example: tuple[Array, Array]) -> Float[Array, ""]:
    x, y = (part.astype(w.dtype) for part in example)
    return jnp.sum((y - jnp.prod(w[paths], axis=1) * x) ** 2)


class Tree(AbstractProblem):
    """The risk `D = sum_k nu_k (z_k - P_k)^2 + D_opt`, with P_k the product along leaf k's path.

    With m and q the mean and mean square of a path's mask, `nu = q E x^2` and
    `z_k = m E[x y_k] / nu`. The weights are a vector, with one entry for each edge.

    Attributes:
        x: `(samples,)`. y: `(samples, leaves)`, the leaves in the order of their edges.
        parents: for each edge, the index of the edge above it, or -1 at the root.
        filter: `DropConnect` masks every edge, and `Dropout` the hidden vertices.

    >>> x = jnp.array([1.0, -1.0])
    >>> path = jd.Tree(x, x, parents=[-1, 0], filter=jd.DropConnect(keep_prob=0.5, rescale=False))
    >>> print(f"{jd.sharp_rate(path, jnp.ones(2)).value:.3f}")  # 2 L p^L
    1.000
    """

    x: Float[Array, " n"]
    y: Float[Array, "n leaves"]
    parents: tuple[int, ...] = eqx.field(static=True)
    filter: AbstractBernoulli

    def __init__(self, x: Any, y: Any, *, parents: Any, filter: Any) -> None:
        x = as_floats("x", x)
        if x.shape not in ((x.size,), (x.size, 1)):
            raise ValueError(f"a tree has one input, so x must be a vector, not {x.shape}")
        self.x, self.y = as_regression(x.ravel(), y)
        if is_concrete(self.x) and not np.asarray(self.x).any():
            raise ValueError("x is zero, so there is nothing to learn and no rate")
        self.parents = tuple(as_count("a parent", parent, least=-1) for parent in parents)
        if (leaves := len(_paths(self.parents))) != self.y.shape[1]:
            raise ValueError(f"the tree has {leaves} leaves, but y has {self.y.shape[1]} columns")
        self.filter = as_plain_bernoulli(filter)

    @property
    def paths(self) -> np.ndarray:
        """`(leaves, depth)`: the edges from the root to each leaf."""
        return _paths(self.parents)

    @property
    def inner_edges(self) -> np.ndarray:
        return np.unique(self.paths[:, :-1])

    def coefficients(self, dtype: DTypeLike) -> tuple[Float[Array, ""], Float[Array, " leaves"]]:
        """nu and z."""
        masks = self.paths.shape[1] - self.filter.on_units
        survival = probability(self.filter.keep_prob, dtype) ** masks
        mean, square = (1, 1 / survival) if self.filter.rescale else (survival, survival)
        x, y = self.x.astype(dtype), self.y.astype(dtype)
        return square * jnp.mean(x**2), mean * (x @ y) / (square * (x @ x))

    def check(self, w: Any) -> Float[Array, " edges"]:
        w = as_floats("weights", w, ndim=1)
        if len(w) != len(self.parents):
            raise ValueError(f"the tree has {len(self.parents)} edges, but {len(w)} weights")
        return models.as_parameters(w, like=(self.x, self.y))

    def risk(self, w: Float[Array, " edges"]) -> Float[Array, ""]:
        gain, targets = self.coefficients(w.dtype)
        least = jnp.sum(self.y.astype(w.dtype) ** 2) / len(self.y) - gain * (targets @ targets)
        return gain * jnp.sum((targets - jnp.prod(w[self.paths], axis=1)) ** 2) + least

    def network(self, w: Any) -> Network:
        masked = np.isin(np.arange(len(self.parents)), self.inner_edges) | (
            not self.filter.on_units
        )
        keep_prob = jnp.where(masked, self.filter.keep_prob, 1)
        filter = DropBlock(keep_prob=keep_prob, rescale=self.filter.rescale, sites={"": 0})
        return Network(jax.tree_util.Partial(_loss, self.paths), (self.x, self.y), filter=filter)

    def curvature(self, w: Any) -> Curvature:
        return (_TreeCurvature if len(self.paths) <= _DENSE_LEAVES else Curvature)(self, w)


class _TreeCurvature(Curvature):
    def analyse(
        self, symmetries: Any = None, count: int | None = None, hessian: HessianAt | None = None
    ) -> Analysis:
        def by_leaves(gradient: Any, point: Array) -> _ByLeaves:
            return _ByLeaves(gradient, point, jnp.ones_like(point), self.problem)

        return super().analyse(symmetries, count, hessian or by_leaves)


@dataclasses.dataclass(frozen=True)
class _ByLeaves(MatrixFree):
    """At a minimizer the Hessian is `2 nu J'J`, with `J = dP/dW`; `2 nu J J'` is smaller."""

    tree: Tree

    def eigenvalues(self, at: Stationary, count: int | None, known: Float[Array, "k n"]) -> Found:
        paths, level = self.tree.paths, at.zero_level
        slopes = jax.vmap(jax.grad(jnp.prod))(at.point[paths])
        slopes *= jnp.sqrt(2 * self.tree.coefficients(level.dtype)[0])
        gram = sum(
            jnp.where(edges[:, None] == edges[None], jnp.outer(slope, slope), 0)
            for edges, slope in zip(jnp.asarray(paths.T), slopes.T, strict=True)
        )
        lengths = jnp.linalg.norm(slopes, axis=1)
        scales = jnp.where(at.graded, filled(lengths, lengths == 0), jnp.max(at.scales))
        scaled, vectors = jnp.linalg.eigh(gram / jnp.outer(scales, scales))
        values, vectors = jax.lax.cond(
            at.graded,
            lambda: tuple(x[..., ::-1] for x in unscaled_eigenpairs(scaled, vectors, scales)),
            lambda: (scaled * scales**2, vectors),
        )
        sizes = jnp.linalg.norm(vectors * scales[:, None], axis=0)
        defects = (gram @ vectors - vectors * values[None]) / scales[:, None]
        direction = jnp.zeros_like(at.point).at[paths].add(slopes * vectors[:, :1])
        zeros = jnp.int32(len(at.point) - len(paths))
        return Found(
            values=values[:count],
            residuals=(jnp.linalg.norm(defects, axis=0) * sizes)[:count],
            rounding=level * sizes[:count] ** 2,
            direction=direction / jnp.sqrt(values[0]),
            least=scaled[0],
            zeros=zeros,
            zeros_error=jnp.zeros_like(level),
            trusted_zeros=zeros,
            status=jnp.int32(Status.OK),
        )
