"""The tangent and normal spaces of the manifold of minimizers."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optax
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics.calls import call
from jaxdrop.numerics.status import (
    Status,
    first_status,
    nan_if_failed,
    worst_status,
)
from jaxdrop.problems.interface import AbstractProblem, as_kind, checked
from jaxdrop.problems.results import AtMinimizer
from jaxdrop.problems.shallow.constraints import group_count
from jaxdrop.problems.shallow.location import locate
from jaxdrop.problems.shallow.outer import outer_zeros
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.tangent import Projector
from jaxdrop.problems.shallow.weights import Weights


class Geometry(AtMinimizer):
    """The manifold of minimizers at one of its points.

    Attributes:
        dimension: the manifold's, `rho f - rho (rho + 1)/2 + 1` with dropout.
        error: an estimate of the projectors' relative error.
    """

    dimension: Int32[Array, ""]
    error: Float[Array, ""]
    problem: ShallowLinear
    projector: Projector

    def project_tangent(self, change: Any) -> Weights:
        """The orthogonal projection of a change of the weights on the tangent space."""
        return call(_tangent_part, self, checked(self.problem, change))

    def project_normal(self, change: Any) -> Weights:
        """The orthogonal projection on the normal space: the rest of `change`."""
        return call(_normal_part, self, checked(self.problem, change))

    def normal_hessian(self) -> lx.AbstractLinearOperator:
        """The Hessian on the normal space, as an operator on `Weights`; zero on tangent vectors."""
        w = self.projector.factors.w
        structure = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), w)
        return lx.FunctionLinearOperator(
            eqx.Partial(call, _normal_hessian_times, self),
            structure,
            lx.positive_semidefinite_tag,
            closure_convert=False,
        )


def _tangent_part(geometry: Geometry, change: Weights) -> Weights:
    change = jax.tree.map(lambda leaf: leaf.astype(geometry.error.dtype), change)
    # The factor blanks a failure, and keeps the map linear so that it can be transposed.
    factor = nan_if_failed(geometry.status, jnp.ones_like(geometry.error))
    return optax.tree.scale(factor, geometry.projector.tangent(change))


def _normal_part(geometry: Geometry, change: Weights) -> Weights:
    tangent = _tangent_part(geometry, change)
    return jax.tree.map(lambda whole, part: whole.astype(part.dtype) - part, change, tangent)


def _normal_hessian_times(geometry: Geometry, change: Weights) -> Weights:
    w, normal = geometry.projector.factors.w, _normal_part(geometry, change)
    return _normal_part(geometry, jax.jvp(jax.grad(geometry.problem.risk), (w,), (normal,))[1])


def _geometry(problem: ShallowLinear, w: Weights) -> Geometry:
    point, _, distance, located = locate(problem.shrinkage(w.w1.dtype)[0], w)
    shrinkage, rank = point.shrinkage, point.shrinkage.rank
    projector = Projector(point, w)
    unfiltered, factors = shrinkage.penalty == 0, projector.factors
    zeros = jnp.where(
        unfiltered, factors.extra_zeros(shrinkage), group_count(projector.constraints.together) - 1
    )
    dimension = jnp.where(
        unfiltered,
        w.w1.size + w.w2.size - factors.rank() - zeros,
        rank * problem.width - rank * (rank + 1) // 2 + 1,
    )
    zeros += outer_zeros(shrinkage)
    error, accuracy = projector.accuracy()
    caveat = first_status((zeros > 0, Status.EXTRA_ZEROS))
    return Geometry(
        dimension=dimension,
        error=error,
        problem=problem,
        projector=projector,
        distance=distance,
        extra_zeros=zeros,
        status=worst_status(located, accuracy, caveat),
    )


def geometry(problem: AbstractProblem, w: Any, *, throw: bool = True) -> Geometry:
    """The tangent and normal spaces at the minimizer `w`. No dense matrix of weights is formed.

    >>> at_w = jd.geometry(problem, w)
    >>> slowest = jd.slowest_mode(problem, w).direction
    >>> print(at_w.dimension, jnp.abs(at_w.project_tangent(slowest).w1).max() < 1e-12)
    6 True
    """
    problem = as_kind(ShallowLinear, problem, "use normal_spectrum or slowest_mode")
    return call(_geometry, problem, checked(problem, w), throw=throw)
