"""How long training takes to come near its final risk."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.dynamics.convergence import to_limit
from jaxdrop.dynamics.settings import Settings
from jaxdrop.dynamics.trajectory import DEFAULT_RECORDS, Trajectory
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call, raise_on_failure
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.numerics.stages import complete
from jaxdrop.numerics.status import (
    Result,
    Status,
    at_precision,
    first_status,
    nan_if_failed,
    worst_status,
)
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.training.noise_floor import Floor, Noise, floor_of, noise_at_limit

# An excess must be this many times the risk's rounding.
_LEAST_EXCESS = 1e3
# The share by which the flow's own steps may be off in time.
_FLOW_ERROR = 2e-3


class TimeTo(Result):
    """The flow time `value` until the risk is within an excess of its limit `final_risk`.

    Attributes:
        error: an estimate of its absolute error.
        steps: how many steps of SGD that takes; `None` without a `step_size`.
        steps_error: how many more it may take. A step near the stable one slows the stiff modes.
        floor: their `noise_floor`, which the time allows for; `None` without a `step_size`.
    """

    value: Float[Array, ""]
    error: Float[Array, ""]
    final_risk: Float[Array, ""]
    steps: Float[Array, ""] | None
    steps_error: Float[Array, ""] | None
    floor: Float[Array, ""] | None

    def detail(self) -> str:
        return f"it is {self.floor:.3g}" if self.status == int(Status.UNDER_THE_FLOOR) else ""


def _risk(problem: AbstractProblem, w: Any) -> Float[Array, ""]:
    return problem.risk(w)


def _goal(whole: Trajectory, excess: Any, floor: Floor | None) -> Float[Array, ""]:
    """The risk that the flow must reach. Where it cannot, any risk will do."""
    final = whole.observed[-1]
    left = jnp.asarray(excess, final.dtype) - (0 if floor is None else floor.value)
    return jnp.where(whole.ok & (left > 0), final + left, jnp.inf)


def _time_to(
    whole: Trajectory, run: Trajectory, excess: Any, step_size: Any, floor: Floor | None
) -> TimeTo:
    final, goal = whole.observed[-1], _goal(whole, excess, floor)
    after = jnp.argmax(run.observed <= goal)
    pair = jnp.stack([jnp.maximum(after - 1, 0), after])
    start, end = run.times[pair]
    # Near a final risk of zero, it is the flow's own end that blurs it.
    rounding = trees.epsilon(final) * jnp.abs(final)
    rounding += tolerances(final).gradient ** 2 * jnp.abs(whole.observed[0] - final)
    gaps = jnp.maximum(jnp.append(run.observed[pair], goal) - final, rounding)
    # Between two records the excess falls about exponentially.
    share, linear = ((x[0] - x[2]) / (x[0] - x[1]) for x in (jnp.log(gaps), gaps))
    value = jnp.where(after > 0, start + share * (end - start), 0)
    error = jnp.where(after > 0, jnp.abs(share - linear) * (end - start) + _FLOW_ERROR * value, 0)
    own = first_status(
        (~(excess > 0), Status.INVALID_INPUT),
        (jnp.isinf(goal), Status.UNDER_THE_FLOOR),
        (goal - final < _LEAST_EXCESS * rounding, at_precision(final.dtype, Status.ROUNDING)),
    )
    status = worst_status(whole.status, *([] if floor is None else [floor.status]), own, run.status)
    value, error = nan_if_failed(status, (value, error))
    flow = value, error, nan_if_failed(whole.status, final)
    if floor is None:
        return TimeTo(*flow, None, None, None, status=status)
    step = jnp.asarray(step_size, value.dtype)
    more = error / step + value / (floor.stable_step - step)
    return TimeTo(*flow, jnp.ceil(value / step), more, floor.value, status=status)


def flow_of_risk(problem: AbstractProblem, w0: Any, goal: Array | None = None) -> Trajectory:
    """It ends at the risk `goal`, or else at its limit. Both are one kernel."""
    goal = jax.device_put(trees.dtype_of(w0).type("-inf")) if goal is None else goal
    return complete(to_limit(problem, w0, Settings(goal=goal), DEFAULT_RECORDS, _risk))


def time_along(
    problem: AbstractProblem,
    w0: Any,
    whole: Trajectory,
    excess: Any,
    step_size: Any,
    noise: Noise | None,
) -> TimeTo:
    """Given the `whole` flow from `w0`, and the `noise` at its limit. A failure is returned."""
    floor = noise and call(floor_of, noise, step_size, throw=False)
    run = flow_of_risk(problem, w0, call(_goal, whole, excess, floor))
    return call(_time_to, whole, run, excess, step_size, floor, throw=False)


def time_to(
    problem: AbstractProblem,
    w0: Any,
    *,
    excess: ArrayLike,
    step_size: ArrayLike | None = None,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    throw: bool = True,
) -> TimeTo:
    """The flow time from `w0` until the risk is within `excess` of its limit.

    Over a small step size, that is the number of steps that SGD takes on average. It is often far
    less than the rate suggests, since the slowest mode may hardly change the risk.

    Args:
        excess: absolute, in the units of the risk.
        step_size, batch_size, key: with these it counts the `steps` of SGD, and allows for their
            `noise_floor`. If that is above `excess`, the status is `UNDER_THE_FLOOR`.

    >>> w0 = jd.sample_weights(key, problem, std=0.1)
    >>> time = jd.time_to(problem, w0, excess=0.01).value
    >>> there = jd.gradient_flow(problem, w0, t1=time).weights
    >>> print(f"{jd.risk(problem, there) - jd.minimum_risk(problem):.3f}")
    0.010
    """
    w0, excess = checked(problem, w0), as_scalar("excess", excess)
    if (step_size is None) != (key is None) or (step_size is None and batch_size is not None):
        raise ValueError(
            "to count the steps of SGD, give a step_size and a key for its noise floor"
        )
    step_size = None if step_size is None else as_scalar("step_size", step_size)
    whole = flow_of_risk(problem, w0)
    noise = None if key is None else noise_at_limit(key, problem, whole, batch_size)
    return raise_on_failure(time_along(problem, w0, whole, excess, step_size, noise), throw)
