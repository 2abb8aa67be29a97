"""What Senén Cerdà (2023), chapter 3, gives for the rate: one term of a bound, and a fit."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.numerics.fits import fit_decay
from jaxdrop.numerics.status import Result, Status, failed, first_status, nan_if_failed
from jaxdrop.problems.interface import AbstractProblem, as_kind
from jaxdrop.problems.shallow.problem import ShallowLinear

DEFAULT_WINDOW = 0.1


def _explicit_rate(problem: ShallowLinear) -> Float[Array, ""]:
    shrinkage, factor = problem.shrinkage(problem.target.dtype)
    narrow = shrinkage.rank == problem.width
    upper = jnp.where(narrow, shrinkage.singular[shrinkage.rank - 1], shrinkage.threshold)
    rate = 2 * factor * jnp.maximum(upper - shrinkage.first_unfitted, 0)
    return jnp.where(shrinkage.rank > 0, rate, jnp.nan)


def explicit_rate(problem: AbstractProblem) -> Float[Array, ""]:
    """The closed-form term of the published bound `min(explicit, zeta_W)`.

        2 (alpha - sigma_(rho+1))  if rho < width,    2 (sigma_rho - sigma_(rho+1))  otherwise

    On its own it is not a lower bound: zeta_W is often smaller, and imbalance slows a run more.

    >>> print(f"{jd.explicit_rate(problem):.4f}")
    0.2471
    """
    problem = as_kind(ShallowLinear, problem, "use sharp_rate")
    return call(_explicit_rate, problem)


class WindowFit(Result):
    """The fit `exp(log_amplitude - value t)`, and the standard `error` of its rate."""

    value: Float[Array, ""]
    error: Float[Array, ""]
    log_amplitude: Float[Array, ""]


def window_fit_kernel(run: Trajectory, fraction: Any = DEFAULT_WINDOW) -> WindowFit:
    times, norms = run.times, run.gradient_norms
    fresh = jnp.diff(times, prepend=-jnp.inf) > 0
    # Past rounding the norm is noise, so the run counts as ending there.
    above_noise = norms > 10 * run.gradient_noise
    end = jnp.max(times, where=above_noise, initial=0)
    used = fresh & above_noise & (times >= (1 - jnp.asarray(fraction, times.dtype)) * end)
    status = first_status(
        (failed(run.status), run.status), (jnp.sum(used) < 2, Status.TOO_FEW_RECORDS)
    )
    return WindowFit(*nan_if_failed(status, fit_decay(times, norms, used)), status=status)


def window_fit(
    run: Trajectory, *, fraction: ArrayLike = DEFAULT_WINDOW, throw: bool = True
) -> WindowFit:
    """Fit `a exp(-beta t)` to the gradient norm over the last `fraction` of a run.

    Records at the level of rounding do not count as part of the run.

    This is the published estimate. It is not the asymptotic rate when the slowest mode holds a
    small share of the error; `simulated_rate` is.

    >>> run = jd.gradient_flow(problem, jd.sample_weights(key, problem, std=1e-3, around=w))
    >>> print(f"{jd.window_fit(run).value:.2f}")
    0.15
    """
    return call(window_fit_kernel, run, as_scalar("fraction", fraction, 0, 1, "(]"), throw=throw)
