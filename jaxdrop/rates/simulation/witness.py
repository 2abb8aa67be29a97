"""The simulated rate at a run's limit, by the cheaper kind of step that can measure it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from jaxdrop.dynamics.flow import gradient_flow
from jaxdrop.dynamics.implicit import break_even_stages, is_cheap
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import raise_on_failure
from jaxdrop.numerics.stages import Job, Request, complete, may_hold
from jaxdrop.numerics.status import Result, Status, nan_if_failed, worst_status
from jaxdrop.problems.coordinates import AbstractCoordinates
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.results import with_sampling_error
from jaxdrop.rates.simulation.explicit import ExplicitNeighbourhood
from jaxdrop.rates.simulation.implicit import ImplicitNeighbourhood
from jaxdrop.rates.simulation.neighbourhood import Estimate


class SimulatedRate(Result):
    """The measured decay rate, and an estimate of its absolute `error`.

    Attributes:
        linearised: whether the mode was timed under the gradient's derivative. That is done where
            it is so slow that rounding would swamp the change of the gradient itself.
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
    return with_sampling_error(rate, problem.sampling_error(run.weights, mode, rate.value))


def _implicitly(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    run: Trajectory,
    coordinates: AbstractCoordinates,
    state: Any,
    active: Array,
) -> SimulatedRate:
    curvature = coordinates.curvature(state)
    assert curvature is not None
    near = ImplicitNeighbourhood.of(coordinates, state, curvature, active & run.ok)
    found, status = near.slowest(key)
    return _reported(problem, run, found, status, coordinates.expand(near.unravel(found.direction)))


def _simulate(
    key: PRNGKeyArray, problem: AbstractProblem, run: Trajectory, reduce: Callable[..., Any]
) -> tuple[SimulatedRate, Bool[Array, ""] | None]:
    """The rate, and whether it is too slow for explicit steps; `None` if there are no others."""
    if (dtype := trees.dtype_of(run.weights)) != jnp.float64:
        # The scouting run needs ten digits between its start and rounding.
        blank, status = jnp.array(jnp.nan, dtype), jnp.int32(Status.NEEDS_FLOAT64)
        return SimulatedRate(blank, blank, linearised=jnp.array(False), status=status), None
    coordinates, state = reduce(problem, run.weights)
    curvature = coordinates.curvature(state)
    if curvature is not None and is_cheap(curvature):
        return _implicitly(key, problem, run, coordinates, state, jnp.array(True)), None
    most_stages = None if curvature is None else break_even_stages(curvature)
    near = ExplicitNeighbourhood.of(
        coordinates, state, problem.units(run.weights), most_stages, run.ok & ~run.stiff
    )
    found, status = near.slowest(key)
    status = jnp.where(near.length > 0, status, int(Status.INVALID_INPUT))
    rate = _reported(problem, run, found, status, coordinates.expand(found.direction))
    return rate, None if curvature is None else rate.status == int(Status.UNRESOLVED)


def _simulate_again(
    key: PRNGKeyArray, problem: AbstractProblem, run: Trajectory, first: SimulatedRate, slow: Array
) -> SimulatedRate:
    return trees.where(
        slow, _implicitly(key, problem, run, *problem.reduce(run.weights), slow), first
    )


def rate_at_limit(key: Any, problem: AbstractProblem, run: Trajectory, cost: float = 0.0) -> Job:
    """The simulated rate where `run` has converged."""
    rate, slow = yield Request(_simulate, (key, problem, run, problem.limit_reduction()), cost)
    if slow is not None and may_hold(slow):
        rate = yield Request(_simulate_again, (key, problem, run, rate, slow))
    return rate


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
    return raise_on_failure(complete(rate_at_limit(key, problem, run)), throw)
