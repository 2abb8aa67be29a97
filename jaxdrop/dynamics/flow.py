"""The gradient flow."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxdrop.dynamics.adjoint import Inputs, differentiable_flow
from jaxdrop.dynamics.convergence import to_limit
from jaxdrop.dynamics.implicit import break_even_stages
from jaxdrop.dynamics.integrator import Run
from jaxdrop.dynamics.nonstiff import NonstiffIntegrator
from jaxdrop.dynamics.settings import DEFAULT_MAX_STEPS, Settings
from jaxdrop.dynamics.trajectory import (
    DEFAULT_RECORDS,
    Observer,
    Record,
    Trajectory,
    as_trajectory,
    take_record,
    with_derivative_of,
)
from jaxdrop.numerics import trees
from jaxdrop.numerics.branches import in_any_lane
from jaxdrop.numerics.calls import call, raise_on_failure
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.stages import complete
from jaxdrop.numerics.status import Status, first_status
from jaxdrop.problems.interface import AbstractProblem, checked


def _fixed_length(observe: Observer | None, inputs: Inputs) -> Trajectory:
    problem, w0, times, settings = inputs
    explicit, implicit, run = settings.start(problem, w0)
    integrator = explicit or implicit
    assert integrator is not None
    hessian_at: Any = integrator.coordinates.hessian

    nonstiff, early = None, None
    if explicit and settings.solver is None and settings.constraint is None:
        nonstiff, early = NonstiffIntegrator.of(explicit, run, times[-1])

    def with_break_even(stages: Array, run: Run, time: Array) -> Array:
        """It can cost a hundred gradients, so it waits for a step that Tsit5 does not take."""
        needed = (stages == 0) & (run.time < time)
        return jax.lax.cond(
            in_any_lane(needed),
            lambda: jnp.where(needed, break_even_stages(hessian_at(run.state)), stages),
            lambda: stages,
        )

    def segment(runs: tuple[Any, Run, Any, Any], time: Array) -> tuple[tuple[Any, ...], Record]:
        early, run, memory, stages = runs
        early, run = nonstiff.lead(early, run, time) if nonstiff else (early, run)
        if explicit:
            stages = with_break_even(stages, run, time) if implicit else None
            run = dataclasses.replace(explicit, most_stages=stages).advance(run, time, time)
        if implicit:
            later = implicit.reach(run._replace(solver_state=memory), time)
            run, memory = later._replace(solver_state=run.solver_state), later.solver_state
        state = nonstiff.state_at(early, run, time) if nonstiff else run.state
        record = take_record(
            problem, integrator.coordinates, state, jnp.minimum(time, run.time), observe
        )
        return (early, run, memory, stages), record

    memory = implicit.resume(run).solver_state if implicit else None
    stages = jnp.zeros_like(run.time) if implicit else None
    (_, run, memory, _), records = jax.lax.scan(segment, (early, run, memory, stages), times)
    stopped = (
        implicit.status(run._replace(solver_state=memory)) if implicit else integrator.status(run)
    )
    broken = jnp.isin(stopped, jnp.array([Status.INVALID_INPUT, Status.DIVERGED], jnp.int32))
    status = first_status(
        (~((times[-1] >= 0) & jnp.isfinite(times[-1])), Status.INVALID_INPUT),
        ((run.time < times[-1]) | broken, stopped),
    )
    return as_trajectory(integrator.coordinates, run.state, records, run.steps, status, run.stiff)


def _flow_for(
    problem: AbstractProblem,
    w0: Any,
    t1: Any,
    settings: Settings,
    records: int,
    observe: Observer | None,
) -> Trajectory:
    dtype = trees.dtype_of(w0)
    times = jnp.asarray(t1, dtype) * jnp.linspace(0, 1, records, dtype=dtype)
    return with_derivative_of(
        functools.partial(differentiable_flow, observe),
        functools.partial(_fixed_length, observe),
        (problem, w0, times, settings),
    )


def gradient_flow(
    problem: AbstractProblem,
    w0: Any,
    *,
    t1: ArrayLike | None = None,
    constraint: Any = None,
    solver: Any = None,
    rtol: ArrayLike | None = None,
    max_steps: int = DEFAULT_MAX_STEPS,
    records: int = DEFAULT_RECORDS,
    observe: Observer | None = None,
    throw: bool = True,
) -> Trajectory:
    """Solve `dW/dt = -grad D(W)` from `w0`. Memory does not grow with the number of steps.

    Args:
        t1: the final time; such a flow has a reverse-mode derivative. Without it the flow runs
            until the gradient's norm is under 1e-12 of the problem's unit, or 1e-5 in float32.
        constraint: a `Box` or a `Ball` that confines the flow. The start is projected on it, and
            `gradient_norms` are those of the projected gradient. Such a flow has no derivative.
        solver: a diffrax solver for ODEs. By default the flow takes `Chebyshev` steps, and
            implicit ones where those are cheaper. With `t1` it starts with Tsit5.
        rtol: a step's error relative to the weights: 3e-7 by default, and 1e-5 in float32 and
            for implicit steps without `t1`.
        max_steps: the number of steps at which the run gives up.
        records: how many records to keep. With `t1` they are evenly spaced from 0.
        observe: a function `(problem, w) -> pytree` to record, such as `risk`.

    >>> run = jd.gradient_flow(problem, jd.sample_weights(key, problem, std=0.1))
    >>> print(run.gradient_norms[-1] < 1e-12)
    True
    """
    w0, settings = checked(problem, w0), Settings(solver, rtol, max_steps, constraint)
    records = as_count("records", records, least=2)
    if t1 is None:
        return raise_on_failure(complete(to_limit(problem, w0, settings, records, observe)), throw)
    t1 = as_scalar("t1", t1, ends="[)")
    return call(_flow_for, problem, w0, t1, settings, records, observe, throw=throw)
