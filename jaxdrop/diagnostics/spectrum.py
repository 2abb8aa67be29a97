"""The Hessian's largest eigenvalues, at one point or at many."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxdrop.diagnostics.objective import Flat, as_objective, flatten
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_scalar, finite
from jaxdrop.numerics.derivatives import constant
from jaxdrop.numerics.leading import leading_eigenpairs
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.curvature.products import hessian_times
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.rates.eigenvalue import as_rayleigh_quotient


class TopEigenvalues(Result):
    """The largest eigenvalues, descending and as often as each occurs.

    Attributes:
        residuals: `|H v - value v|`. A value's error is about the square of this over its gap.
        vectors: the unit eigenvectors, stacked on a leading axis of the parameters; `None` along
            a run.
    """

    values: Float[Array, "*checkpoints count"]
    residuals: Float[Array, "*checkpoints count"]
    vectors: Any


class Search(eqx.Module):
    """How many eigenvalues to find, and how well."""

    count: int = eqx.field(static=True)
    tolerance: Any

    def __init__(self, count: Any, tolerance: Any, problem: AbstractProblem, w: Any) -> None:
        size = sum(leaf.size for leaf in jax.tree.leaves(problem.partition(w)[0]))
        self.count = as_count("count", count, most=size)
        default = tolerances(w).minimizer
        self.tolerance = as_scalar("tolerance", default if tolerance is None else tolerance, 0, 1)

    def no_vectors(self, point: Array) -> Float[Array, "count n"]:
        return jnp.zeros((self.count, len(point)), point.dtype)

    def at(self, flat: Flat, point: Array, earlier: Array) -> tuple[TopEigenvalues, Array]:
        """The eigenvalues at `point` and their vectors in rows, given those at a point nearby."""
        # The forward and backward passes are made once, and not for every product.
        _, hessian = jax.linearize(flat.gradient, point)
        tolerance = jnp.asarray(self.tolerance, point.dtype)
        (values, vectors, residuals), settled = leading_eigenpairs(hessian, earlier, tolerance)
        status = first_status(
            (jnp.isnan(values + residuals).any(), Status.INVALID_INPUT),
            (~settled, Status.UNRESOLVED),
        )
        return TopEigenvalues(
            nan_if_failed(status, values), residuals, None, status=status
        ), vectors


def _top_eigenvalues(problem: AbstractProblem, w: Any, search: Search) -> TopEigenvalues:
    flat = flatten(constant(problem), constant(w))
    found, vectors = search.at(flat, flat.point, search.no_vectors(flat.point))
    pairs = zip(found.values, vectors, strict=True)
    values = [as_rayleigh_quotient(value, problem, w, flat.unravel(row)) for value, row in pairs]
    vectors = jax.vmap(flat.unravel)(nan_if_failed(found.status, vectors))
    return dataclasses.replace(found, values=jnp.stack(values), vectors=vectors)


def top_eigenvalues(
    loss: Any, weights: Any, *, count: int = 5, tolerance: Any = None, throw: bool = True
) -> TopEigenvalues:
    """The largest eigenvalues of the Hessian of `loss(weights)`, from Hessian-vector products.

    Args:
        loss: a function of the weights, or a problem.
        tolerance: the residuals allowed, relative to each value: 1e-6, or 1e-3 in float32.

    >>> print(top_eigenvalues(lambda w: jnp.arange(4.0) @ w**2, jnp.ones(4), count=2).values)
    [6. 4.]
    """
    problem, w = as_objective(loss, weights)
    return call(_top_eigenvalues, problem, w, Search(count, tolerance, problem, w), throw=throw)


def _along(problem: AbstractProblem, first: Any, stacked: Any, search: Search) -> TopEigenvalues:
    flat = flatten(problem, first)

    def step(earlier: Array, state: Any) -> tuple[Array, TopEigenvalues]:
        found, vectors = search.at(flat, ravel_pytree(state)[0].astype(earlier.dtype), earlier)
        return jnp.where(found.ok, vectors, 0), found

    found = jax.lax.scan(step, search.no_vectors(flat.point), stacked)[1]
    return dataclasses.replace(found, status=jnp.max(found.status))


def top_eigenvalues_along(
    loss: Any, checkpoints: Any, *, count: int = 5, tolerance: Any = None, throw: bool = True
) -> TopEigenvalues:
    """`top_eigenvalues` at each checkpoint of any run. Each search starts from the one before.

    Args:
        checkpoints: the weights with a leading axis, as `observe=lambda problem, w: w` gives.

    >>> print(top_eigenvalues_along(lambda w: jnp.sum(w**3), jnp.eye(2) + 1, count=1).values.T)
    [[12. 12.]]
    """
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(checkpoints) if eqx.is_array(leaf)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(f"checkpoints must share a leading axis, but their shapes are {shapes}")
    first = jax.tree.map(lambda leaf: leaf[0] if eqx.is_array(leaf) else leaf, checkpoints)
    problem, first = as_objective(loss, first)
    stacked = finite("checkpoints", problem.partition(checkpoints)[0])
    search = Search(count, tolerance, problem, first)
    return call(_along, problem, first, stacked, search, throw=throw)


def _drift(
    problem: AbstractProblem, w: Any, vectors: Any, step_size: Any
) -> Float[Array, " count"]:
    flat = flatten(problem, w)

    def drift(direction: Any) -> Array:
        vector = ravel_pytree(direction)[0]
        return jax.jvp(
            lambda point: vector @ hessian_times(flat.gradient, point, vector),
            (flat.point,),
            (-jnp.asarray(step_size, vector.dtype) * flat.gradient(flat.point),),
        )[1]

    return jax.lax.map(drift, vectors)


def eigenvalue_drift(
    loss: Any, weights: Any, top: TopEigenvalues, *, step_size: Any
) -> Float[Array, " count"]:
    """How a step of descent moves each simple eigenvalue of `top`: `-step_size D^3 loss[g, v, v]`.

    >>> loss, w = lambda w: jnp.sum(w**3), jnp.ones(1)
    >>> print(eigenvalue_drift(loss, w, top_eigenvalues(loss, w, count=1), step_size=0.5))
    [-9.]
    """
    return call(
        _drift, *as_objective(loss, weights), top.vectors, as_scalar("step_size", step_size)
    )
