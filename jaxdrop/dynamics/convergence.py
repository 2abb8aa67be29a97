"""The flow run until its gradient vanishes, in pieces if someone is watching."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.dynamics.integrator import Integrator, Run
from jaxdrop.dynamics.settings import Settings
from jaxdrop.dynamics.trajectory import Observer, Record, Trajectory, as_trajectory, take_record
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.derivatives import without_derivative
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.problems.interface import AbstractProblem

_GRADIENTS_PER_REPORT = 1000
# Times in units of the fastest mode's. By the first, a run whose weights have tripled and still
# grow is taken to escape; by the second, its rate would be too slow to measure.
_ESCAPE_TIME, _LONGEST_TIME = 1e8, 1e11


def gradient_tolerance(array: Array) -> float:
    """Where a run counts as converged, relative to the problem's unit of gradient."""
    return 1e-12 if array.dtype == jnp.float64 else 1e-5


class Convergence(eqx.Module):
    """A flow of unknown length. When its records fill up, every other one is dropped."""

    problem: AbstractProblem
    integrator: Integrator
    units: tuple[Float[Array, ""], Float[Array, ""]]
    run: Run
    records: Record
    lengths: Float[Array, " records"]
    latest: Int32[Array, ""]
    spacing: Float[Array, ""]
    observe: Observer | None

    def _tolerance(self) -> Float[Array, ""]:
        length, gradient = self.units
        # Half, to leave room for the rounding of the map back to weights.
        tolerance = gradient_tolerance(gradient) / 2 * gradient
        # Tiny weights have a tiny gradient, yet may be about to leave the saddle at zero.
        return tolerance * jnp.clip(trees.norm(self.run.state) / length, 1e-20, 1)

    def _stalled(self) -> Bool[Array, ""]:
        return self.records.gradient_norm[self.latest] <= 2 * self.run.noise

    def _converged(self) -> Bool[Array, ""]:
        return self.records.gradient_norm[self.latest] <= self._tolerance()

    def _stopped(self) -> Int32[Array, ""]:
        """Why the run cannot go on, or `OK`."""
        stopped, age = self.integrator.status(self.run), self.run.time * self.run.curvature
        now, earlier = self.lengths[self.latest], self.lengths[self.latest // 2]
        growing = (now > 1.005 * earlier) & (now > 3 * self.units[0])
        return first_status(
            (stopped != int(Status.OK), stopped),
            (self.units[0] == 0, Status.ZERO_TARGET),  # or it would hold up a whole batch
            (growing & (age > _ESCAPE_TIME), Status.ESCAPED),
            (age > _LONGEST_TIME, Status.UNRESOLVED),
        )

    def finished(self) -> Bool[Array, ""]:
        return self._converged() | self._stalled() | (self._stopped() != int(Status.OK))

    def _record_next(self, work: int | None) -> "Convergence":
        size, time = len(self.records.time), self.records.time[self.latest]
        until = jnp.where(self.finished(), -1, time + self.spacing)  # idle under vmap
        run = self.integrator.advance(self.run, until, exactly=False, work=work)
        full = self.latest == size - 1
        kept = self.records, self.lengths
        kept = jax.lax.cond(
            full, lambda: jax.tree.map(lambda leaf: leaf[2 * jnp.arange(size)], kept), lambda: kept
        )
        latest = jnp.where(full, size // 2, self.latest + 1)
        record = take_record(
            self.problem, self.integrator.coordinates, run.state, run.time, self.observe
        )
        new = record, trees.norm(run.state)
        records, lengths = jax.tree.map(lambda leaf, new: leaf.at[latest].set(new), kept, new)
        recorded = records, lengths, latest, jnp.where(full, 2 * time / size, self.spacing)
        if work is not None:  # a piece may end between two records, and must not add one
            cut = (run.time <= until) & (self.integrator.status(run) == int(Status.OK))
            recorded = trees.where(
                cut, (self.records, self.lengths, self.latest, self.spacing), recorded
            )
        records, lengths, latest, spacing = recorded
        return dataclasses.replace(
            self, run=run, records=records, lengths=lengths, latest=latest, spacing=spacing
        )

    def advanced(self, work: int | None) -> "Convergence":
        """This flow once it has finished, or has taken about `work` gradients."""
        arrays, static = eqx.partition(self, eqx.is_array)

        def going(arrays: Convergence) -> Bool[Array, ""]:
            flow = eqx.combine(arrays, static)
            return ~flow.finished() & (work is None or flow.run.work < work)

        def body(arrays: Convergence) -> Convergence:
            return eqx.filter(eqx.combine(arrays, static)._record_next(work), eqx.is_array)

        return eqx.combine(jax.lax.while_loop(going, body, arrays), static)

    def trajectory(self) -> Trajectory:
        stopped = self._stopped()
        status = first_status(
            (self._converged(), Status.OK),
            (stopped != int(Status.OK), stopped),
            (True, at_precision(self.spacing.dtype, Status.ROUNDING)),
        )
        taken = jnp.minimum(jnp.arange(len(self.records.time), dtype=jnp.int32), self.latest)
        records = jax.tree.map(lambda leaf: leaf[taken], self.records)
        return as_trajectory(
            self.integrator.coordinates, self.run.state, records, self.run.steps, status
        )


def begin(
    problem: AbstractProblem, w0: Any, settings: Settings, records: int, observe: Observer | None
) -> Convergence:
    reason = "a flow to convergence has no derivative; give gradient_flow a final time t1"
    problem, w0 = without_derivative((problem, w0), reason)
    integrator, run = settings.start(problem, w0)
    first = take_record(problem, integrator.coordinates, run.state, run.time, observe)
    stacked = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (records, *jnp.shape(leaf))), first)
    units, lengths = problem.units(w0), jnp.full(records, trees.norm(run.state))
    return Convergence(
        problem, integrator, units, run, stacked, lengths, jnp.int32(0), run.time, observe
    )


def converge(*args: Any) -> Trajectory:
    """The whole run from `begin(*args)`."""
    return begin(*args).advanced(None).trajectory()


def next_piece(flow: Convergence, gradients: int) -> tuple[Convergence, Bool[Array, ""]]:
    # Counted afresh, since float32 would stop counting in a long run.
    flow = dataclasses.replace(flow, run=flow.run._replace(work=0 * flow.run.work))
    flow = flow.advanced(gradients)
    return flow, flow.finished()


def prepare_pieces(prepare: Callable[..., Any], *args: Any) -> Trajectory:
    """Hand `prepare` each kernel of `converge_with_progress`."""
    flow = prepare(next_piece, prepare(begin, *args), _GRADIENTS_PER_REPORT)[0]
    return prepare(Convergence.trajectory, flow)


def converge_with_progress(progress: Callable[[str], None], *args: Any) -> Trajectory:
    """`converge`, with a report between compiled pieces: a callback would defeat JAX's cache."""
    progress("gradient flow")
    flow, finished = call(begin, *args), False
    while not finished:
        flow, done = call(next_piece, flow, _GRADIENTS_PER_REPORT)
        finished, time, norms, latest = jax.device_get(
            (done, flow.run.time, flow.records.gradient_norm, flow.latest)
        )
        progress(f"gradient flow: t = {time:.4g}, gradient norm {norms[latest]:.1e}")
    return call(Convergence.trajectory, flow, throw=False)
