"""What the verbs ask of a problem."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_floats, finite
from jaxdrop.numerics.lanczos import RitzPair, top_eigenpair
from jaxdrop.problems.results import Mode, Part, Spectrum


class AbstractProblem(eqx.Module):
    """A risk to minimise over a pytree of weights.

    A subclass must define `risk`, which gives it the flow, descent and the simulated rate.
    The rate by eigenvalue also needs `slowest_mode`.

    >>> class Bowl(jd.AbstractProblem):
    ...     def risk(self, w):
    ...         return jnp.sum(jnp.array([1.0, 5.0]) * (w - 1) ** 2)
    >>> print(f"{jd.simulated_rate(key, Bowl(), jnp.zeros(2)).value:.3f}")
    2.000
    """

    @abc.abstractmethod
    def risk(self, w: Any) -> Float[Array, ""]:
        """The expected loss at the weights `w`."""

    def check(self, w: Any) -> Any:
        """`w` as the kernels need it; a `ValueError` if it does not fit this problem."""
        return jax.tree.map(lambda leaf: as_floats("weights", leaf), w)

    def units(self, w: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A typical norm of the weights, and of the gradient, for a run that starts at `w`.

        Every tolerance is relative to these.
        """
        coordinates = Coordinates(self)
        curvature = coordinates.curvature_bound(w)
        length = jnp.maximum(trees.norm(w), trees.norm(coordinates.gradient(w)) / curvature)
        return length, length * curvature

    def reduce(self, w: Any) -> tuple["AbstractCoordinates", Any]:
        """Coordinates that hold the whole run from `w`, and `w` in them."""
        return Coordinates(self), w

    def slowest_mode(self, w: Any, part: Part | None = None) -> Mode:
        """The smallest eigenpair of the Hessian on the normal space, within `part` if given."""
        raise NotImplementedError(f"{type(self).__name__} does not define slowest_mode")

    def spectrum(self, w: Any) -> Spectrum:
        """All eigenvalues of the Hessian on the normal space."""
        raise NotImplementedError(f"{type(self).__name__} does not define spectrum")


class AbstractCoordinates(eqx.Module):
    """Orthonormal coordinates on a subspace of the weights that the gradient never leaves."""

    @abc.abstractmethod
    def gradient(self, state: Any) -> Any:
        """The gradient of the risk in these coordinates."""

    @abc.abstractmethod
    def expand(self, state: Any) -> Any:
        """The weights that `state` stands for."""

    def gradient_noise(self, state: Any) -> Float[Array, ""]:
        """How much the gradient changes when the state changes in its last digits."""
        jitter = jax.tree.map(jnp.multiply, state, trees.generic_like(state))
        nearby = trees.add(state, jitter, trees.epsilon(state))
        return trees.norm(trees.subtract(self.gradient(nearby), self.gradient(state)))

    def top_curvature(self, state: Any, tolerance: float) -> RitzPair:
        """The Hessian's largest eigenvalue, to a relative `tolerance`."""
        _, hessian = jax.linearize(self.gradient, state)
        return top_eigenpair(hessian, trees.generic_like(state), tolerance=tolerance)

    def curvature_bound(self, state: Any) -> Float[Array, ""]:
        """A positive upper bound on the Hessian's eigenvalues. A tighter one makes flows faster."""
        top = self.top_curvature(state, tolerance=0.1)
        bound = 1.1 * (jnp.abs(top.value) + top.residual)
        return jnp.where(bound == 0, 1, bound)


class Coordinates(AbstractCoordinates):
    """The weights themselves."""

    problem: AbstractProblem

    def gradient(self, state: Any) -> Any:
        return jax.grad(self.problem.risk)(state)

    def expand(self, state: Any) -> Any:
        return state


def shaped(problem: AbstractProblem, w: Any) -> Any:
    """`problem.check(w)`, without the cost of binding an Equinox method on every call."""
    if not isinstance(problem, AbstractProblem):
        raise ValueError(f"expected a problem such as ShallowLinear, not {type(problem).__name__}")
    return type(problem).check(problem, w)


def checked(problem: AbstractProblem, w: Any) -> Any:
    """`w` with the right shapes and finite entries."""
    return finite("weights", shaped(problem, w))


def risk(problem: AbstractProblem, w: Any) -> Float[Array, ""]:
    """The exact risk `D(W) = E loss(F * W)`, the mean over all masks F.

    >>> w = jd.Weights(jnp.zeros((4, 3)), jnp.zeros((2, 4)))
    >>> print(f"{jd.risk(problem, w):.3f}")
    1.000
    """
    return call(type(problem).risk, problem, checked(problem, w))
