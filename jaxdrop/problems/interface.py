"""What the verbs ask of a problem."""

import abc
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float

from jaxdrop.numerics import models, selection
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import finite
from jaxdrop.problems.coordinates import AbstractCoordinates, Span, plain_coordinates
from jaxdrop.problems.curvature.interface import Curvature

# The methods that a problem may override with what it knows of its own risk.
_SHORTCUTS = "network", "symmetries", "coordinates", "curvature"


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

    def partition(self, w: Any) -> tuple[Any, Any]:
        """The parameters that are trained and the rest of `w`, as `equinox.partition` gives."""
        return selection.partition(w)

    def network(self, w: Any) -> Any:
        """The `Network` with this risk, which gives the loss under a random mask."""
        raise ValueError(
            f"{type(self).__name__} has no masks to draw; pose it as a Network, "
            "or give it a method network(w) that returns one"
        )

    def symmetries(self, w: Any) -> Any:
        """Known directions along the minimizers, stacked on a leading axis, or `None`."""
        return None

    def coordinates(self, w: Any, span: Span = Span.RUN) -> tuple[AbstractCoordinates, Any]:
        """Where a run lives, with its gradient and its units; and `w` there."""
        return plain_coordinates(self, w)

    def curvature(self, w: Any) -> Curvature:
        """The Hessian at `w`: its products, factors, normal space, slowest mode and spectrum."""
        return Curvature(self, w)


def as_problem(problem: Any) -> AbstractProblem:
    if not isinstance(problem, AbstractProblem):
        raise ValueError(f"expected a problem such as ShallowLinear, not {type(problem).__name__}")
    return problem


def as_kind[Kind](kind: type[Kind], problem: Any, alternative: str) -> Kind:
    """For a verb that is a closed form of one kind of problem."""
    if not isinstance(as_problem(problem), kind):
        raise ValueError(
            f"this needs the closed forms of a {kind.__name__}, which a {type(problem).__name__} "
            f"does not have; {alternative}"
        )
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
