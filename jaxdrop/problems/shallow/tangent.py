"""The orthogonal projection on the tangent space of the minimizers."""

import equinox as eqx
import jax
import optax
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.shallow.constraints import Constraints
from jaxdrop.problems.shallow.point import Point
from jaxdrop.problems.shallow.unfiltered import Factorization
from jaxdrop.problems.shallow.weights import Weights


def filtered_tangent(point: Point, constraints: Constraints, change: Weights) -> Weights:
    """The tangent part of `change`: a turn of the frame, and a rescaling of each unit."""
    outgoing, incoming = point.shrinkage.to_core(change)
    outgoing, incoming = outgoing * point.scale, incoming / point.scale
    rescaling = point.along(outgoing - incoming) / (2 * point.cosh)
    turn = (outgoing + incoming) / (2 * point.cosh)
    turn = constraints.keep_rows(turn - point.along(turn))
    return point.shrinkage.to_weights(
        (turn + rescaling) * point.scale, (turn - rescaling) / point.scale
    )


def unfiltered_tangent(factors: Factorization, change: Weights) -> Weights:
    """The part of `change` that leaves the product as it is, to first order."""
    w = factors.w
    return optax.tree.sub(change, factors.least_change(change.w2 @ w.w1 + w.w2 @ change.w1))


class Projector(eqx.Module):
    point: Point
    constraints: Constraints
    factors: Factorization

    def __init__(self, point: Point, w: Weights) -> None:
        self.point, self.constraints = point, Constraints(point)
        self.factors = Factorization(point.shrinkage, w)

    def accuracy(self) -> tuple[Float[Array, ""], Int32[Array, ""]]:
        """The relative error, by how far a second projection moves a first, and a status."""
        once = self.tangent(trees.generic_like(self.factors.w))
        error = optax.tree.norm(optax.tree.sub(self.tangent(once), once)) / optax.tree.norm(once)
        coarse = ~(error <= tolerances(error).minimizer)
        return error, first_status((coarse, at_precision(error.dtype, Status.ROUNDING)))

    def tangent(self, change: Weights) -> Weights:
        return jax.lax.cond(
            self.point.shrinkage.penalty == 0,
            lambda: unfiltered_tangent(self.factors, change),
            lambda: filtered_tangent(self.point, self.constraints, change),
        )
