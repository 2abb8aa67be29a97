"""What the verbs ask of a problem."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdrop.numerics import models
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import finite
from jaxdrop.problems.coordinates import AbstractCoordinates, plain_coordinates
from jaxdrop.problems.curvature.analysis import Analysis, analyse, by_size, orthonormal_rows
from jaxdrop.problems.curvature.interface import AbstractCurvature
from jaxdrop.problems.results import Mode, Part, Spectrum

# The methods that a problem may override with what it knows of its own risk.
_SHORTCUTS = (
    "units",
    "prepared",
    "reduce",
    "limit_reduction",
    "network",
    "symmetries",
    "curvature",
    "analyse",
    "slowest_mode",
    "spectrum",
    "normal_space",
)


def derived_from_risk(cls: Any, method: str) -> bool:
    """Whether this method of a class of problems was written for the class's risk, or for any."""

    def owner(of: Any, name: str) -> Any:
        return next((parent for parent in of.__mro__ if name in vars(parent)), None)

    theirs = owner(owner(cls, method), "risk")
    return theirs in (None, AbstractProblem, owner(cls, "risk"))


def require_own_risk(problem: "AbstractProblem", method: str) -> None:
    """Refuse the closed form in this method, if a subclass has replaced the risk that it is for."""
    if not derived_from_risk(type(problem), method):
        raise ValueError(
            f"{type(problem).__name__} overrides risk, so its parent's closed forms do not hold; "
            "gradient_flow, sharp_rate, normal_spectrum and verify work on any risk"
        )


class AbstractProblem(eqx.Module):
    """A risk to minimise over a pytree of weights.

    A subclass must define `risk`, which gives it the flow, descent, the spectrum and both rates.
    Monte Carlo and SGD also need `network`. One that overrides the `risk` of another problem
    inherits none of its closed forms, nor its `network`.

    >>> class Bowl(jd.AbstractProblem):
    ...     def risk(self, w):
    ...         return jnp.sum(jnp.array([1.0, 5.0]) * (w - 1) ** 2)
    >>> jd.normal_spectrum(Bowl(), jnp.ones(2)).expanded()
    array([ 2., 10.])
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """What a parent derived from its own risk does not hold for a risk that replaces it."""
        super().__init_subclass__(**options)
        for name in _SHORTCUTS:
            if not derived_from_risk(cls, name):
                setattr(cls, name, vars(AbstractProblem)[name])

    @abc.abstractmethod
    def risk(self, w: Any) -> Float[Array, ""]:
        """The expected loss at the weights `w`."""

    def check(self, w: Any) -> Any:
        """`w` as the kernels need it; a `ValueError` if it does not fit this problem."""
        return models.as_parameters(w)

    def units(self, w: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A typical norm of the weights, and of the gradient, for a run that starts at `w`.

        Every tolerance is relative to these.
        """
        coordinates, state = plain_coordinates(self, w)
        curvature = coordinates.curvature_bound(state)
        length = jnp.maximum(
            optax.tree.norm(state), optax.tree.norm(coordinates.gradient(state)) / curvature
        )
        length = jnp.where(length == 0, 1, length)
        return length, length * curvature

    def prepared(self, w: Any) -> "AbstractProblem":
        """The same problem, with work done that every gradient at weights like `w` would repeat."""
        return self

    def reduce(self, w: Any) -> tuple[AbstractCoordinates, Any]:
        """Coordinates that hold the whole run from `w`, and `w` in them."""
        return plain_coordinates(self, w)

    def limit_reduction(self) -> Callable[..., tuple[AbstractCoordinates, Any]]:
        """A method like `reduce`, unbound, which need only keep every rate at a limit."""
        return type(self).reduce

    def network(self, w: Any) -> Any:
        """The `Network` with this risk, which gives the loss under a random mask."""
        raise ValueError(
            f"{type(self).__name__} has no masks to draw; pose it as a Network, "
            "or give it a method network(w) that returns one"
        )

    def symmetries(self, w: Any) -> Any:
        """Known directions along the minimizers, stacked on a leading axis, or `None`."""
        return None

    def curvature(self, w: Any) -> AbstractCurvature:
        """The Hessian at `w`: dense up to 2,048 weights, and matrix-free past that."""
        coordinates, state = plain_coordinates(self, w)
        return by_size(*coordinates.flattened(state)[:2])

    def analyse(
        self, w: Any, symmetries: Any = None, *, count: int | None = None, curvature: Any = None
    ) -> Analysis:
        """The smallest `count` eigenvalues at the minimizer `w`, and the verdict on them.

        A function `curvature(gradient, point)` on flat vectors takes the place of the problem's.
        """
        coordinates, state = plain_coordinates(self, w)
        gradient, start, unravel = coordinates.flattened(state)

        def curvature_at(point: Array) -> AbstractCurvature:
            return (
                curvature(gradient, point) if curvature else coordinates.curvature(unravel(point))
            )

        known = orthonormal_rows(self.symmetries(w) if symmetries is None else symmetries, state)
        return analyse(
            gradient, start, curvature_at, lambda v: coordinates.expand(unravel(v)), known, count
        )

    def slowest_mode(self, w: Any, part: Part | None = None) -> Mode:
        """The smallest eigenpair of the Hessian on the normal space, within `part` if given."""
        if part not in (None, Part.WHOLE):
            raise ValueError(f"the Hessian of a {type(self).__name__} has no known parts")
        return self.analyse(w, count=1).mode

    def spectrum(self, w: Any) -> Spectrum:
        """The eigenvalues of the Hessian on the normal space."""
        return self.analyse(w).spectrum

    def normal_space(self, w: Any) -> tuple[Callable[[Array], Array], Int32[Array, ""]]:
        """The projector on the normal space at the minimizer `w`, for flat vectors; a status."""
        analysis = self.analyse(w, count=1)
        return analysis.normal_part, analysis.mode.status

    def witness(self, key: PRNGKeyArray) -> "AbstractProblem":
        """A problem whose rate is independent evidence for this one's: itself, if it is exact."""
        return self

    def sampling_error(self, w: Any, direction: Any, value: Array) -> Float[Array, ""] | None:
        """How far the eigenvalue `value` may be from the true risk's; `None` if this is exact."""
        return None


def as_problem(problem: Any) -> AbstractProblem:
    if not isinstance(problem, AbstractProblem):
        raise ValueError(f"expected a problem such as ShallowLinear, not {type(problem).__name__}")
    return problem


def shaped(problem: AbstractProblem, w: Any) -> Any:
    """`problem.check(w)`, without the cost of binding an Equinox method on every call."""
    return type(as_problem(problem)).check(problem, w)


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
