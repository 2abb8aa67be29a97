"""Implicit steps, for a flow so stiff that solving with the Hessian costs less than stability.

A step is a backward differentiation formula, solved by a few linearly implicit corrections, and one
factorisation serves several steps. A Rosenbrock method has inner stages that leave a bent valley,
and needs a factorisation for each short step.

Every size is taken twice, plainly and in the weights' own scales, and must pass in both.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.dynamics.integrator import AbstractIntegrator, Run
from jaxdrop.numerics import bdf, trees
from jaxdrop.numerics.status import Status, at_precision
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.curvature.hessian import AbstractHessian
from jaxdrop.problems.curvature.products import Vector, with_rounding

# A factorisation carries a flow about as far as this many explicit steps.
_STEPS_SAVED = 5
# About how many gradients the steps on one factorisation cost.
_STEPS_COST = 30
# Up to this many stages a step, explicit steps are not worth a second compilation to replace.
_LEAST_STAGES = 50
# Added to each weight's own curvature, in units of epsilon, so that a zero's rounding cannot make
# the Cholesky factor fail.
_MARGIN = 8
# A run whose steps are this much rounding, relative to its weights, can no longer follow the flow.
_MOST_ROUNDING = 1e-3
# Along a kink, a step moves less than this many times the error allowed.
_KINK_MOVE = 100
# A run that closes in on the origin ends this far under the length of its start.
_LEAST_LENGTH = 1e-20
# How many times a step's rounding shows in a correction, and in a difference of high order.
_ROUNDING_IN_CHANGE, _ROUNDING_IN_ERROR = 4, 10
# A run is still once a step of this share of its time moves less than so many gradient tolerances.
_LONG_STEP, _STILL = 0.25, 10
# Corrections stop once one is this share of the error allowed.
_CORRECTIONS, _CORRECTED = 5, 0.1
# A factorisation is renewed once corrections shrink by less, or the shift has changed by more.
_SLOW_CONTRACTION, _SHIFT_CHANGE = 0.4, 1.6
# The bounds on the factor by which a step changes, and the share of the best one that is taken.
_MOST_SHRINKING, _MOST_GROWTH, _SAFETY = 0.2, 10.0, 0.8
# Growth by less than this is not worth a factorisation.
_LEAST_GROWTH = 1.2
# The factor on a factorisation's expected lifetime each time that one lasts so long.
_LIFETIME_GROWTH = 1.1


def break_even_stages(curvature: AbstractHessian) -> Float[Array, ""]:
    """The number of gradients in an explicit step past which implicit steps are the cheaper."""
    cost = jnp.asarray(curvature.cost, curvature.point.dtype)
    return jnp.maximum(cost / _STEPS_SAVED, _LEAST_STAGES)


def is_cheap(curvature: AbstractHessian) -> bool:
    """Whether to go without explicit steps, and without compiling them."""
    return curvature.structured and bool(curvature.cost <= _STEPS_SAVED * _LEAST_STAGES)


class Memory(NamedTuple):
    """What implicit steps keep between them.

    Attributes:
        history, spacing: the backward differences, and the step that they are for.
        order: 0 before the first step.
        equal_steps: how many in a row have had this size and order.
        age: how many the factorisation has served; -1 once it should be renewed.
        lifetime: how many it is expected to serve. It is renewed then, to spare a failed step.
        stationary: the scaled gradient is within the tolerance.
        still: a step about as long as the run so far has moved nothing.
        rounding: the most that rounding has moved a step, relative to the weights.
        slowest: the least curvature of a single weight, at its highest so far.
        start: the largest weight when the implicit steps began.
    """

    history: Float[Array, "rows n"]
    spacing: Float[Array, ""]
    order: Int32[Array, ""]
    equal_steps: Int32[Array, ""]
    age: Int32[Array, ""]
    lifetime: Float[Array, ""]
    stationary: Bool[Array, ""]
    still: Bool[Array, ""]
    rounding: Float[Array, ""]
    slowest: Float[Array, ""]
    start: Float[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.stationary & self.still

    @property
    def noisy(self) -> Bool[Array, ""]:
        """Whether steps are so long that any saddle the dtype resolves would have repelled it."""
        return self.rounding > trees.epsilon(self.rounding) ** 0.6

    @property
    def resting(self) -> Bool[Array, ""]:
        return self.converged & self.noisy

    def at_size(self, size: Float[Array, ""]) -> "Memory":
        same = size == self.spacing
        history = jax.lax.cond(
            same,
            lambda: self.history,
            lambda: bdf.rescaled(self.history, self.order, size / self.spacing),
        )
        equal_steps = jnp.where(same, self.equal_steps, 0)
        return self._replace(history=history, spacing=size, equal_steps=equal_steps)


class ImplicitIntegrator(AbstractIntegrator):
    """It takes over a run once that is `stiff`. Its steps are taken by `renewed`."""

    # Whether the risk is known to be a smooth sum of squares.
    smooth: bool = eqx.field(default=False, static=True, kw_only=True)

    def resume(self, run: Run) -> Run:
        point, no, zero = ravel_pytree(run.state)[0], jnp.array(False), jnp.zeros_like(run.time)
        history, none = jnp.zeros((bdf.ROWS, len(point)), point.dtype), jnp.int32(0)
        memory = Memory(
            history, zero + 1, none, none, none, zero + jnp.inf, no, no, zero, zero, zero
        )
        return run._replace(solver_state=memory)

    def has_work(self, run: Run) -> Bool[Array, ""]:
        return run.stiff & ~run.solver_state.resting

    def status(self, run: Run) -> Int32[Array, ""]:
        """Rejections without end are no sign of a kink where rounding can explain them."""
        status, memory = super().status(run), run.solver_state
        lost = (memory.rounding > _MOST_ROUNDING) | (
            (status == int(Status.KINK)) & (memory.noisy | self.smooth)
        )
        lost |= (status == int(Status.DIVERGED)) & self.smooth  # such a risk bounds its flow
        return jnp.where(lost, int(at_precision(run.time.dtype, Status.ROUNDING)), status)

    def renewed(self, run: Run, end: Float[Array, ""]) -> tuple["_Factored", Run]:
        """With the Hessian factored where the next step is predicted to end."""
        gradient, point, unravel = self.coordinates.flattened(run.state)
        first, size = run.solver_state.order == 0, jnp.minimum(run.step_size, end - run.time)
        memory = run.solver_state._replace(order=jnp.maximum(run.solver_state.order, 1))
        memory = memory.at_size(size)
        predicted = point + bdf.extrapolated(memory.history, memory.order)[0]
        curvature = self.coordinates.hessian(unravel(predicted))
        assert curvature is not None
        here, rounding = with_rounding(gradient, point)

        size = jnp.where(
            first, jnp.minimum(0.01 / jnp.max(curvature.scales) ** 2, end - run.time), size
        )
        shift = bdf.leading(memory.order, size) / size
        solve = curvature.factor(shift, _MARGIN * trees.epsilon(point), definite=True).solve
        memory = memory._replace(
            history=memory.history.at[0].set(jnp.where(first, -size * here, memory.history[0])),
            spacing=size,
            age=jnp.int32(0),
            slowest=jnp.fmax(memory.slowest, jnp.min(curvature.scales) ** 2),
            start=jnp.where(first, jnp.max(jnp.abs(point)), memory.start),
        )
        run = run._replace(
            step_size=jnp.where(first, size, run.step_size),
            solver_state=memory,
        )
        cost = jnp.asarray(curvature.cost + _STEPS_COST, size.dtype)
        factor = solve, shift, curvature.scales, solve(rounding), cost
        return _Factored(self.coordinates, self.rtol, self.max_steps, *factor), run

    def reach(self, run: Run, time: Float[Array, ""]) -> Run:
        """Step to `time`. A run at its limit skips ahead, since longer steps would only drift."""

        def stretch(run: Run) -> Run:
            stepper, run = self.renewed(run, time)
            return stepper.advance(run, time, time)

        run = jax.lax.while_loop(lambda run: self.can_step(run) & (run.time < time), stretch, run)
        resting = run.stiff & run.solver_state.resting
        return run._replace(time=jnp.where(resting, jnp.maximum(time, run.time), run.time))


class _Corrected(NamedTuple):
    """The sum of a step's corrections, the last two's sizes, and the last gradient."""

    correction: Vector
    last: Float[Array, ""]
    before: Float[Array, ""]
    gradient: Vector
    taken: Int32[Array, ""]


class _Adapted(NamedTuple):
    """Whether a step is kept, the factor on its size, and the next one's order."""

    keep: Bool[Array, ""]
    factor: Float[Array, ""]
    order: Int32[Array, ""]
    equal_steps: Int32[Array, ""]


