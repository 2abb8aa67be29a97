"""A plain loss or a problem, as a function of one flat vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxdrop.numerics.derivatives import in_any_mode
from jaxdrop.problems.coordinates import Span
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.network import Unmasked


def as_objective(loss: Any, weights: Any) -> tuple[AbstractProblem, Any]:
    problem = loss if isinstance(loss, AbstractProblem) else Unmasked(loss)
    return problem, checked(problem, weights)


class Flat(NamedTuple):
    """The loss, a point, and the maps from a vector to the parameters and to the whole weights."""

    loss: Callable[[Array], Array]
    point: Float[Array, " n"]
    unravel: Callable[[Array], Any]
    expand: Callable[[Array], Any]

    def gradient(self, point: Array) -> Array:
        return jax.grad(self.loss)(point)

    def descend(self, point: Array, step_size: Any) -> Array:
        """One step of plain descent."""
        return point - jnp.asarray(step_size, point.dtype) * self.gradient(point)


def flatten(problem: AbstractProblem, w: Any) -> Flat:
    coordinates, state = problem.coordinates(w, Span.ALL)
    point, unravel = ravel_pytree(state)

    def expand(vector: Array) -> Any:
        return coordinates.expand(unravel(vector))

    loss = jax.jit(in_any_mode(lambda vector: problem.risk(expand(vector)), point))
    return Flat(loss, point, unravel, expand)
