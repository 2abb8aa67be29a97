"""Where SGD with a constant step settles."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.dynamics.flow import gradient_flow
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.numerics.stages import complete, usual_case_first
from jaxdrop.numerics.status import Status, failed, first_status, nan_if_failed, worst_status
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.masked import MaskedLoss, as_batch_size
from jaxdrop.problems.sampling import DEFAULT_SAMPLES, Estimate, Sampling, as_sampling
from jaxdrop.training.second_moments import DEFAULT_DRAWS, SecondMoments, second_moments
from jaxdrop.training.stability import StableStep, stable_step_of


class Floor(Estimate):
    """The excess risk at which SGD settles, and the `stable_step` at which that has no bound."""

    stable_step: Float[Array, ""]


class Noise(NamedTuple):
    """SGD's noise at a minimizer. It is the costly part of a floor, and holds for any step."""

    first_order: Estimate
    moments: SecondMoments
    stable: StableStep


def _first_order(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    run: Trajectory,
    batch_size: int | None,
    sampling: Sampling,
) -> Estimate:
    """The floor of a very small step, over that step."""
    limit = nan_if_failed(run.status, run.weights)
    normal_part, found = problem.curvature(limit).normal_space()

    def energy(loss: Callable[[Any], Array], state: Any) -> Array:
        noise = normal_part(ravel_pytree(jax.grad(loss)(state))[0])
        return noise @ noise / 4

    masked = MaskedLoss(problem.network(limit).for_batches(batch_size), limit, batch_size)
    floor = sampling.estimate(key, masked, limit, energy)
    return dataclasses.replace(floor, status=worst_status(run.status, found, floor.status))


def floor_of(found: Noise, step_size: Any) -> Floor:
    """With the noise that SGD's own distance from the minimizer feeds back."""
    first, moments, stable = found
    step = jnp.asarray(step_size, first.value.dtype)
    status = worst_status(
        first.status,
        stable.status,
        first_status(
            (~(step > 0), Status.INVALID_INPUT), (step >= stable.value, Status.UNSTABLE_STEP)
        ),
    )
    noise = optax.tree.scale(jnp.where(failed(status), 0, step / 2), moments.noise())
    settled, _ = cg(
        lambda x: optax.tree.add_scale(x, -step / 2, moments.amplified(x)), noise, tol=1e-3
    )
    feedback = moments.excess_risk(optax.tree.sub(settled, noise))
    # The feedback grows without bound towards the stable step, and so does its error.
    errors = step * first.error, feedback * stable.error / (stable.value - step)
    figures = nan_if_failed(status, (step * first.value + feedback, jnp.hypot(*errors)))
    return Floor(*figures, first.samples, stable.value, status=status)


def noise_at_limit(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    run: Trajectory,
    batch_size: Any,
    samples: int = DEFAULT_SAMPLES,
) -> Noise:
    """A failure is returned, not raised."""
    batch_size = as_batch_size(batch_size)
    # Each sample is squared, so a lattice's mean would not do.
    many, few = (as_sampling(count, None, None, False) for count in (samples, DEFAULT_DRAWS))
    first = complete(usual_case_first(_first_order, key, problem, run, batch_size, many))
    moments = call(second_moments, key, problem, run.weights, batch_size, few)
    return Noise(first, moments, call(stable_step_of, moments, throw=False))


def noise_floor(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    *,
    step_size: ArrayLike,
    batch_size: int | None = None,
    samples: int = DEFAULT_SAMPLES,
    throw: bool = True,
) -> Floor:
    """The excess risk at which `dropout_sgd` with these options settles, near the weights `w`.

    For a small step that is `step_size / 4` times the trace of the gradient noise's covariance on
    the normal space. A larger step feeds its own noise back, which is added. A step above
    `stable_step` has no floor, and gets the status `UNSTABLE_STEP`.

    It is taken at the flow's limit from `w`. SGD drifts along the minimizers, so pass a run's
    current weights.

    >>> print(0 < jd.noise_floor(key, problem, w, step_size=0.01).value < 0.01)
    True
    """
    step_size = as_scalar("step_size", step_size)
    run = gradient_flow(problem, w, throw=False)
    noise = noise_at_limit(key, problem, run, batch_size, samples)
    return call(floor_of, noise, step_size, throw=throw)
