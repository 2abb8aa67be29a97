"""The flow run until its gradient vanishes, in pieces if someone is watching."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.dynamics.implicit import ImplicitIntegrator
from jaxdrop.dynamics.integrator import AbstractIntegrator, Integrator, Run
from jaxdrop.dynamics.settings import Settings
from jaxdrop.dynamics.trajectory import Observer, Record, Trajectory, as_trajectory, take_record
from jaxdrop.numerics import trees
from jaxdrop.numerics.derivatives import without_derivative
from jaxdrop.numerics.stages import Job, Request, is_planned, may_hold
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.curvature.scaling import scaled_length, spread
from jaxdrop.problems.interface import AbstractProblem

_RUNNING = -1
# Times in units of the fastest mode's. By the first, an explicit run whose weights have tripled and
# still grow is given up; by the second, its rate would be too slow to measure.
_ESCAPE_TIME, _LONGEST_TIME = 1e8, 1e11
# The same limit for implicit steps, in units of the slowest single weight's time.
_LONGEST_IMPLICIT_TIME = 1e15
# The share of the gradient's tolerance under which a step's mean gradient is no more than rounding.
_STILL = 0.01
# The least factors by which a gentle end, and tiny weights, tighten that tolerance.
_MOST_TIGHTENING, _LEAST_LENGTH = 0.25, 1e-20
# Past this spread of scales, the fast weights' rounding hides the slow ones from explicit steps.
_MOST_EXPLICIT_SPREAD = 1e6


class AbstractConvergence(eqx.Module):
    """A flow of unknown length. When its records fill up, every other one is dropped.

    Attributes:
        problem: only if there is something to `observe`.
        goal: the observed value at which it ends early.
        units: a typical length of the weights, and of the gradient.
    """

    problem: AbstractProblem | None
    observe: Observer | None
    goal: Float[Array, ""] | None
    units: tuple[Float[Array, ""], Float[Array, ""]]
    run: Run
    records: Record
    lengths: Float[Array, " records"]
    latest: Int32[Array, ""]
    spacing: Float[Array, ""]
    integrator: eqx.AbstractVar[AbstractIntegrator]

    @abc.abstractmethod
    def ending(self) -> Int32[Array, ""]:
        """The status with which the run ends, or `_RUNNING`."""

    @abc.abstractmethod
    def concluded(self) -> tuple[Trajectory, Any]:
        """The result; and an implicit flow to go on with, should the result be `stiff`."""

    def _at_goal(self) -> Bool[Array, ""] | bool:
        return self.goal is not None and self.records.observed[self.latest] <= self.goal

    def _growing(self) -> Bool[Array, ""]:
        now, earlier = self.lengths[self.latest], self.lengths[self.latest // 2]
        return (now > 1.005 * earlier) & (now > 3 * self.units[0])

    def _is_quadratic(self) -> Bool[Array, ""]:
        """Whether the gradient is affine from the origin to here. Such a run cannot escape."""
        gradient, point, _ = self.integrator.coordinates.flattened(self.run.state)
        start, middle, end = jax.lax.map(
            gradient, jnp.outer(jnp.arange(3, dtype=point.dtype) / 2, point)
        )
        bend, norm = start - 2 * middle + end, jnp.linalg.norm
        return norm(bend) <= trees.epsilon(point) ** 0.5 * norm(start)

    def finished(self) -> Bool[Array, ""]:
        return self.ending() != _RUNNING

    def _record_next(self, stepper: AbstractIntegrator, work: int | None) -> "AbstractConvergence":
        size, time = len(self.records.time), self.records.time[self.latest]
        # Strictly past it, since the spacing starts at zero. A finished lane idles under vmap.
        until = (time + self.spacing) * (1 + 2 * trees.epsilon(time)) + jnp.finfo(time.dtype).tiny
        until = jnp.where(self.finished(), -1, until)
        run = stepper.advance(self.run, until, jnp.full_like(until, jnp.inf), work)
        full = self.latest == size - 1
        kept = self.records, self.lengths
        kept = jax.lax.cond(
            full, lambda: jax.tree.map(lambda leaf: leaf[2 * jnp.arange(size)], kept), lambda: kept
        )
        latest = jnp.where(full, size // 2, self.latest + 1)
        record = take_record(
            self.problem, self.integrator.coordinates, run.state, run.time, self.observe
        )
        new = record, optax.tree.norm(run.state)
        records, lengths = jax.tree.map(lambda leaf, new: leaf.at[latest].set(new), kept, new)
        recorded = records, lengths, latest, jnp.where(full, 2 * time / size, self.spacing)
        # A piece, or a factorisation, may end between two records, and must not add one.
        cut = self.integrator.can_step(run) & (run.time < until)
        return self._with((run, *optax.tree.where(cut, self._changing()[1:], recorded)))

    def _with(self, changing: tuple[Any, ...]) -> "AbstractConvergence":
        names = "run", "records", "lengths", "latest", "spacing"
        return dataclasses.replace(self, **dict(zip(names, changing, strict=True)))

    def _changing(self) -> tuple[Any, ...]:
        return self.run, self.records, self.lengths, self.latest, self.spacing

    def advanced(self, work: int | None) -> "AbstractConvergence":
        """This flow once it has finished, or has taken about `work` gradients."""

        def going(changing: tuple[Any, ...]) -> Bool[Array, ""]:
            flow = self._with(changing)
            return ~flow.finished() & (work is None or flow.run.work < work)

        def stretch(changing: tuple[Any, ...]) -> tuple[Any, ...]:
            stepper, run = self.integrator.renewed(
                changing[0], jnp.full_like(self.spacing, jnp.inf)
            )
            return jax.lax.while_loop(
                lambda changing: going(changing) & stepper.has_work(changing[0]),
                lambda changing: self._with(changing)._record_next(stepper, work)._changing(),
                (run, *changing[1:]),
            )

        return self._with(jax.lax.while_loop(going, stretch, self._changing()))

    def _trajectory(self, status: Int32[Array, ""]) -> Trajectory:
        taken = jnp.minimum(jnp.arange(len(self.records.time), dtype=jnp.int32), self.latest)
        records, run = jax.tree.map(lambda leaf: leaf[taken], self.records), self.run
        return as_trajectory(
            self.integrator.coordinates, run.state, records, run.steps, status, run.stiff
        )


class ImplicitConvergence(AbstractConvergence):
    """If the run is not `stiff`, it has already ended with the status `ended`."""

    integrator: ImplicitIntegrator
    ended: Int32[Array, ""]

    def ending(self) -> Int32[Array, ""]:
        memory, stopped = self.run.solver_state, self.integrator.status(self.run)
        rounded = stopped == int(at_precision(self.spacing.dtype, Status.ROUNDING))
        return first_status(
            (~self.run.stiff, self.ended),
            (self._at_goal(), Status.OK),
            (memory.converged | (memory.stationary & rounded), Status.OK),
            (stopped != int(Status.OK), stopped),
            (self.run.time * memory.slowest > _LONGEST_IMPLICIT_TIME, Status.UNRESOLVED),
            (True, _RUNNING),
        )

    def concluded(self) -> tuple[Trajectory, None]:
        status = self.ending()
        unfinished = jnp.isin(status, jnp.array([Status.ROUNDING, Status.UNRESOLVED], jnp.int32))
        escaped = self.run.stiff & unfinished & self._growing() & ~self._is_quadratic()
        return self._trajectory(jnp.where(escaped, int(Status.ESCAPED), status)), None


class ExplicitConvergence(AbstractConvergence):
    integrator: Integrator
    implicit: ImplicitIntegrator | None

    def _tolerance(self) -> Float[Array, ""]:
        length, gradient = self.units
        # Half, to leave room for the rounding of the map back to weights.
        tolerance = tolerances(gradient).gradient / 2 * gradient
        # A steep start would leave the end loose.
        now = optax.tree.norm(self.run.state)
        tolerance *= jnp.clip(now * self.run.curvature / gradient, _MOST_TIGHTENING, 1)
        # Tiny weights have a tiny gradient, yet may be about to leave the saddle at zero.
        return tolerance * jnp.clip(now / length, _LEAST_LENGTH, 1)

    def ending(self) -> Int32[Array, ""]:
        stopped, age = self.integrator.status(self.run), self.run.time * self.run.curvature
        slope = self.records.gradient_norm[self.latest]
        flat = slope <= self._tolerance()
        # A slow mode can hide under such a gradient, but not under the mean of a long step.
        still = self.run.speed <= jnp.maximum(self.run.noise, _STILL * self._tolerance())
        still |= tolerances(slope).differences or slope == 0
        return first_status(
            ((flat & still) | self._at_goal(), Status.OK),
            (stopped != int(Status.OK), stopped),
            (self.units[0] == 0, Status.ZERO_TARGET),  # or it would hold up a whole batch
            (self._growing() & (age > _ESCAPE_TIME), Status.ESCAPED),
            (self.run.stiff | (age > _LONGEST_TIME), Status.UNRESOLVED),
            (~flat & (slope <= 2 * self.run.noise), at_precision(slope.dtype, Status.ROUNDING)),
            (True, _RUNNING),
        )

    def concluded(self) -> tuple[Trajectory, ImplicitConvergence | None]:
        """The ending was judged in the fastest mode's units. Here it meets each weight's own."""
        status, coordinates, state = self.ending(), self.integrator.coordinates, self.run.state
        if (scales := coordinates.scales(state)) is None:
            return self._trajectory(status), None
        point, gradient = ravel_pytree(state)[0], ravel_pytree(coordinates.gradient(state))[0]
        slope = jnp.linalg.norm(gradient / scales) / scaled_length(scales, point)
        ok = (status == int(Status.OK)) & jnp.logical_not(self._at_goal())
        graded = spread(scales) > _MOST_EXPLICIT_SPREAD
        if self.implicit is None:
            doubtful = (status == int(Status.ESCAPED)) & (graded | self._is_quadratic())
            doubtful |= ok & (slope > tolerances(slope).minimizer)
            return self._trajectory(jnp.where(doubtful, int(Status.UNRESOLVED), status)), None
        slow = Status.ESCAPED, Status.UNRESOLVED, Status.ROUNDING, Status.NEEDS_FLOAT64
        enough = (tolerances(slope).gradient * tolerances(slope).minimizer) ** 0.5
        stiff = jnp.isin(status, jnp.array(slow, jnp.int32)) | (ok & (graded | (slope > enough)))
        run = self.implicit.resume(self.run._replace(stiff=stiff))
        names = [field.name for field in dataclasses.fields(AbstractConvergence)]
        shared: dict[str, Any] = {name: getattr(self, name) for name in names}
        shared["run"] = run
        later = ImplicitConvergence(**shared, integrator=self.implicit, ended=status)
        return later._trajectory(status), later


def _begin(
    problem: AbstractProblem, w0: Any, settings: Settings, records: int, observe: Observer | None
) -> AbstractConvergence:
    reason = "a flow to convergence has no derivative; give gradient_flow a final time t1"
    problem, w0 = without_derivative((problem, w0), reason)
    explicit, implicit, run = settings.start(problem, w0, to_limit=True)
    integrator = explicit or implicit
    assert integrator is not None
    first = take_record(problem, integrator.coordinates, run.state, run.time, observe)
    stacked = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (records, *jnp.shape(leaf))), first)
    length, observed = optax.tree.norm(run.state), None if observe is None else problem
    goal = settings.goal
    recorded = stacked, jnp.full(records, length), jnp.int32(0), run.time
    if explicit:
        units = explicit.coordinates.units(run.state)
        return ExplicitConvergence(
            observed, observe, goal, units, run, *recorded, explicit, implicit
        )
    assert implicit is not None
    units = length, first.gradient_norm
    return ImplicitConvergence(
        observed,
        observe,
        goal,
        units,
        implicit.resume(run),
        *recorded,
        implicit,
        jnp.int32(_RUNNING),
    )


def _finish(flow: AbstractConvergence) -> tuple[Trajectory, Any]:
    return flow.advanced(None).concluded()


def _converge(*arguments: Any) -> tuple[Trajectory, Any]:
    return _finish(_begin(*arguments))


def _next_piece(flow: AbstractConvergence, gradients: int) -> tuple[AbstractConvergence, Array]:
    # Counted afresh, since float32 would stop counting in a long run.
    flow = dataclasses.replace(flow, run=flow.run._replace(work=0 * flow.run.work))
    flow = flow.advanced(gradients)
    return flow, flow.finished()


def _conclude(flow: AbstractConvergence) -> tuple[Trajectory, Any]:
    return flow.concluded()


def to_limit(*arguments: Any) -> Job:
    """The trajectory from `(problem, w0, settings, records, observe)`."""
    run, later = yield Request(_converge, arguments)
    if later is not None and may_hold(run.stiff):
        run, _ = yield Request(_finish, (later,))
    return run


def to_limit_in_pieces(gradients: int, progress: Callable[[str], None], *arguments: Any) -> Job:
    """`to_limit`, with a report between compiled pieces: a callback would defeat JAX's cache."""
    progress("gradient flow")
    flow = yield Request(_begin, arguments)
    while True:
        flow, finished = yield Request(_next_piece, (flow, gradients))
        if not is_planned(finished):
            finished, time, norms, latest = jax.device_get(
                (finished, flow.run.time, flow.records.gradient_norm, flow.latest)
            )
            progress(f"gradient flow: t = {time:.4g}, gradient norm {norms[latest]:.1e}")
        if is_planned(finished) or finished:
            run, flow = yield Request(_conclude, (flow,))
            if flow is None or not may_hold(run.stiff):
                return run
