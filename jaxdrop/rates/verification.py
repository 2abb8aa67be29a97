"""Both rates for the limit that a run really reaches."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from jaxdrop.dynamics.convergence import to_limit, to_limit_in_pieces
from jaxdrop.dynamics.settings import DEFAULT_MAX_STEPS, Settings
from jaxdrop.dynamics.trajectory import DEFAULT_RECORDS, Trajectory
from jaxdrop.numerics.calls import compiling_together, raise_on_failure
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.numerics.stages import Job, Request, complete, may_hold, usual_case_first
from jaxdrop.numerics.status import Result, nan_if_failed, worst_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.results import Rate
from jaxdrop.rates.eigenvalue import sharp_rate_kernel
from jaxdrop.rates.published import window_fit_kernel
from jaxdrop.rates.simulation.witness import SimulatedRate, at_a_limit, rate_at_limit

DEFAULT_TOLERANCE = 1e-3
_GRADIENTS_PER_REPORT = 1000


class Pieces(NamedTuple):
    """A flow is cut after about this many `gradients`, to report its `progress`."""

    gradients: int
    progress: Callable[[str], None]


class Verification(Result):
    """The rate at a run's limit, three ways. If any stage fails, both rates are NaN.

    Attributes:
        eigenvalue: the exact rate; `rate` has its details.
        simulated: the measured rate, with the absolute error `simulated_error`.
        linearised: whether that was timed under the linearised flow: in float32, or if very slow.
        window_fit: the published estimate. It is NaN for a run that starts at its limit.
        difference: `|simulated - eigenvalue| / eigenvalue`.
        detectable: the least `difference` that counts as a disagreement: the tolerance, plus the
            sampling error of the difference if the masks are sampled.
        agrees: whether `difference` is within that. Disagreement is a finding, not a failure.
        run: the flow's `Trajectory`.
    """

    eigenvalue: Float[Array, ""]
    simulated: Float[Array, ""]
    simulated_error: Float[Array, ""]
    linearised: Bool[Array, ""]
    window_fit: Float[Array, ""]
    difference: Float[Array, ""]
    detectable: Float[Array, ""]
    agrees: Bool[Array, ""]
    rate: Rate
    run: Trajectory

    @property
    def value(self) -> Float[Array, "*batch"]:
        """The rate: the `eigenvalue`, which is the more accurate of the two."""
        return self.eigenvalue

    @property
    def error(self) -> Float[Array, "*batch"]:
        """An estimate of its absolute error."""
        return jnp.where(self.ok, self.rate.error, jnp.nan)

    @property
    def weights(self) -> Any:
        """The limit, or where the run stopped."""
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
    # The two sets of masks are independent.
    sampling = sum((error / rate.value) ** 2 for error in errors) ** 0.5
    detectable = jnp.asarray(tolerance, difference.dtype) + sampling
    status = worst_status(run.status, rate.status, simulated.status)
    return Verification(
        *nan_if_failed(status, (rate.value, simulated.value, simulated.error)),
        linearised=simulated.linearised,
        window_fit=window_fit_kernel(run).value,
        difference=difference,
        detectable=detectable,
        agrees=difference <= detectable,
        rate=rate,
        run=run,
        status=status,
    )


def _blamed_on_rounding(rate: Rate) -> Rate:
    return dataclasses.replace(rate, status=at_a_limit(rate.status))


def rates_from_start(
    key: Any,
    problem: AbstractProblem,
    w0: Any,
    settings: Settings,
    pieces: Pieces | None,
    *,
    eigenvalue: bool = True,
    simulated: bool = True,
) -> Job:
    """The flow, its limit and the rates there: the job of `verify`, the command and each sweep row.

    It returns the trajectory and the two rates, with `None` for one that is not asked for.
    """

    def limit(problem: AbstractProblem, start: Any) -> Job:
        flow = problem, start, settings, DEFAULT_RECORDS, None
        return to_limit_in_pieces(*pieces, *flow) if pieces else to_limit(*flow)

    def unless_failed(status: Any, w: Any) -> Job:
        """NaN ends the next stage at once."""
        return (yield Request(nan_if_failed, (status, w))) if may_hold(status) else w

    report = pieces.progress if pieces else lambda text: None
    run, rate = (yield from limit(problem, w0)), None
    if eigenvalue:
        report("rate by eigenvalue")
        end = yield from unless_failed(run.status, run.weights)
        rate = yield from usual_case_first(sharp_rate_kernel, problem, end, None)
        if not tolerances(run.times).differences:
            rate = yield Request(_blamed_on_rounding, (rate,))
    if not simulated:
        return run, rate, None
    witness, its_run = problem.curvature(run.weights).resampled(key).problem, run
    if witness is not problem:
        start = yield from unless_failed((rate or run).status, run.weights)
        its_run = yield from limit(witness, start)
    report("rate by simulation")
    return run, rate, (yield from rate_at_limit(key, witness, its_run, rate and rate.status))


def _compared(tolerance: Any, *arguments: Any) -> Job:
    results = yield from rates_from_start(*arguments)
    return (yield Request(compare, (*results, tolerance)))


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

    def job(report: Callable[[str], None] | None) -> Job:
        pieces = None if report is None else Pieces(_GRADIENTS_PER_REPORT, report)
        return _compared(tolerance, key, problem, w0, settings, pieces)

    if progress:
        progress("compiling")
    with compiling_together((key, problem, w0, tolerance)) as prepare:
        complete(job(progress and (lambda text: None)), prepare)
    return raise_on_failure(complete(job(progress)), throw)
