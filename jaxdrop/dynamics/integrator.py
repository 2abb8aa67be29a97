"""Adaptive steps of the gradient flow, with any diffrax solver.

A fixed tolerance lets a solver rattle around an equilibrium for ever. Here a step's error must
also be small against the distance that the step moves, so the tolerance shrinks as the run
converges, down to the rounding of the gradient.
"""

import typing
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import optimistix as optx
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.numerics.linalg import divide_or_zero
from jaxdrop.numerics.status import Status, first_status
from jaxdrop.problems.coordinates import AbstractCoordinates

# Bounding the curvature can cost 50 gradients. It is done again after this many gradients in at
# least this many steps, or once the weights have moved by this share of their length.
_BOUND_GRADIENTS, _BOUND_STEPS, _BOUND_MOVE = 400, 10, 0.5
# Crossing a kink takes a few dozen rejections of tiny steps; sliding along one never ends.
_MAX_REJECTIONS = 500
_CONTROLLER = diffrax.PIDController(rtol=0.0, atol=1.0, factormax=4.0, safety=0.8)


class Run(NamedTuple):
    """The state of a flow between two steps."""

    state: Any
    time: Float[Array, ""]
    step_size: Float[Array, ""]
    solver_state: Any
    controller_state: Any
    curvature: Float[Array, ""]
    noise: Float[Array, ""]
    # About how many gradients the run has taken.
    work: Float[Array, ""]
    steps: Int32[Array, ""]
    # At 1, `curvature` and `noise` are estimated again.
    bound_age: Float[Array, ""]
    rejections: Int32[Array, ""]
    # A bound on the mean gradient over the last step that was kept, which rounding blurs less.
    speed: Float[Array, ""]
    # Whether implicit steps have taken over, or should.
    stiff: Bool[Array, ""]

    def rejections_after(self, kept: Bool[Array, ""], tiny: Bool[Array, ""]) -> Int32[Array, ""]:
        """The rejections since a step that was not `tiny`, after one more attempt."""
        return jnp.where(kept, jnp.where(tiny, self.rejections, 0), self.rejections + 1)


class Attempt(NamedTuple):
    """A step that may yet be rejected. Its `error` is infinite if the solver failed."""

    state: Any
    error: Float[Array, ""]
    solver_state: Any


class AbstractIntegrator(eqx.Module):
    """The flow `d state / dt = -gradient(state)`."""

    coordinates: AbstractCoordinates
    rtol: Float[Array, ""]
    max_steps: Int32[Array, ""]

    # This keeps the late decay rate of a run right to about 0.1%.
    error_per_move: ClassVar[float] = 2.5e-3

    def step(self, run: Run, end: Float[Array, ""]) -> Run:
        """One attempt at a step that does not pass the time `end`."""
        raise NotImplementedError

    def renewed(self, run: Run, end: Float[Array, ""]) -> tuple["AbstractIntegrator", Run]:
        """What takes the next steps, for as long as it has work."""
        return self, run

    def has_work(self, run: Run) -> Bool[Array, ""]:
        return ~run.stiff

    def can_step(self, run: Run) -> Bool[Array, ""]:
        return self.has_work(run) & (self.status(run) == int(Status.OK))

    def allowed_error(self, length: Array, move: Array) -> Array:
        allowed = jnp.minimum(self.rtol * jnp.maximum(length, move), self.error_per_move * move)
        return allowed + trees.epsilon(length) * length + jnp.finfo(length.dtype).tiny

    def status(self, run: Run) -> Int32[Array, ""]:
        """Why the run cannot go on, or `OK`."""
        broken = ~jnp.isfinite(run.curvature + run.noise + run.time + run.step_size)
        return first_status(
            (broken & (run.steps <= 1), Status.INVALID_INPUT),
            (broken | (run.step_size <= 0), Status.DIVERGED),
            (run.rejections >= _MAX_REJECTIONS, Status.KINK),
            (run.steps >= self.max_steps, Status.MAX_STEPS),
        )

    def advance(
        self, run: Run, until: Float[Array, ""], end: Float[Array, ""], work: int | None = None
    ) -> Run:
        """The loop of every flow: step to the time `until` or past it, but never past `end`.

        It also stops once the run has taken `work` gradients.
        """

        def short(run: Run) -> Bool[Array, ""]:
            return (run.time < until) & self.can_step(run) & (work is None or run.work < work)

        def step(run: Run) -> Run:
            # Under vmap a finished lane steps on, and all would wait for its many stages.
            return self.step(run, jnp.where(short(run), end, run.time))

        return jax.lax.while_loop(short, step, run)


