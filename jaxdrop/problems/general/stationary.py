"""A stationary point, polished until rounding alone blurs the Hessian's zeros."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import chunks, trees
from jaxdrop.problems.results import minimizer_tolerance

Vector = Float[Array, " n"]
# A point and its gradient.
Iterate = tuple[Array, Array]
_NEWTON_STEPS, _PRODUCTS_AT_ONCE = 8, 16


def hessian_times(gradient: Callable[[Array], Array], point: Vector, vector: Vector) -> Vector:
    # Linearising once would store every chunk of a sampled risk.
    return jax.jvp(gradient, (point,), (vector,))[1]


def hessian_rows(
    gradient: Callable[[Array], Array], point: Vector, rows: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    return chunks.map_over(lambda row: hessian_times(gradient, point, row), rows, _PRODUCTS_AT_ONCE)


def dense_hessian(gradient: Callable[[Array], Array], point: Vector) -> Float[Array, "n n"]:
    return hessian_rows(gradient, point, jnp.eye(len(point), dtype=point.dtype))


@dataclasses.dataclass(frozen=True)
class Stationary:
    """A point with the scales that say what is zero there.

    Attributes:
        length, curvature: a norm of the weights, and a bound on the Hessian's.
        slope: the norm of the gradient that is left, and `noise` that of its rounding.
        moved: how far the polishing moved the point, or at least would have to.
        near: whether the start had a tiny gradient, and the polishing a short way to go.
    """

    gradient: Callable[[Array], Array]
    point: Vector
    length: Float[Array, ""]
    curvature: Float[Array, ""]
    slope: Float[Array, ""]
    noise: Float[Array, ""]
    moved: Float[Array, ""]
    near: Bool[Array, ""]

    @property
    def zero_level(self) -> Float[Array, ""]:
        """How far a zero eigenvalue may be off: the gradient times the minimizers' curvature."""
        margin = 100 if self.point.dtype == jnp.float64 else 10
        return margin * (self.slope + self.noise) / self.length

    @property
    def least_gap(self) -> float:
        """How many times the zero level an eigenvalue must be to count as resolved."""
        return 1e3 if self.point.dtype == jnp.float64 else 1e2

    def hessian(self, vector: Vector) -> Vector:
        return hessian_times(self.gradient, self.point, vector)

    def hessian_rows(self, rows: Float[Array, "k n"]) -> Float[Array, "k n"]:
        return hessian_rows(self.gradient, self.point, rows)

    def has_kink(self) -> Bool[Array, ""]:
        """Whether the gradient's departure from its tangent fails to shrink with the square."""
        direction = trees.generic_like(self.point)
        reach = trees.epsilon(direction) ** (1 / 3) * self.length / jnp.linalg.norm(direction)
        steps = reach * jnp.array([0, 1, -1, 1 / 8, -1 / 8], direction.dtype)
        gradients = jax.lax.map(lambda step: self.gradient(self.point + step * direction), steps)
        tangents = gradients[:1] + jnp.outer(steps, self.hessian(direction))
        defects = jnp.linalg.norm(gradients - tangents, axis=1)
        far, close = defects[1:].reshape(2, 2).sum(axis=1)
        return ~((close <= far / 20) | (close <= 100 * self.noise))


class Found(NamedTuple):
    """What an eigensolver found of the Hessian's non-zero eigenvalues.

    Attributes:
        values: ascending, negative ones included, with infinity for padding.
        direction: the first one's eigenvector.
        normal_part: projects a vector on the span of all non-zero eigenvectors.
        status: `OK`, or the solver's own reason for doubt.
    """

    values: Float[Array, " k"]
    residuals: Float[Array, " k"]
    direction: Vector
    zeros: Int32[Array, ""]
    zeros_error: Float[Array, ""]
    normal_part: Callable[[Array], Array]
    status: Int32[Array, ""]


def polish(
    gradient: Callable[[Array], Array], start: Vector, curvature: Array, noise: Array
) -> Stationary:
    """A few Newton steps from `start`, if it is close enough to a stationary point."""
    epsilon, norm = trees.epsilon(start), jnp.linalg.norm
    # The origin has no scale of its own.
    length = jnp.where(norm(start) > epsilon**0.5, norm(start), 1)
    noise, first = noise + epsilon * curvature * length, gradient(start)
    # Along a slow mode, a tiny gradient can leave a much longer way to go.
    tolerance = minimizer_tolerance(start)
    reach = jnp.where(norm(first) <= tolerance * curvature * length, tolerance**0.5 * length, 0)

    def distance(point: Array) -> Array:
        return jnp.maximum(norm(point - start), norm(first) / curvature)

    def going(carry: tuple[Iterate, Iterate, Array]) -> Array:
        (point, slope), _, steps = carry
        return (norm(slope) > noise) & (distance(point) <= reach) & (steps < _NEWTON_STEPS)

    def newton(carry: tuple[Iterate, Iterate, Array]) -> tuple[Iterate, Iterate, Array]:
        (point, slope), best, steps = carry
        # It stops before the gradient's tiny part along the minimizers, which no step removes.
        step, _ = cg(
            lambda vector: hessian_times(gradient, point, vector) / curvature,
            jnp.where(going(carry), slope / norm(slope), 0),
            tol=jnp.maximum(tolerance**0.5, noise / 2 / norm(slope)),
            maxiter=min(20 * len(point), 10_000),
        )
        point = point - step * (norm(slope) / curvature)
        # A step along a bent valley raises the gradient, and the next one removes that.
        latest = point, gradient(point)
        return latest, trees.where(norm(latest[1]) < norm(best[1]), latest, best), steps + 1

    _, (point, slope), _ = jax.lax.while_loop(
        going, newton, ((start, first),) * 2 + (jnp.int32(0),)
    )
    moved = distance(point)
    return Stationary(gradient, point, length, curvature, norm(slope), noise, moved, moved <= reach)