class _Factored(ImplicitIntegrator):
    """Steps for as long as one factorisation of `H + shift` serves. It lives within one trace.

    Attributes:
        rounding: what a solve makes of the gradient's rounding.
        cost: in gradients. It is counted at the end, so that no piece of a flow ends before that.
    """

    solve: Callable[[Array], Array]
    shift: Float[Array, ""]
    scales: Vector
    rounding: Vector
    cost: Float[Array, ""]

    def has_work(self, run: Run) -> Bool[Array, ""]:
        return super().has_work(run) & (run.solver_state.age >= 0)

    def _sizes(self, vectors: Float[Array, "k n"]) -> Float[Array, "k 2"]:
        return jnp.sqrt(vectors**2 @ jnp.stack([jnp.ones_like(self.scales), self.scales**2], 1))

    def _corrected(self, run: Run, memory: Memory, goal: Float[Array, " 2"]) -> _Corrected:
        """Newton's iteration for the next step, until a correction is within the `goal`."""
        gradient, point, _ = self.coordinates.flattened(run.state)
        shift = bdf.leading(memory.order, point) / memory.spacing
        predicted, lag = bdf.extrapolated(memory.history, memory.order)

        def correct(so_far: _Corrected) -> _Corrected:
            slope = gradient(point + (predicted + so_far.correction))
            change = self.solve(slope + shift * (lag + so_far.correction))
            ratio = jnp.max(self._sizes(change[None])[0] / goal)
            return _Corrected(
                so_far.correction - change, ratio, so_far.last, slope, so_far.taken + 1
            )

        def unsettled(so_far: _Corrected) -> Bool[Array, ""]:
            return (so_far.taken < 2) | ((so_far.last > 1) & (so_far.taken < _CORRECTIONS))

        start = _Corrected(0 * point, 0 * shift, 0 * shift, point, jnp.int32(0))
        return jax.lax.while_loop(unsettled, correct, start)

    def _adapted(
        self, memory: Memory, history: bdf.History, allowed: Float[Array, " 2"], solved: Array
    ) -> _Adapted:
        """From the errors that the step has at one order less, at its own, and at one more."""
        orders = memory.order + jnp.arange(-1, 2, dtype=jnp.int32)
        powers = (orders + 1).astype(allowed.dtype)
        errors = jnp.max(self._sizes(history[orders]) / allowed[None], axis=1) / powers
        growths = jnp.where((orders >= 1) & (orders <= bdf.MAX_ORDER), errors ** (-1 / powers), 0)
        keep = solved & (errors[1] <= 1)
        best = jnp.minimum(_SAFETY * jnp.max(growths), _MOST_GROWTH)
        adapt = keep & (memory.equal_steps >= memory.order) & ((best < 1) | (best > _LEAST_GROWTH))
        shrinking = jnp.where(solved, jnp.fmax(_SAFETY * growths[1], _MOST_SHRINKING), 0.5)
        # An old factorisation is blamed before the step's size is.
        after_failure = jnp.where(solved | (memory.age == 0), shrinking, 1)
        return _Adapted(
            keep,
            jnp.where(keep, jnp.where(adapt, best, 1), after_failure),
            jnp.where(adapt, orders[jnp.argmax(growths)], memory.order),
            jnp.where(adapt, 0, memory.equal_steps + 1),
        )

    def _aged(self, memory: Memory, found: _Corrected, next_size: Array) -> Memory:
        """With the factorisation one step older, or marked for renewal."""
        change = bdf.leading(memory.order, next_size) / next_size / self.shift
        failed, served = ~(found.last <= 1), (memory.age + 1).astype(next_size.dtype)
        slow = (found.last > _SLOW_CONTRACTION * found.before) & (found.last > _CORRECTED)
        expired = served + 1 > memory.lifetime
        renew = failed | slow | expired | (found.taken == _CORRECTIONS)
        renew |= (change > _SHIFT_CHANGE) | (change * _SHIFT_CHANGE < 1)
        lifetime = jnp.where(expired, _LIFETIME_GROWTH * memory.lifetime, memory.lifetime)
        return memory._replace(
            age=jnp.where(renew, -1, memory.age + 1),
            lifetime=jnp.where(failed & (memory.age > 0), served - 1, lifetime),
        )

    def step(self, run: Run, end: Float[Array, ""]) -> Run:
        point, unravel = ravel_pytree(run.state)
        last = run.step_size >= end - run.time
        size = jnp.where(last, end - run.time, run.step_size)
        memory, tolerance = run.solver_state.at_size(size), tolerances(point).gradient

        floor = jnp.abs(point) + _LEAST_LENGTH * memory.start
        predicted = bdf.extrapolated(memory.history, memory.order)[0]
        length, move, rounding = self._sizes(jnp.stack([floor, predicted, self.rounding]))
        rounding = rounding + trees.epsilon(point) * length
        negligible = _ROUNDING_IN_ERROR * rounding + tolerances(point).negligible_error * length
        allowed = self.allowed_error(length, move) + negligible

        found = self._corrected(run, memory, _CORRECTED * allowed + _ROUNDING_IN_CHANGE * rounding)
        history = bdf.extended(memory.history, memory.order, found.correction)
        keep, factor, order, equal_steps = self._adapted(memory, history, allowed, found.last <= 1)
        step_size = jnp.where(keep & last, jnp.maximum(run.step_size, factor * size), factor * size)
        moved = memory._replace(
            history=history,
            order=order,
            equal_steps=equal_steps,
            stationary=jnp.linalg.norm(found.gradient / self.scales) <= tolerance / 2 * length[1],
            still=(size >= _LONG_STEP * run.time)
            & jnp.all(move <= _STILL * tolerance * length + negligible),
            rounding=jnp.fmax(memory.rounding, jnp.max(rounding / jnp.maximum(length, move))),
        )
        point, memory, time = optax.tree.where(
            keep,
            (point + history[0], moved, jnp.where(last, end, run.time + size)),
            (point, memory, run.time),
        )
        memory = self._aged(memory, found, step_size)
        return run._replace(
            state=unravel(point),
            time=time,
            step_size=step_size,
            solver_state=memory,
            work=run.work + jnp.where(memory.age < 0, self.cost, 0),
            steps=run.steps + 1,
            rejections=run.rejections_after(keep, jnp.all(move < _KINK_MOVE * self.rtol * length)),
        )