class Integrator(AbstractIntegrator):
    """Steps by a diffrax solver, until one would take over `most_stages` gradients."""

    solver: Any
    most_stages: Float[Array, ""] | None = None

    def adaptive_solver(self) -> Any:
        """What `diffeqsolve` would make of the solver, with an error estimate if it has none."""
        solver = self.solver
        if isinstance(solver, diffrax.AbstractImplicitSolver):
            solver = eqx.tree_at(
                lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm),
                solver,
                (self.rtol, self.rtol, optx.rms_norm),
            )
        if isinstance(solver, diffrax.AbstractAdaptiveSolver):
            return solver
        return diffrax.HalfSolver(solver)

    def terms(self, gradient: Callable[[Any], Any]) -> Any:
        term = diffrax.ODETerm(lambda t, y, args: optax.tree.scale(-1, gradient(y)))
        if typing.get_origin(self.solver.term_structure) is diffrax.MultiTerm:
            # An implicit-explicit solver takes the stiff part second.
            return diffrax.MultiTerm(
                diffrax.ODETerm(lambda t, y, args: optax.tree.scale(0, y)), term
            )
        return term

    def solve(self, terms: Any, run: Run, size: Array, curvature: Array) -> Attempt:
        # The flow is autonomous, so each step starts at time zero and loses no digits.
        state, error, _, solver_state, result = self.adaptive_solver().step(
            terms, jnp.zeros_like(size), size, run.state, curvature, run.solver_state, False
        )
        solved = result == diffrax.RESULTS.successful
        return Attempt(state, jnp.where(solved, optax.tree.norm(error), jnp.inf), solver_state)

    def attempt(self, run: Run, size: Array, curvature: Array) -> Attempt:
        return self.solve(self.terms(self.coordinates.gradient), run, size, curvature)

    def start(self, state: Any) -> Run:
        """The first step bounds the curvature and takes its size from it: one copy to compile."""
        solver, terms = self.adaptive_solver(), self.terms(self.coordinates.gradient)
        zero, one = jnp.arange(2, dtype=trees.dtype_of(state))
        solver_state = solver.init(terms, zero, one, state, one)
        _, controller_state = _CONTROLLER.init(
            terms, zero, one, zero, one, None, solver.func, solver.error_order(terms)
        )
        solver_state, controller_state = jax.tree.map(jnp.asarray, (solver_state, controller_state))
        return Run(
            state,
            time=zero,
            step_size=one,
            solver_state=solver_state,
            controller_state=controller_state,
            curvature=one,
            noise=jnp.where(trees.all_finite(self.coordinates.gradient(state)), zero, jnp.nan),
            work=zero,
            steps=jnp.int32(0),
            bound_age=one,
            rejections=jnp.int32(0),
            speed=one * jnp.inf,
            stiff=jnp.array(False),
        )

    def with_current_bounds(self, run: Run) -> Run:
        def estimate() -> tuple[Array, ...]:
            # The margin covers growth until the next estimate, which instability brings forward.
            curvature = 1.05 * self.coordinates.curvature_bound(run.state)
            noise = self.coordinates.gradient_noise(run.state)
            # On a kink the last digits flip the gradient. That is no excuse for a large error.
            rounding = noise <= trees.epsilon(noise) ** 0.5 * curvature * optax.tree.norm(run.state)
            noise = jnp.where(rounding | jnp.isnan(noise), noise, run.noise)
            size = jnp.where(run.steps == 0, 0.01 / curvature, run.step_size)
            return curvature, noise, size, jnp.zeros_like(size)

        curvature, noise, size, bound_age = jax.lax.cond(
            run.bound_age >= 1,
            estimate,
            lambda: (run.curvature, run.noise, run.step_size, run.bound_age),
        )
        return run._replace(curvature=curvature, noise=noise, step_size=size, bound_age=bound_age)

    def step(self, run: Run, end: Float[Array, ""]) -> Run:
        run = self.with_current_bounds(run)
        curvature, noise = run.curvature, run.noise
        last = run.step_size >= end - run.time
        size, zero = jnp.where(last, end - run.time, run.step_size), jnp.zeros_like(end)
        state, error, solver_state = self.attempt(run, size, curvature)
        length, move = optax.tree.norm(run.state), optax.tree.norm(optax.tree.sub(state, run.state))
        allowed = self.allowed_error(length, move) + 4 * size * noise
        ratio = jnp.where(jnp.isfinite(error + allowed), error / allowed, jnp.inf)
        order = self.adaptive_solver().error_order(self.terms(self.coordinates.gradient))
        keep, now, later, _, controller_state, _ = _CONTROLLER.adapt_step_size(
            zero, size, zero, zero, None, ratio, order, run.controller_state
        )
        keep = jnp.asarray(keep)
        state, solver_state, time = optax.tree.where(
            keep,
            (state, solver_state, jnp.where(last, end, run.time + size)),
            (run.state, run.solver_state, run.time),
        )
        tiny = size * curvature < trees.epsilon(size) ** 0.25
        gradients = 2 + 1.5 * jnp.sqrt(size * curvature)
        ageing = jnp.minimum(gradients / _BOUND_GRADIENTS, 1 / _BOUND_STEPS)
        ageing += divide_or_zero(move / _BOUND_MOVE, length, length > 0)
        # A short step was not rejected for instability, and a new bound would change nothing.
        suspect = (size * curvature > 0.5) & (run.bound_age > 0)
        return Run(
            state,
            time,
            jnp.where(keep & last, jnp.maximum(run.step_size, later - now), later - now),
            solver_state,
            controller_state,
            curvature,
            noise,
            run.work + 6 + gradients,
            run.steps + 1,
            jnp.where(keep, run.bound_age + ageing, jnp.where(suspect, 1, run.bound_age)),
            run.rejections_after(keep, tiny),
            jnp.where(keep, (move + trees.epsilon(size) * length) / size, run.speed),
            run.stiff if self.most_stages is None else keep & (gradients > self.most_stages),
        )
