"""Adaptive steps of the gradient flow, with any diffrax solver.

A fixed tolerance lets a solver rattle around an equilibrium for ever. Here a step's error must
also be small against the distance that the step moves, so the tolerance shrinks as the run
converges, down to the rounding of the gradient.
"""

import typing
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.numerics.chebyshev import Chebyshev
from jaxdrop.numerics.status import Status, first_status
from jaxdrop.problems.interface import AbstractCoordinates

DEFAULT_MAX_STEPS = 1_000_000
# This keeps the late decay rate of a run right to about 0.1%.
_ERROR_PER_MOVE = 2.5e-3
# The curvature changes slowly, and bounding it costs as much as a short step.
_STEPS_PER_SURVEY = 10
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
    steps: Int32[Array, ""]
    next_survey: Int32[Array, ""]


def _adaptive(solver: Any, rtol: Array) -> Any:
    """What `diffeqsolve` would make of `solver`, with an error estimate if it has none."""
    if isinstance(solver, diffrax.AbstractImplicitSolver):
        solver = eqx.tree_at(
            lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm),
            solver,
            (rtol, rtol, optx.rms_norm),
        )
    if isinstance(solver, diffrax.AbstractAdaptiveSolver):
        return solver
    return diffrax.HalfSolver(solver)


class Integrator(eqx.Module):
    """The flow `d state / dt = -gradient(state)`."""

    coordinates: AbstractCoordinates
    solver: Any
    rtol: Float[Array, ""]
    max_steps: Int32[Array, ""]

    def _terms(self) -> Any:
        term = diffrax.ODETerm(lambda t, y, args: trees.scale(-1, self.coordinates.gradient(y)))
        if typing.get_origin(self.solver.term_structure) is diffrax.MultiTerm:
            # An implicit-explicit solver takes the stiff part second.
            return diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, args: trees.scale(0, y)), term)
        return term

    def start(self, state: Any) -> Run:
        solver, terms = _adaptive(self.solver, self.rtol), self._terms()
        curvature = self.coordinates.curvature_bound(state)
        time, step_size, count = jnp.zeros_like(curvature), 0.01 / curvature, jnp.int32(0)
        solver_state = solver.init(terms, time, step_size, state, curvature)
        _, controller_state = _CONTROLLER.init(
            terms, time, step_size, time, step_size, None, solver.func, solver.error_order(terms)
        )
        solver_state, controller_state = jax.tree.map(jnp.asarray, (solver_state, controller_state))
        return Run(
            state, time, step_size, solver_state, controller_state, curvature, time, count, count
        )

    def _step(self, run: Run, end: Float[Array, ""]) -> Run:
        def survey() -> tuple[Array, Array, Array]:
            # The margin covers the growth until the next survey; a rejection forces an early one.
            curvature = 1.05 * self.coordinates.curvature_bound(run.state)
            noise = self.coordinates.gradient_noise(run.state)
            return curvature, noise, run.steps + _STEPS_PER_SURVEY

        curvature, noise, next_survey = jax.lax.cond(
            run.steps >= run.next_survey,
            survey,
            lambda: (run.curvature, run.noise, run.next_survey),
        )
        solver, terms = _adaptive(self.solver, self.rtol), self._terms()
        last = run.step_size >= end - run.time
        size, zero = jnp.where(last, end - run.time, run.step_size), jnp.zeros_like(end)
        # The flow is autonomous, so each step starts at time zero and loses no digits.
        state, error, _, solver_state, result = solver.step(
            terms, zero, size, run.state, curvature, run.solver_state, False
        )
        length, move = trees.norm(run.state), trees.norm(trees.subtract(state, run.state))
        allowed = jnp.minimum(self.rtol * jnp.maximum(length, move), _ERROR_PER_MOVE * move)
        allowed += trees.epsilon(state) * length + 4 * size * noise + jnp.finfo(size.dtype).tiny
        ratio = trees.norm(error) / allowed
        sound = jnp.isfinite(ratio + allowed) & (result == diffrax.RESULTS.successful)
        ratio, order = jnp.where(sound, ratio, jnp.inf), solver.error_order(terms)
        keep, now, later, _, controller_state, _ = _CONTROLLER.adapt_step_size(
            zero, size, zero, zero, None, ratio, order, run.controller_state
        )
        state, solver_state, time = trees.where(
            keep,
            (state, solver_state, jnp.where(last, end, run.time + size)),
            (run.state, run.solver_state, run.time),
        )
        return Run(
            state,
            time,
            jnp.where(keep & last, jnp.maximum(run.step_size, later - now), later - now),
            solver_state,
            controller_state,
            curvature,
            noise,
            run.steps + 1,
            jnp.where(keep, next_survey, 0),
        )

    def status(self, run: Run) -> Int32[Array, ""]:
        """Why the run cannot go on, or `OK`."""
        broken = ~jnp.isfinite(run.curvature + run.noise + run.time + run.step_size)
        return first_status(
            (broken & (run.steps == 0), Status.INVALID_INPUT),
            (broken | (run.step_size <= 0), Status.DIVERGED),
            (run.steps >= self.max_steps, Status.MAX_STEPS),
        )

    def advance(self, run: Run, until: Float[Array, ""], *, exactly: bool) -> Run:
        """Step to the time `until`, or else to the first step that ends after it."""
        end = until if exactly else jnp.full_like(until, jnp.inf)

        def short(run: Run) -> Bool[Array, ""]:
            before = run.time < until if exactly else run.time <= until
            return before & (self.status(run) == int(Status.OK))

        def step(run: Run) -> Run:
            # Under vmap a finished lane steps on, and all would wait for its many stages.
            return self._step(run, jnp.where(short(run), end, run.time))

        return jax.lax.while_loop(short, step, run)


class Settings(eqx.Module):
    """A user's choices for a flow, before its coordinates and dtype are known."""

    solver: Any = Chebyshev()
    rtol: Any = None
    max_steps: Any = DEFAULT_MAX_STEPS

    def tolerance(self, dtype: np.dtype) -> Float[Array, ""]:
        default = 3e-7 if dtype == jnp.float64 else 1e-5
        return jnp.asarray(default if self.rtol is None else self.rtol, dtype)

    def start(self, coordinates: AbstractCoordinates, state: Any) -> tuple[Integrator, Run]:
        rtol, max_steps = self.tolerance(trees.dtype_of(state)), jnp.int32(self.max_steps)
        integrator = Integrator(coordinates, self.solver, rtol, max_steps)
        return integrator, integrator.start(state)
