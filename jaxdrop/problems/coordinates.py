"""The coordinates in which a run moves."""

import abc
import enum
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.derivatives import in_any_mode
from jaxdrop.numerics.lanczos import RitzPair, top_eigenpair
from jaxdrop.problems.curvature.hessian import AbstractHessian
from jaxdrop.problems.curvature.products import Operator, Vector, with_rounding
from jaxdrop.problems.curvature.scaling import equilibrate


class Span(enum.Enum):
    """What coordinates must hold. Each may take fewer numbers than the one before."""

    ALL = "every direction, so they are the trainable weights themselves"
    RUN = "the whole run from the given weights"
    RATES = "every rate at the given weights, which are a limit"


class AbstractCoordinates(eqx.Module):
    """Orthonormal coordinates on a subspace of the weights that the gradient never leaves."""

    @abc.abstractmethod
    def gradient(self, state: Any) -> Any:
        """The gradient of the risk in these coordinates."""

    @abc.abstractmethod
    def expand(self, state: Any) -> Any:
        """The weights that `state` stands for."""

    def hessian_times(self, state: Any, direction: Any) -> Any:
        return jax.jvp(self.gradient, (state,), (direction,))[1]

    def flattened(self, state: Any) -> tuple[Operator, Vector, Callable[[Array], Any]]:
        """The gradient on flat vectors, `state` as one, and the map back."""
        point, unravel = ravel_pytree(state)
        return jax.jit(lambda point: ravel_pytree(self.gradient(unravel(point)))[0]), point, unravel

    def units(self, state: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A typical norm of the weights, and of the gradient, for a run that starts at `state`.

        Every tolerance is relative to these.
        """
        curvature, norm = self.curvature_bound(state), optax.tree.norm
        length = jnp.maximum(norm(state), norm(self.gradient(state)) / curvature)
        length = jnp.where(length == 0, 1, length)
        return length, length * curvature

    def scales(self, state: Any) -> Vector | None:
        """A unit for each entry of the flat state; `None` if they all have the same."""
        return None

    def hessian(self, state: Any) -> AbstractHessian | None:
        """The Hessian to factor; `None` if a flow in these coordinates is always explicit."""
        return None

    def gradient_noise(self, state: Any) -> Float[Array, ""]:
        """How much the gradient changes when the state changes in its last digits."""
        gradient, point, _ = self.flattened(state)
        return jnp.linalg.norm(with_rounding(gradient, point)[1])

    def top_curvature(self, state: Any, tolerance: float) -> RitzPair:
        """The Hessian's largest eigenvalue, to a relative `tolerance`."""
        start = trees.generic_like(state)
        return top_eigenpair(lambda v: self.hessian_times(state, v), start, tolerance=tolerance)

    def curvature_bound(self, state: Any) -> Float[Array, ""]:
        """A positive upper bound on the Hessian's eigenvalues. A tighter one makes flows faster."""
        top = self.top_curvature(state, tolerance=0.1)
        bound = 1.1 * (jnp.abs(top.value) + top.residual)
        return jnp.where(bound == 0, 1, bound)


def _gradient(coordinates: "Coordinates", state: Any) -> Any:
    risk = in_any_mode(lambda state: coordinates.problem.risk(coordinates.expand(state)), state)
    return jax.grad(risk)(state)


class Coordinates(AbstractCoordinates):
    """The parameters themselves. The `frozen` rest of a model stays out of the state."""

    problem: Any
    frozen: Any

    def gradient(self, state: Any) -> Any:
        return call(_gradient, self, state)  # jitted, so that a user's loss is traced once

    def expand(self, state: Any) -> Any:
        return eqx.combine(state, self.frozen)

    def scales(self, state: Any) -> Vector:
        return equilibrate(*self.flattened(state)[:2]).scales

    def hessian(self, state: Any) -> AbstractHessian:
        return self.problem.curvature(self.expand(state)).hessian()


def plain_coordinates(problem: Any, w: Any) -> tuple[Coordinates, Any]:
    state, rest = problem.partition(w)
    return Coordinates(problem, rest), state
