"""Projected stochastic gradient descent under dropout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdrop.dynamics.constraints import AbstractConstraint, as_constraint
from jaxdrop.dynamics.optimizers import Optimizer, as_optimizer
from jaxdrop.dynamics.stepping import take_steps
from jaxdrop.dynamics.trajectory import DEFAULT_RECORDS, Observer
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.lattice import fast_key
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.masked import MaskedLoss, as_batch_size


class Training(Result):
    """A stochastic run's end point, and a fixed number of records along the way.

    Attributes:
        weights: the final weights.
        times: the sum of the step sizes so far, which compares with the flow's time.
            With an `optimizer` it is the count of steps.
        losses: the mean masked loss over the steps since the record before; first, one at `w0`.
        observed: what `observe` returned, stacked; `None` without it.
        steps: the number of steps taken, or the step at which the run diverged.
    """

    weights: Any
    times: Float[Array, " records"]
    losses: Float[Array, " records"]
    observed: Any
    steps: Int32[Array, ""]

    def detail(self) -> str:
        return f"at step {self.steps}"


class _Carry(NamedTuple):
    state: Any
    memory: Any
    # Drawn a step ahead. Otherwise XLA draws them again in each kernel that needs them.
    words: Any
    time: Array
    loss_sum: Array
    loss_count: Array


def _dropout_sgd(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w0: Any,
    step_size: Any,
    constraint: AbstractConstraint | None,
    *,
    optimizer: Any,
    batch_size: int | None,
    steps: int,
    records: int,
    observe: Observer | None,
) -> Training:
    network = problem.network(w0)
    masked = MaskedLoss(
        network if batch_size else network.for_batches(None), w0, batch_size
    ).for_sampling(key)
    key, (state, rest), dtype = fast_key(key), problem.partition(w0), trees.dtype_of(w0)

    def size_at(count: Array) -> Array:
        size = step_size(count) if callable(step_size) else step_size
        return jnp.asarray(1 if size is None else size, dtype)

    project = (lambda state: state) if constraint is None else constraint.project
    state = project(state)
    rule = Optimizer(optimizer or optax.sgd(size_at), state)

    def draw(count: Array) -> Any:
        return masked.lattice(jax.random.fold_in(key, count), 1)

    @jax.jit
    def loss(state: Any, count: Array, words: Any) -> Float[Array, ""]:
        value = masked.sample(eqx.combine(state, rest), jax.random.fold_in(key, count), words)
        return value.astype(dtype)

    def step(count: Array, carry: _Carry) -> _Carry:
        value, state, memory = rule.step(
            lambda state: loss(state, count, carry.words), project, carry.state, carry.memory
        )
        totals = carry.time + size_at(count), carry.loss_sum + value, carry.loss_count + 1
        return _Carry(state, memory, draw(count + 1), *totals)

    def record(count: Array, carry: _Carry) -> tuple[_Carry, Any]:
        w = eqx.combine(rule.result(carry.state), rest)
        observed = None if observe is None else observe(problem, w)
        found = carry.time, carry.loss_sum / carry.loss_count, observed
        # A sum that has overflowed stays so, even where a projection keeps the weights finite.
        return carry._replace(loss_sum=0 * carry.loss_sum, loss_count=0 * carry.loss_count), found

    def is_sound(carry: _Carry) -> Array:
        return trees.all_finite((carry.state, carry.loss_sum, carry.time))

    zero = jnp.int32(0)
    first = loss(state, zero, draw(zero))
    scalars = jnp.zeros((), dtype), first, jnp.ones((), dtype)
    start = _Carry(rule.parameters, rule.optimizer.init(rule.parameters), draw(zero), *scalars)
    run = take_steps(step, record, is_sound, start, steps=steps, records=records)
    status = first_status(
        (~is_sound(start) | ~(size_at(zero) >= 0), Status.INVALID_INPUT),
        (~run.sound, Status.DIVERGED),
    )
    weights = eqx.combine(nan_if_failed(status, rule.result(run.carry.state)), rest)
    times, losses, observed = run.records
    return Training(weights, times, losses, observed, run.steps, status=status)


def dropout_sgd(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w0: Any,
    *,
    steps: int,
    step_size: ArrayLike | Callable[[Any], Any] | None = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    constraint: Any = None,
    records: int = DEFAULT_RECORDS,
    observe: Observer | None = None,
    throw: bool = True,
) -> Training:
    """Take `steps` steps of `W <- project(W - step_size F * grad loss(F * W))`, each with a new F.

    For many runs, `vmap` over the key.

    Args:
        step_size: a number, or a schedule such as optax's: a function of the step count.
        optimizer: any optax optimiser, in place of `step_size`. A line search, SAM or Sophia gets
            the loss under the step's mask and batch. `lookahead` gives its slow weights.
        batch_size: how many examples a step draws, with replacement. By default it uses all.
        constraint: a `Box` or a `Ball`. The start is projected on it too.
        records: the most records to keep.
        observe: a function `(problem, w) -> pytree` to record, such as `risk`.

    >>> w0 = jd.sample_weights(key, problem, std=0.1)
    >>> run = jd.dropout_sgd(key, problem, w0, step_size=0.02, steps=2000)
    >>> print(jd.risk(problem, run.weights) < 1.2 * jd.minimum_risk(problem))
    True
    """
    if (optimizer is None) == (step_size is None):
        raise ValueError("give either step_size or optimizer")
    fixed = step_size is not None and not callable(step_size)
    return call(
        _dropout_sgd,
        key,
        problem,
        checked(problem, w0),
        as_scalar("step_size", step_size) if fixed else step_size,
        as_constraint(constraint),
        optimizer=as_optimizer(optimizer),
        batch_size=as_batch_size(batch_size),
        steps=as_count("steps", steps, least=0),
        records=as_count("records", records, least=2),
        observe=observe,
        throw=throw,
    )
