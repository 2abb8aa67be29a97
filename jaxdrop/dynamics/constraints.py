"""Convex sets to which training can be confined."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.checks import as_floats, as_scalar, is_concrete


class AbstractConstraint(eqx.Module):
    """A convex set of parameters. A *face* is a pytree of flags: which walls hold a point."""

    @abc.abstractmethod
    def project(self, state: Any) -> Any:
        """The nearest point of the set."""

    @abc.abstractmethod
    def face(self, state: Any, gradient: Any) -> Any:
        """The walls that `state` touches and that descent would cross."""

    @abc.abstractmethod
    def along(self, face: Any, state: Any, gradient: Any) -> Any:
        """`gradient` without its part across those walls."""

    def settle(self, face: Any, state: Any) -> Any:
        """`project`, for a point that has moved along `face` and should still be on it."""
        return self.project(state)

    def bending(self, gradient: Any) -> Float[Array, ""] | int:
        """What the walls' curvature adds to the Hessian's norm."""
        return 0


class Box(AbstractConstraint):
    """`low <= w <= high` for every weight. A bound is a number, or a pytree like the parameters.

    >>> print(jd.Box(-1, 1).project(jnp.array([0.5, 3.0])))
    [0.5 1. ]
    """

    low: Any
    high: Any

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = jax.tree.map(lambda x: as_floats("a bound", x), (low, high))
        lows, highs = jax.tree.leaves(self.low), jax.tree.leaves(self.high)
        if all(map(is_concrete, lows + highs)):
            pairs = zip(lows * len(highs), highs * len(lows), strict=True)
            if not all(np.all(np.asarray(low) <= np.asarray(high)) for low, high in pairs):
                raise ValueError("a Box needs low <= high, and neither may be NaN")

    def _bounds(self, state: Any) -> tuple[Any, Any]:
        def like(bound: Array, leaf: Array) -> Array:
            return jnp.broadcast_to(bound.astype(leaf.dtype), leaf.shape)

        low, high = (jax.tree.broadcast(bound, state) for bound in (self.low, self.high))
        return jax.tree.map(like, low, state), jax.tree.map(like, high, state)

    def project(self, state: Any) -> Any:
        return optax.projections.projection_box(state, *self._bounds(state))

    def face(self, state: Any, gradient: Any) -> Any:
        def held(w: Array, slope: Array, low: Array, high: Array) -> Array:
            return jnp.where(slope > 0, w <= low, w >= high)

        return jax.tree.map(held, state, gradient, *self._bounds(state))

    def along(self, face: Any, state: Any, gradient: Any) -> Any:
        return jax.tree.map(lambda held, slope: jnp.where(held, 0, slope), face, gradient)


class Ball(AbstractConstraint):
    """`|w| <= radius`, for the norm of all the parameters together.

    >>> print(jd.Ball(1).project(jnp.array([3.0, 4.0])))
    [0.6 0.8]
    """

    radius: Array | np.ndarray

    def __init__(self, radius: ArrayLike) -> None:
        self.radius = as_scalar("radius", radius)

    def _radius(self, like: Any) -> Float[Array, ""]:
        return jnp.asarray(self.radius, trees.dtype_of(like))

    def project(self, state: Any) -> Any:
        return optax.projections.projection_l2_ball(state, self._radius(state))

    def face(self, state: Any, gradient: Any) -> Any:
        touches = optax.tree.norm(state) >= self._radius(state) * (1 - 32 * trees.epsilon(state))
        return touches & (optax.tree.vdot(state, gradient) < 0)

    def along(self, face: Any, state: Any, gradient: Any) -> Any:
        across = optax.tree.vdot(state, gradient) / optax.tree.vdot(state, state)
        return optax.tree.add_scale(gradient, jnp.where(face, -across, 0), state)

    def settle(self, face: Any, state: Any) -> Any:
        on_sphere = optax.tree.scale(self._radius(state) / optax.tree.norm(state), state)
        return optax.tree.where(face, on_sphere, self.project(state))

    def bending(self, gradient: Any) -> Float[Array, ""]:
        return optax.tree.norm(gradient) / self._radius(gradient)


def as_constraint(constraint: Any) -> AbstractConstraint | None:
    if not isinstance(constraint, AbstractConstraint | None):
        raise ValueError(f"constraint must be a Box or a Ball, not {constraint!r}")
    return constraint
