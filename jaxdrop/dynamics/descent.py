"""Gradient descent on the exact risk."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxdrop.dynamics.stepping import take_steps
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
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.status import Status, first_status
from jaxdrop.problems.coordinates import Span
from jaxdrop.problems.interface import AbstractProblem, checked

# Unrolling spares the copies of the state that XLA makes once an iteration.
_UNROLL = 4


def _descend(
    inputs: tuple[AbstractProblem, Any, tuple[Any, Any]],
    *,
    optimizer: Any,
    nesterov: bool,
    steps: int,
    records: int,
    observe: Observer | None,
    reduced: bool,
) -> Trajectory:
    problem, w0, (step_size, momentum) = inputs
    dtype = trees.dtype_of(w0)
    coordinates, state = problem.coordinates(w0, Span.RUN if reduced else Span.ALL)
    if optimizer is None:
        optimizer = optax.sgd(step_size, momentum, nesterov)

    def step(_: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, memory = carry
        updates, memory = optimizer.update(coordinates.gradient(state), memory, state)
        return optax.apply_updates(state, updates), memory

    def record(count: Array, carry: tuple[Any, Any]) -> tuple[Any, Record]:
        time = count.astype(dtype) * (1 if step_size is None else step_size)
        return carry, take_record(problem, coordinates, carry[0], time, observe)

    run = take_steps(
        step,
        record,
        lambda carry: trees.all_finite(carry[0]),
        (state, optimizer.init(state)),
        steps=steps,
        records=records,
        unroll=_UNROLL,
    )
    broken = ~jnp.isfinite(run.records.gradient_norm + run.records.time)
    backwards = step_size is not None and step_size <= 0
    status = first_status(
        (broken[0] | backwards, Status.INVALID_INPUT), (broken.any() | ~run.sound, Status.DIVERGED)
    )
    return as_trajectory(coordinates, run.carry[0], run.records, run.steps, status)


def _gradient_descent(
    problem: AbstractProblem, w0: Any, step_size: Any, momentum: Any, **options: Any
) -> Trajectory:
    scalars = jax.tree.map(lambda x: jnp.asarray(x, trees.dtype_of(w0)), (step_size, momentum))
    inputs = problem, w0, scalars
    # An optimiser that works entry by entry, as Adam does, depends on the coordinates.
    if options["optimizer"] is not None:
        return _descend(inputs, reduced=False, **options)
    return with_derivative_of(
        lambda inputs, *_: _descend(inputs, reduced=False, **options),
        functools.partial(_descend, reduced=True, **options),
        inputs,
    )


def gradient_descent(
    problem: AbstractProblem,
    w0: Any,
    *,
    steps: int,
    step_size: ArrayLike | None = None,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    optimizer: optax.GradientTransformation | None = None,
    records: int = DEFAULT_RECORDS,
    observe: Observer | None = None,
    throw: bool = True,
) -> Trajectory:
    """Take `steps` steps of `W <- W - step_size grad D(W)` from `w0`.

    Args:
        step_size: `times` is this times the step count, so it compares with the flow's.
        momentum, nesterov: as in `optax.sgd`.
        optimizer: any optax optimiser, in place of those three; `times` then counts steps.
            It runs on all the weights, not in the faster reduced coordinates.
        records: the most records to keep.
        observe: a function `(problem, w) -> pytree` to record, such as `risk`.

    >>> w0 = jd.sample_weights(key, problem, std=0.1)
    >>> run = jd.gradient_descent(problem, w0, step_size=0.2, steps=5000)
    >>> print(run.gradient_norms[-1] < 1e-12)
    True
    """
    if (optimizer is None) == (step_size is None):
        raise ValueError("give either step_size or optimizer")
    if optimizer is not None and (momentum is not None or nesterov):
        raise ValueError("momentum and nesterov go with step_size; an optimizer has its own")
    if nesterov and momentum is None:
        raise ValueError("nesterov needs a momentum")
    return call(
        _gradient_descent,
        problem,
        checked(problem, w0),
        None if step_size is None else as_scalar("step_size", step_size),
        None if momentum is None else as_scalar("momentum", momentum, 0, 1, "[)"),
        optimizer=optimizer,
        nesterov=nesterov,
        steps=as_count("steps", steps, least=0),
        records=as_count("records", records, least=2),
        observe=observe,
        throw=throw,
    )
