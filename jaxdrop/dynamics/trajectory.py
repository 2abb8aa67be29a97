"""What a run records, and how a run gets its derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics.calls import precise
from jaxdrop.numerics.derivatives import constant
from jaxdrop.numerics.linalg import sqrt_or_zero
from jaxdrop.numerics.status import Result, Status, nan_if_failed
from jaxdrop.problems.coordinates import AbstractCoordinates
from jaxdrop.problems.interface import AbstractProblem

DEFAULT_RECORDS = 101

Observer = Callable[[Any, Any], Any]


class Trajectory(Result):
    """A run's end point, and a fixed number of records along the way.

    Attributes:
        weights: the final weights. A run that stopped early keeps its last ones, from which it can
            go on; they are NaN only if it overflowed or its input was invalid.
        times: when the records were taken. A run that stops by itself repeats its last record.
        gradient_norms: the gradient's norm at those times. A failed run keeps its records.
        observed: what `observe` returned at those times, stacked; `None` without it.
        steps: the number of steps taken, or the step at which the run failed.
        gradient_noise: the size of the gradient's rounding error at the end.
        stiff: whether a flow took implicit steps.
    """

    weights: Any
    times: Float[Array, " records"]
    gradient_norms: Float[Array, " records"]
    observed: Any
    steps: Int32[Array, ""]
    gradient_noise: Float[Array, ""]
    stiff: Bool[Array, ""]

    def detail(self) -> str:
        return f"at step {self.steps}"


class Record(NamedTuple):
    time: Array
    gradient_norm: Array
    observed: Any


def take_record(
    problem: AbstractProblem | None,
    coordinates: AbstractCoordinates,
    state: Any,
    time: Array,
    observe: Observer | None,
) -> Record:
    gradient = coordinates.gradient(state)
    observed = None if observe is None else observe(problem, coordinates.expand(state))
    return Record(time, sqrt_or_zero(optax.tree.vdot(gradient, gradient)), observed)


def as_trajectory(
    coordinates: AbstractCoordinates,
    state: Any,
    records: Record,
    steps: Array,
    status: Array,
    stiff: Array | bool = False,
) -> Trajectory:
    broken = jnp.array([Status.INVALID_INPUT, Status.ZERO_TARGET, Status.DIVERGED], jnp.int32)
    weights = nan_if_failed(
        jnp.where(jnp.isin(status, broken), status, 0), coordinates.expand(state)
    )
    noise = constant(coordinates).gradient_noise(constant(state))
    figures = steps.astype(jnp.int32), noise, jnp.asarray(stiff)
    return Trajectory(weights, *records, *figures, status=status)


def with_derivative_of(
    differentiable: Callable[[Any, Any, bool], Trajectory],
    fast: Callable[[Any], Trajectory],
    inputs: Any,
) -> Trajectory:
    """`fast(inputs)`, with the reverse-mode derivative of `differentiable(inputs, end, recorded)`.

    The fast run cannot be differentiated: its loops are dynamic, and a change of the target or
    of the start leaves its reduced coordinates. `end` is its final weights, and `recorded` says
    whether a record's derivative is needed.
    """
    run = eqx.filter_custom_vjp(fast)

    @run.def_fwd
    def forward(perturbed: Any, inputs: Any) -> tuple[Trajectory, Any]:
        result = precise(fast)(inputs)
        return result, (result.status, result.weights)

    @run.def_bwd
    @precise
    def backward(saved: Any, cotangent: Trajectory, perturbed: Any, inputs: Any) -> Any:
        (status, end), (varied, fixed) = saved, eqx.partition(inputs, perturbed)
        recorded = jax.tree.leaves((cotangent.times, cotangent.gradient_norms, cotangent.observed))

        def needed(varied: Any) -> Trajectory:
            result = differentiable(eqx.combine(varied, fixed), end, bool(recorded))
            return jax.tree.map(
                lambda given, leaf: None if given is None else leaf,
                cotangent,
                result,
                is_leaf=lambda node: node is None,
            )

        return nan_if_failed(status, jax.vjp(needed, varied)[1](cotangent)[0])

    return run(inputs)
