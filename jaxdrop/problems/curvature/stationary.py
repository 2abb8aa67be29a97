"""A stationary point, polished until rounding alone blurs the Hessian's zeros."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.curvature.products import Operator, Vector, hessian_times, with_rounding
from jaxdrop.problems.curvature.scaling import Scaling, scaled_length, spread

# A point and its gradient.
Iterate = tuple[Array, Array]
_NEWTON_STEPS = 8


@dataclasses.dataclass(frozen=True)
class Stationary:
    """A point, with the sizes that say what is zero there. They are all in its `scales`.

    Attributes:
        residual: the gradient that is left.
        idle: the weights that the Hessian does not touch.
        length: the norm of the weights, and `noise` that of the gradient's rounding.
        start: where the polishing began.
        near: whether the start had a tiny gradient, and the polishing a short way to go.
    """

    gradient: Operator
    point: Vector
    residual: Vector
    scales: Vector
    idle: Bool[Array, " n"]
    length: Float[Array, ""]
    noise: Float[Array, ""]
    start: Vector
    near: Bool[Array, ""]

    def size(self, displacement: Vector) -> Float[Array, ""]:
        return jnp.linalg.norm(self.scales * displacement)

    def steepness(self, gradient: Vector) -> Float[Array, ""]:
        return jnp.linalg.norm(gradient / self.scales)

    @property
    def slope(self) -> Float[Array, ""]:
        return self.steepness(self.residual)

    @property
    def graded(self) -> Bool[Array, ""]:
        """Whether the weights have different scales."""
        return spread(self.scales) > 1

    @property
    def zero_level(self) -> Float[Array, ""]:
        """How far a scaled zero eigenvalue may be off: the gradient times the minimizers' bend."""
        return tolerances(self.point).zero_margin * (self.slope + self.noise) / self.length

    @property
    def least_gap(self) -> float:
        """How many times the zero level an eigenvalue must be to count as resolved."""
        return tolerances(self.point).least_gap

    def hessian(self, vector: Vector) -> Vector:
        return hessian_times(self.gradient, self.point, vector)


def polish(
    gradient: Operator, start: Vector, scaling: Scaling, newton_step: Callable[[Stationary], Vector]
) -> Stationary:
    """A few Newton steps from `start`, if it is close enough to a stationary point."""
    epsilon, tolerance = trees.epsilon(start), tolerances(start).minimizer
    scales, idle = scaling
    length = scaled_length(scales, start)
    first, rounding = with_rounding(gradient, start)
    # At a kink a change in the last digits may flip the gradient; that is not rounding.
    noise = jnp.minimum(jnp.linalg.norm(rounding / scales), epsilon**0.75 * length)
    at = Stationary(
        gradient,
        start,
        first,
        scales,
        idle,
        length,
        noise + epsilon * length,
        start,
        jnp.array(True),
    )
    # Along a slow mode, a tiny gradient can leave a much longer way to go.
    reach = jnp.where(at.slope <= tolerance * length, tolerance**0.5 * length, -1)

    def moved_to(point: Vector, residual: Vector) -> Stationary:
        near = at.size(point - start) <= reach
        return dataclasses.replace(at, point=point, residual=residual, near=near)

    def going(carry: tuple[Iterate, Iterate, Array]) -> Bool[Array, ""]:
        latest = moved_to(*carry[0])
        return latest.near & (latest.slope > at.noise) & (carry[2] < _NEWTON_STEPS)

    def newton(carry: tuple[Iterate, Iterate, Array]) -> tuple[Iterate, Iterate, Array]:
        (point, residual), best, steps = carry
        point = point - newton_step(moved_to(point, jnp.where(going(carry), residual, 0)))
        # A step along a bent valley raises the gradient, and the next one removes that.
        latest = point, gradient(point)
        better = at.steepness(latest[1]) < at.steepness(best[1])
        return latest, optax.tree.where(better, latest, best), steps + 1

    return moved_to(*jax.lax.while_loop(going, newton, ((start, first),) * 2 + (jnp.int32(0),))[1])
