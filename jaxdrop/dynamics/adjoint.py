"""The flow on all the weights, by a solver that reverse mode can pass."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optax
import optimistix as optx
from jaxtyping import Array, Float

from jaxdrop.dynamics.settings import Settings
from jaxdrop.dynamics.trajectory import Observer, Record, Trajectory, as_trajectory, take_record
from jaxdrop.numerics import trees
from jaxdrop.numerics.derivatives import constant
from jaxdrop.numerics.status import Status
from jaxdrop.numerics.tsit5 import UnrolledTsit5
from jaxdrop.problems.coordinates import Span
from jaxdrop.problems.interface import AbstractProblem

_CHECKPOINTS = 32
# A step of Tsit5 damps a stiff mode to 0.4 of its size up to here, and not at all from 3.5.
_MOST_STIFFNESS = 3.0

Inputs = tuple[AbstractProblem, Any, Float[Array, " records"], Settings]


def differentiable_flow(
    observe: Observer | None, inputs: Inputs, final_weights: Any, recorded: bool
) -> Trajectory:
    problem, w0, times, settings = inputs
    if settings.constraint is not None:
        raise NotImplementedError("a projected flow has no derivative")
    coordinates, w0 = problem.coordinates(w0, Span.ALL)
    rtol = settings.tolerance(times) / 10
    atol = jax.lax.stop_gradient(
        rtol * optax.tree.norm(w0) / sum(x.size for x in jax.tree.leaves(w0))
    )
    # The solver sees the error of the weights, not of their derivative. Near an equilibrium it
    # would see none, and take steps far too long for the derivative.
    curvature = constant(coordinates).curvature_bound(problem.partition(final_weights)[0])
    longest = jnp.minimum(rtol**0.2 * times[-1], _MOST_STIFFNESS / curvature)

    def segment(w: Any, span: tuple[Array, Array]) -> tuple[Any, Record]:
        start, end = span
        share = jax.lax.stop_gradient(longest / (end - start))
        # A failed lane must reach the least step and end, or it holds up its batch for ever.
        controller = diffrax.PIDController(
            rtol,
            atol + jnp.finfo(atol.dtype).tiny,
            norm=lambda error: jnp.nan_to_num(optx.rms_norm(error), nan=jnp.inf),
            dtmin=trees.epsilon(w0),
            dtmax=jnp.where(share > 0, share, 1),
            force_dtmin=False,
        )
        # On a unit interval, so that the length has a derivative even where it is zero.
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(
                lambda t, y, args: optax.tree.scale(start - end, coordinates.gradient(y))
            ),
            UnrolledTsit5(),
            t0=jnp.zeros_like(start),
            t1=jnp.ones_like(start),
            dt0=None,
            y0=w,
            stepsize_controller=controller,
            adjoint=diffrax.RecursiveCheckpointAdjoint(_CHECKPOINTS),
            max_steps=None,
            throw=False,
        )
        solved = jnp.where(solution.result == diffrax.RESULTS.successful, 1, jnp.nan)
        w = jax.tree.map(lambda leaf: solved * leaf[0], solution.ys)
        return w, take_record(problem, coordinates, w, end, observe)

    if recorded:
        spans = jnp.pad(times[:-1], (1, 0)), times
        w, records = jax.lax.scan(jax.checkpoint(segment), w0, spans)
    else:  # each record would cost a restart of the solver
        w, last = segment(w0, (times[0], times[-1]))
        records = jax.tree.map(lambda leaf: leaf[None], last)
    return as_trajectory(coordinates, w, records, jnp.int32(0), jnp.int32(Status.OK))
