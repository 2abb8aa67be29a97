"""The simulated rate at a run's limit, by the cheaper kind of step that can measure it."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from jaxdrop.dynamics.flow import gradient_flow
from jaxdrop.dynamics.implicit import break_even_stages, is_cheap
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.numerics.calls import raise_on_failure
from jaxdrop.numerics.stages import Job, Request, complete, may_hold, usual_case_first
from jaxdrop.numerics.status import Result, Status, failed, nan_if_failed, worst_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.coordinates import AbstractCoordinates, Span
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.results import with_sampling_error
from jaxdrop.rates.simulation.explicit import ExplicitNeighbourhood
from jaxdrop.rates.simulation.implicit import ImplicitNeighbourhood
from jaxdrop.rates.simulation.neighbourhood import Estimate


class SimulatedRate(Result):
    """The measured decay rate, and an estimate of its absolute `error`.

    Attributes:
        linearised: whether the mode was timed under the gradient's derivative. That is done where
            rounding would swamp the change of the gradient itself: always in float32.
        sampling_error: the share of `error` that fixed masks cause; `None` for an exact risk.
    """

    value: Float[Array, ""]
    error: Float[Array, ""]
    linearised: Bool[Array, ""] = eqx.field(kw_only=True)
    sampling_error: Float[Array, ""] | None = None


def _reported(
    problem: AbstractProblem, run: Trajectory, found: Estimate, status: Int32[Array, ""], mode: Any
) -> SimulatedRate:
    status = worst_status(run.status, status)
    figures = nan_if_failed(status, (found.rate, found.error))
    rate = SimulatedRate(*figures, linearised=found.linearised, status=status)
    error = problem.curvature(run.weights).sampling_error(mode, rate.value)
    return with_sampling_error(rate, error)


def _implicitly(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    run: Trajectory,
    coordinates: AbstractCoordinates,
    state: Any,
    active: Array,
) -> SimulatedRate:
    curvature = coordinates.hessian(state)
    assert curvature is not None
    near = ImplicitNeighbourhood.of(coordinates, state, curvature, active & run.ok)
    found, status = near.slowest(key)
    return _reported(problem, run, found, status, coordinates.expand(near.unravel(found.direction)))


def _simulate(
    key: PRNGKeyArray, problem: AbstractProblem, run: Trajectory
) -> tuple[SimulatedRate, Bool[Array, ""] | None]:
    """The rate, and whether it is too slow for explicit steps; `None` if there are no others."""
    coordinates, state = problem.coordinates(run.weights, Span.RATES)
    curvature = coordinates.hessian(state)
    if curvature is not None and is_cheap(curvature):
        return _implicitly(key, problem, run, coordinates, state, jnp.array(True)), None
    most_stages = None if curvature is None else break_even_stages(curvature)
    near = ExplicitNeighbourhood.of(
        coordinates, state, coordinates.units(state), most_stages, run.ok & ~run.stiff
    )
    found, status = near.slowest(key)
    status = jnp.where(near.length > 0, status, int(Status.INVALID_INPUT))
    rate = _reported(problem, run, found, status, coordinates.expand(found.direction))
    return rate, None if curvature is None else rate.status == int(Status.UNRESOLVED)


def _simulate_again(
    key: PRNGKeyArray, problem: AbstractProblem, run: Trajectory, first: SimulatedRate, slow: Array
) -> SimulatedRate:
    return optax.tree.where(
        slow, _implicitly(key, problem, run, *problem.coordinates(run.weights), slow), first
    )


def at_a_limit(status: Int32[Array, ""]) -> Int32[Array, ""]:
    """Where a float32 flow has ended, it was rounding that left it short or unresolved."""
    doubts = jnp.array([Status.NOT_A_MINIMIZER, Status.UNRESOLVED], jnp.int32)
    return jnp.where(jnp.isin(status, doubts), int(Status.NEEDS_FLOAT64), status)


def _mode_status(problem: AbstractProblem, run: Trajectory) -> Int32[Array, ""]:
    return problem.curvature(nan_if_failed(run.status, run.weights)).slowest_mode().status


def _vetoed(rate: SimulatedRate, run: Trajectory, status: Int32[Array, ""]) -> SimulatedRate:
    status = worst_status(jnp.where(failed(status), status, 0), rate.status)
    status = worst_status(run.status, at_a_limit(status))
    value, error = nan_if_failed(status, (rate.value, rate.error))
    return dataclasses.replace(rate, value=value, error=error, status=status)


def rate_at_limit(
    key: Any, problem: AbstractProblem, run: Trajectory, mode_status: Any = None
) -> Job:
    """The simulated rate where `run` has converged.

    In float32 no run can tell a very slow mode from a direction along the minimizers. The status of
    the problem's own slowest mode, which is found if it is not given, can then veto the result.
    """
    # It costs about as much as the flow was long. Only a sweep asks, and its arrays are NumPy's.
    cost = float(np.nan_to_num(run.times[-1])) if isinstance(run.times, np.ndarray) else 0.0
    rate, slow = yield from usual_case_first(_simulate, key, problem, run, cost=cost)
    if slow is not None and may_hold(slow):
        rate = yield Request(_simulate_again, (key, problem, run, rate, slow))
    if tolerances(rate.value).tells_zeros:
        return rate
    if mode_status is None:
        mode_status = yield from usual_case_first(_mode_status, problem, run)
    return (yield Request(_vetoed, (rate, run, mode_status)))


def simulated_rate(
    key: PRNGKeyArray, problem: AbstractProblem, w0: Any, *, throw: bool = True
) -> SimulatedRate:
    """The asymptotic rate of the flow from `w0`, measured as one measures a Lyapunov exponent.

    It runs the flow to its limit, then times the decay of small displacements from there. The
    value comes from gradients alone, and nothing of `sharp_rate`. In float32 it is `linearised`,
    and is withheld where `sharp_rate` would be.

    >>> print(f"{jd.simulated_rate(key, problem, w).value:.4f}")
    0.1548
    """
    run = gradient_flow(problem, w0, throw=False)
    return raise_on_failure(complete(rate_at_limit(key, problem, run)), throw)
