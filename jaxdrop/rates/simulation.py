"""The rate by renormalised simulation of the nonlinear flow.

This is the independent witness: it sees the problem through its gradient alone. From a small
displacement of the limit it runs the flow for a window of time, then starts again from the final
gradient, which has no part along the minimizers.

1. A scouting run from a random displacement finds the time scale of the slowest mode.
2. Windows of that length isolate the mode. Plain restarts would sit on a plateau when slow modes
   cluster, so each start is made orthogonal to the earlier ones and the best mix is taken.
3. The flow is started along that mode, and the slope of its log gradient norm is the rate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxdrop.dynamics.flow import gradient_flow
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.chebyshev import Chebyshev
from jaxdrop.numerics.lanczos import top_eigenpair
from jaxdrop.numerics.status import (
    Result,
    Status,
    failed,
    first_status,
    nan_if_failed,
)
from jaxdrop.problems.coordinates import AbstractCoordinates
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.results import with_sampling_error

# Displacements, relative to the problem's unit of length.
_SCOUT_SIZE, _PROBE_SIZE = 3e-3, 1e-6
# The slowest rate that a window can cover, relative to the largest curvature.
_LEAST_RATE = 1e-9
# A window lasts this many decay times of the slowest mode.
_DECAY_TIMES = 3.0
# Equal steps make a window one fixed function of the Hessian, with exactly its eigenvectors.
# By the last quarter they have shrunk each stiff mode to 0.39^21 = 3e-9 of its size, or to
# 0.59^21 where the problem is so mild that two stages do.
_STEPS_PER_QUARTER = 7
_REFINEMENT = 4
# With fewer than about ten stages, the solver's error depends on their number. That would spoil
# the extrapolation of the measured slope, but not the search for the mode.
_LEAST_STIFFNESS = 40.0
_MAX_WINDOWS, _MAX_SEARCHES = 200, 4
_RELATIVE_ERROR = 1e-2


class SimulatedRate(Result):
    """The measured decay rate, and an estimate of its absolute `error`.

    Attributes:
        sampling_error: the share of `error` that fixed masks cause; `None` for an exact risk.
    """

    value: Float[Array, ""]
    error: Float[Array, ""]
    sampling_error: Float[Array, ""] | None = None


class _Window(NamedTuple):
    displacement: Any
    gradient: Any
    norms: Float[Array, " 4"]
    slopes: Float[Array, " 3"]


class _Neighbourhood(eqx.Module):
    """The flow near a limit, in terms of the displacement from it."""

    coordinates: AbstractCoordinates
    limit: Any
    # The limit's own tiny gradient. Taking it off makes the limit an exact equilibrium.
    residual: Any
    curvature: Float[Array, ""]
    noise: Float[Array, ""]
    length: Float[Array, ""]

    def covers(self, rate: Array) -> Bool[Array, ""]:
        return rate > _LEAST_RATE * self.curvature

    def displaced(self, direction: Any, size: float) -> Any:
        return trees.scale(size * self.length / trees.norm(direction), direction)

    def window(
        self, displacement: Any, duration: Array, refinement: Array | int = 1, stiffness: float = 0
    ) -> _Window:
        """Run for `duration`, with the stages that a step of at least this `stiffness` needs.

        The gradient is averaged over each quarter, to quiet its rounding.
        """

        def field(t: Any, y: Any, args: Any) -> Any:
            return trees.subtract(
                self.residual, self.coordinates.gradient(trees.add(self.limit, y))
            )

        term, solver, steps = diffrax.ODETerm(field), Chebyshev(), _STEPS_PER_QUARTER * refinement
        size = duration / jnp.asarray(4 * steps, duration.dtype)
        radius = jnp.maximum(self.curvature, stiffness / size)

        # The solver's last evaluation is dropped, which leaves one copy fewer to compile.
        def step(index: Array, y: Any) -> Any:
            return solver.step(term, 0, size, y, radius, field(0, y, None), False)[0]

        def quarter(y: Any, _: None) -> tuple[Any, Any]:
            later = jax.lax.fori_loop(0, steps, step, y)
            return later, trees.scale(4 / duration, trees.subtract(y, later))

        displacement, gradients = jax.lax.scan(quarter, displacement, length=4)
        norms = jax.vmap(trees.norm)(gradients)
        slopes = -jnp.diff(jnp.log(norms)) * 4 / duration
        return _Window(displacement, jax.tree.map(lambda x: x[-1], gradients), norms, slopes)


class _Estimate(NamedTuple):
    direction: Any
    rate: Float[Array, ""]
    error: Float[Array, ""]


def _duration(estimate: _Estimate, active: Bool[Array, ""]) -> Float[Array, ""]:
    """Under vmap a finished lane runs on; with no time to cover, it holds up no other."""
    return jnp.where(active, _DECAY_TIMES / estimate.rate, 0)


def _scout(key: PRNGKeyArray, near: _Neighbourhood) -> tuple[_Estimate, Bool[Array, ""]]:
    """Run until the gradient nears rounding. Returns the last slope, and whether the run escaped.

    A restart from the gradient favours fast modes, so only this unbroken run can show that no
    much slower mode hides under the others.
    """
    # A symmetric displacement would never excite some modes.
    start = near.displaced(trees.normal_like(key, near.limit), _SCOUT_SIZE)

    # The true flow: far from the limit, the limit's residual would be a drift that never decays.
    near = eqx.tree_at(lambda n: n.residual, near, trees.scale(0, near.residual))

    def escaped(displacement: Any) -> Bool[Array, ""]:
        return ~(trees.norm(displacement) < 10 * _SCOUT_SIZE * near.length)

    def going(carry: tuple[Any, _Estimate, Array, Array]) -> Bool[Array, ""]:
        displacement, estimate, audible, windows = carry
        return (
            audible & ~escaped(displacement) & near.covers(estimate.rate) & (windows < _MAX_WINDOWS)
        )

    def advance(carry: tuple[Any, _Estimate, Array, Array]) -> tuple[Any, _Estimate, Array, Array]:
        displacement, estimate, _, windows = carry
        window = near.window(displacement, _duration(estimate, going(carry)))
        audible = window.norms[-1] > 30 * near.noise
        rate = jnp.clip(window.slopes[-1], estimate.rate / 8, estimate.rate)
        latest = _Estimate(window.gradient, rate, estimate.error)
        return window.displacement, trees.where(audible, latest, estimate), audible, windows + 1

    first = _Estimate(start, near.curvature, jnp.full_like(near.curvature, jnp.inf))
    carry = start, first, jnp.array(True), jnp.array(0)
    displacement, estimate, _, _ = jax.lax.while_loop(going, advance, carry)
    return estimate, escaped(displacement)


def _isolate_and_measure(near: _Neighbourhood, start: Any, duration: Array) -> _Estimate:
    size = _PROBE_SIZE * near.length
    mode = top_eigenpair(
        lambda direction: near.window(trees.scale(size, direction), duration).gradient,
        start,
        tolerance=1e-6,
        size=10,
        max_cycles=30,
    )
    start = near.displaced(mode.vector, _PROBE_SIZE)
    refinements = jnp.array([1, _REFINEMENT])
    windows = jax.lax.map(lambda n: near.window(start, duration, n, _LEAST_STIFFNESS), refinements)
    coarse, fine = windows.slopes[:, -1]
    # The solver is of second order, which gives the error of the finer run.
    stepping = (fine - coarse) / (_REFINEMENT**2 - 1)
    drift = jnp.abs(fine - windows.slopes[1, -2])
    unsettled = mode.residual / jnp.abs(mode.value)
    return _Estimate(mode.vector, fine + stepping, jnp.abs(stepping) + drift + unsettled * fine)


def rate_at_limit(
    key: PRNGKeyArray, problem: AbstractProblem, run: Trajectory, reduce: Callable[..., Any]
) -> SimulatedRate:
    """The simulated rate where `run` has converged. `reduce` is the problem's `limit_reduction`."""
    limit, dtype = run.weights, trees.dtype_of(run.weights)
    if dtype != jnp.float64:
        # The scouting run needs ten digits between its start and rounding.
        blank = jnp.array(jnp.nan, dtype)
        return SimulatedRate(blank, blank, status=jnp.int32(Status.NEEDS_FLOAT64))
    coordinates, state = reduce(problem, limit)
    length, gradient_unit = problem.units(limit)
    noise = coordinates.gradient_noise(state) + trees.epsilon(state) * gradient_unit
    curvature = 1.05 * coordinates.curvature_bound(state)
    near = _Neighbourhood(coordinates, state, coordinates.gradient(state), curvature, noise, length)
    scouted, escaped = _scout(key, near)

    def too_short(carry: tuple[_Estimate, Array, Array]) -> Bool[Array, ""]:
        """A window well under the decay time found might have favoured a faster mode."""
        estimate, assumed, searches = carry
        return (
            near.covers(estimate.rate)
            & (estimate.rate < 0.7 * assumed)
            & (searches < _MAX_SEARCHES)
        )

    def search(carry: tuple[_Estimate, Array, Array]) -> tuple[_Estimate, Array, Array]:
        estimate, _, searches = carry
        duration = _duration(estimate, too_short(carry))
        return _isolate_and_measure(near, estimate.direction, duration), estimate.rate, searches + 1

    assumed = jnp.where(escaped, 0, 2 * scouted.rate)
    estimate, assumed, _ = jax.lax.while_loop(too_short, search, (scouted, assumed, jnp.array(0)))
    settled = (estimate.error <= _RELATIVE_ERROR * estimate.rate) & (estimate.rate >= 0.7 * assumed)
    status = first_status(
        (failed(run.status), run.status),
        (~(length > 0), Status.INVALID_INPUT),
        (escaped, Status.NOT_A_MINIMIZER),
        (~settled, Status.UNRESOLVED),
    )
    rate = SimulatedRate(*nan_if_failed(status, (estimate.rate, estimate.error)), status=status)
    mode = coordinates.expand(estimate.direction)
    return with_sampling_error(rate, problem.sampling_error(limit, mode, rate.value))


def simulated_rate(
    key: PRNGKeyArray, problem: AbstractProblem, w0: Any, *, throw: bool = True
) -> SimulatedRate:
    """The asymptotic rate of the flow from `w0`, measured as one measures a Lyapunov exponent.

    It runs the flow to its limit, then times the decay of small displacements from there. The
    value comes from gradients alone, and nothing of `sharp_rate`. It needs float64.

    >>> print(f"{jd.simulated_rate(key, problem, w).value:.4f}")
    0.1211
    """
    run = gradient_flow(problem, w0, throw=False)
    return call(rate_at_limit, key, problem, run, problem.limit_reduction(), throw=throw)
