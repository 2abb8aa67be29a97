"""Both rates for the limit that a run really reaches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from jaxdrop.dynamics.convergence import converge, converge_with_progress, prepare_pieces
from jaxdrop.dynamics.settings import DEFAULT_MAX_STEPS, Settings
from jaxdrop.dynamics.trajectory import DEFAULT_RECORDS, Trajectory
from jaxdrop.numerics.calls import call, compiling_together
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.numerics.status import Result, nan_if_failed, worst_status
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.results import Rate
from jaxdrop.rates.eigenvalue import sharp_rate_kernel
from jaxdrop.rates.published import window_fit_kernel
from jaxdrop.rates.simulation import SimulatedRate, rate_at_limit

DEFAULT_TOLERANCE = 1e-3


class Verification(Result):
    """The rate at a run's limit, three ways.

    Attributes:
        eigenvalue: the exact rate; `rate` has its details.
        simulated: the measured rate, with the absolute error `simulated_error`.
        window_fit: the published estimate. It is NaN for a run that starts at its limit.
        difference: `|simulated - eigenvalue| / eigenvalue`.
        agrees: whether that is within the tolerance, plus both sampling errors if there are any.
            Disagreement is a finding, not a failure.
        run: the flow's `Trajectory`.
    """

    eigenvalue: Float[Array, ""]
    simulated: Float[Array, ""]
    simulated_error: Float[Array, ""]
    window_fit: Float[Array, ""]
    difference: Float[Array, ""]
    agrees: Bool[Array, ""]
    rate: Rate
    run: Trajectory

    @property
    def weights(self) -> Any:
        """The limit."""
        return self.run.weights

    @property
    def part(self) -> Int32[Array, "*batch"]:
        """The `Part` of the spectrum that sets the rate."""
        return self.rate.part

    def detail(self) -> str:
        return self.rate.detail() if self.run.ok else self.run.detail()


def compare(run: Trajectory, rate: Rate, simulated: SimulatedRate, tolerance: Any) -> Verification:
    difference = jnp.abs(simulated.value - rate.value) / rate.value
    errors = jax.tree.leaves((rate.sampling_error, simulated.sampling_error))
    allowed = jnp.asarray(tolerance, difference.dtype) + sum(errors) / rate.value
    return Verification(
        eigenvalue=rate.value,
        simulated=simulated.value,
        simulated_error=simulated.error,
        window_fit=window_fit_kernel(run).value,
        difference=difference,
        agrees=difference <= allowed,
        rate=rate,
        run=run,
        status=worst_status(run.status, rate.status, simulated.status),
    )


def verify(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w0: Any,
    *,
    tolerance: ArrayLike = DEFAULT_TOLERANCE,
    max_steps: int = DEFAULT_MAX_STEPS,
    progress: Callable[[str], None] | None = None,
    throw: bool = True,
) -> Verification:
    """Run the flow from `w0` to its limit, and get the rate there by eigenvalue and by simulation.

    A `sampled` problem is simulated on other masks than those that give its eigenvalue.

    Args:
        tolerance: the relative difference up to which the two rates agree.
        max_steps: the number of steps at which the flow gives up.
        progress: called with a line of text as the work goes on, such as `print`.
            It cannot be used under `jit` or `vmap`.

    >>> print(jd.verify(key, problem, jd.sample_weights(key, problem, std=0.1)).agrees)
    True
    """
    w0, settings = checked(problem, w0), Settings(max_steps=max_steps)
    tolerance = as_scalar("tolerance", tolerance)

    # Stage by stage, so that each shares its compilation with the function of the same job.
    def limit(problem: AbstractProblem, start: Any) -> Trajectory:
        flow = problem, start, settings, DEFAULT_RECORDS, None
        if progress:
            return converge_with_progress(progress, *flow)
        return call(converge, *flow, throw=False)

    report = progress or (lambda text: None)
    report("compiling")
    with compiling_together((key, problem, w0, tolerance)) as prepare:
        flow = problem, w0, settings, DEFAULT_RECORDS, None
        run = prepare_pieces(prepare, *flow) if progress else prepare(converge, *flow)
        simulated = prepare(rate_at_limit, key, problem, run, problem.limit_reduction())
        rate = prepare(sharp_rate_kernel, problem, run.weights, None)
        prepare(compare, run, rate, simulated, tolerance)

    run = limit(problem, w0)
    report("rate by eigenvalue")
    rate = call(sharp_rate_kernel, problem, run.weights, None, throw=False)
    witness, its_run = problem.witness(key), run
    if witness is not problem:
        # Without a rate there is nothing to witness, and NaN ends the flow at once.
        its_run = limit(witness, nan_if_failed(rate.status, run.weights))
    report("rate by simulation")
    simulated = call(rate_at_limit, key, witness, its_run, witness.limit_reduction(), throw=False)
    return call(compare, run, rate, simulated, tolerance, throw=throw)
