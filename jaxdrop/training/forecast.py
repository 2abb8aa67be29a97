"""Advice for dropout SGD at one batch size, as `jaxdrop verify --batch-size` reports it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.numerics.calls import call, raise_on_failure
from jaxdrop.problems.interface import checked
from jaxdrop.problems.linear.deep import DeepLinear
from jaxdrop.rates.eigenvalue import slowest_mode
from jaxdrop.training.noise_floor import floor_of, noise_at_limit
from jaxdrop.training.stability import StableStep
from jaxdrop.training.time_to import TimeTo, flow_of_risk, time_along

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
    key: PRNGKeyArray, problem: DeepLinear, w0: Any, batch_size: int | None, step_size: float | None
) -> Forecast:
    whole = flow_of_risk(problem, w0 := checked(problem, w0))
    noise = noise_at_limit(key, problem, raise_on_failure(whole), batch_size)
    stable, risks = raise_on_failure(noise.stable), np.asarray(whole.observed)
    excess = _NEAR * float(max(risks[-1], _NEAR_ZERO * risks[0]))
    if step_size is None:
        step_size = _STEP_SHARE * float(stable.value)
        floor = call(floor_of, noise, np.asarray(step_size)).value
        step_size *= _FLOOR_SHARE * excess / max(float(floor), _FLOOR_SHARE * excess)
    time = time_along(problem, w0, whole, np.asarray(excess), np.asarray(step_size), noise)
    return Forecast(stable, step_size, excess, time)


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
