"""The rate of gradient descent near a minimizer, with or without momentum."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.numerics.derivatives import constant
from jaxdrop.numerics.linalg import sqrt_or_zero
from jaxdrop.numerics.roots import bisect
from jaxdrop.numerics.stages import complete, usual_case_first
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed, worst_status
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.results import Rate
from jaxdrop.rates.eigenvalue import as_rayleigh_quotient, sharp_rate_kernel


class DescentRate(Result):
    """How fast descent converges near a minimizer.

    Attributes:
        value: the rate for each step, `-log(contraction)`. It is negative if descent diverges.
        contraction: the factor by which a step shrinks the distance to the minimizers.
        best_step: the step size with the highest rate, at the given momentum.
        stability_limit: the step size above which descent diverges, at the given momentum.
        best_momentum: the momentum whose best step has the highest rate.
        smallest, largest: the ends of the normal spectrum, which decide all of these.
    """

    value: Float[Array, ""]
    contraction: Float[Array, ""]
    best_step: Float[Array, ""]
    stability_limit: Float[Array, ""]
    best_momentum: Float[Array, ""]
    smallest: Float[Array, ""]
    largest: Float[Array, ""]


def _shrinkage_per_step(gain: Array, momentum: Array, nesterov: bool) -> Array:
    """One less the spectral radius of a mode's two-step recursion; `gain` is step times eigenvalue.

    In `d = 1 - z` its characteristic equation is `d^2 - b d + gain = 0`, which keeps the digits
    of a slow mode.
    """
    middle = 1 - momentum + gain * (1 + momentum if nesterov else 1)
    discriminant = middle**2 - 4 * gain
    upper = (middle + sqrt_or_zero(discriminant)) / 2
    oscillating = 1 - sqrt_or_zero(momentum * (1 - gain if nesterov else 1))
    return jnp.where(discriminant < 0, oscillating, jnp.minimum(gain / upper, 2 - upper))


def _best_nesterov_step(smallest: Array, largest: Array, momentum: Array) -> Array:
    """Where the slow mode's positive root meets the stiff mode's negative one, by bisection."""

    def imbalance(step: Array) -> Array:
        slow, stiff = _shrinkage_per_step(step * jnp.stack([smallest, largest]), momentum, True)
        return slow - stiff

    def solve(function: Any, _: Array) -> Array:
        return bisect(function, 1 / largest, 2 / largest)

    return jax.lax.custom_root(imbalance, 1 / largest, solve, lambda g, y: y / g(jnp.ones_like(y)))


def _descent_rate(
    problem: AbstractProblem, w: Any, rate: Rate, step_size: Any, momentum: Any, nesterov: bool
) -> DescentRate:
    smallest, momentum = rate.value, jnp.asarray(momentum, rate.value.dtype)
    coordinates, state = constant(problem).coordinates(constant(w))
    tolerance = trees.epsilon(w) ** 0.5
    top = coordinates.top_curvature(state, tolerance)
    largest = as_rayleigh_quotient(top.value, problem, w, coordinates.expand(top.vector))

    limit = 2 * (1 + momentum) / largest
    if nesterov:
        limit /= 1 + 2 * momentum
        best_step = _best_nesterov_step(smallest, largest, momentum)
        root = jnp.sqrt(3 * largest / smallest + 1)
        best_momentum = (root - 2) / (root + 2)
    else:
        best_step = 2 * (1 + momentum) / (smallest + largest)
        root = jnp.sqrt(largest / smallest)
        best_momentum = ((root - 1) / (root + 1)) ** 2
    step = best_step if step_size is None else jnp.asarray(step_size, smallest.dtype)
    # A mode's radius has one valley as its eigenvalue grows, so the ends of the spectrum decide.
    loss = jnp.min(_shrinkage_per_step(step * jnp.stack([smallest, largest]), momentum, nesterov))

    own = first_status(
        (~((step > 0) & (momentum >= 0) & (momentum < 1)), Status.INVALID_INPUT),
        (top.residual > tolerance * top.value, Status.UNRESOLVED),
    )
    status = worst_status(rate.status, own)
    figures = -jnp.log1p(-loss), 1 - loss, best_step, limit, best_momentum, smallest, largest
    return DescentRate(*nan_if_failed(status, figures), status=status)


def descent_rate(
    problem: AbstractProblem,
    w: Any,
    *,
    step_size: ArrayLike | None = None,
    momentum: ArrayLike = 0.0,
    nesterov: bool = False,
    throw: bool = True,
) -> DescentRate:
    """The rate, stability limit and best step of `gradient_descent` at the minimizer `w`.

    Without momentum a step contracts by `max |1 - step_size mu|` over the normal eigenvalues mu,
    descent diverges above `2 / mu_max`, and the best step is `2 / (mu_min + mu_max)`.

    Args:
        step_size: by default, the best one.
        momentum, nesterov: as in `optax.sgd`.

    >>> print(f"{jd.descent_rate(problem, w, step_size=0.1).contraction:.4f}")
    0.9845
    """
    step_size = None if step_size is None else as_scalar("step_size", step_size)
    momentum = as_scalar("momentum", momentum, 0, 1, "[)")
    w = checked(problem, w)
    rate = complete(usual_case_first(sharp_rate_kernel, problem, w, None))
    return call(_descent_rate, problem, w, rate, step_size, momentum, nesterov, throw=throw)
