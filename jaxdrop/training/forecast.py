"""Advice for dropout SGD at one batch size, as `jaxdrop verify --batch-size` reports it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.numerics.calls import call
from jaxdrop.problems.interface import risk
from jaxdrop.problems.linear.deep import DeepLinear
from jaxdrop.rates.eigenvalue import slowest_mode
from jaxdrop.training.noise_floor import noise_floor
from jaxdrop.training.stability import StableStep, stable_step
from jaxdrop.training.time_to import TimeTo, time_to

# Training is done within a share of the final risk, taken as at least a share of the first.
_NEAR, _NEAR_ZERO = 0.01, 1e-6
# The default step is at most this share of the stable one, and its floor this share of the excess.
_STEP_SHARE, _FLOOR_SHARE = 0.25, 0.5
# Weight decay gives a rate of at most four times itself, in rescaling a unit.
_MOST_FROM_DECAY = 4.01


class Forecast(NamedTuple):
    """`time` is until the risk is within `excess` of its limit, at `step_size`."""

    stable: StableStep
    step_size: float
    excess: float
    time: TimeTo


def forecast(
    key: PRNGKeyArray,
    problem: DeepLinear,
    w0: Any,
    limit: Any,
    batch_size: int | None,
    step_size: float | None,
) -> Forecast:
    stable = stable_step(key, problem, limit, batch_size=batch_size)
    excess = _NEAR * max(float(risk(problem, limit)), _NEAR_ZERO * float(risk(problem, w0)))
    if step_size is None:
        step_size = _STEP_SHARE * float(stable.value)
        floor = noise_floor(key, problem, limit, step_size=step_size, batch_size=batch_size).value
        step_size *= _FLOOR_SHARE * excess / max(float(floor), _FLOOR_SHARE * excess)
    noise: dict[str, Any] = {"key": key, "step_size": step_size, "batch_size": batch_size}
    return Forecast(
        stable, step_size, excess, time_to(problem, w0, excess=excess, throw=False, **noise)
    )


def _curvature_of_fit(problem: DeepLinear, w: Any, direction: Any) -> Float[Array, ""]:
    """Twice the mean square of the predictions' change."""
    change = jax.jvp(problem.pooled_predictions, (w,), (direction,))[1]
    return 2 * jnp.sum(change**2) / optax.tree.vdot(direction, direction)


def cause_of_rate(problem: DeepLinear, limit: Any) -> str:
    """What sets the rate, in plain words."""
    mode = slowest_mode(problem, limit)
    if call(_curvature_of_fit, problem, problem.check(limit), mode.direction) > mode.value / 2:
        return "the fit to the data, along the direction that changes the predictions least"
    decay = float(mode.value) <= _MOST_FROM_DECAY * float(problem.weight_decay)
    cause = "weight decay" if decay else "the masks' noise"
    return f"{cause}, along directions that do not change the predictions"
