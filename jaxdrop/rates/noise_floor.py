"""Where SGD with a constant step settles."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Int32, PRNGKeyArray

from jaxdrop.dynamics.flow import gradient_flow
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.status import nan_if_failed, worst_status
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.masked import MaskedLoss
from jaxdrop.problems.monte_carlo import DEFAULT_SAMPLES, Estimate, Sampling, as_sampling


def _noise_floor(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    limit: Any,
    reached: Int32[Array, ""],
    step_size: Any,
    batch_size: int | None,
    sampling: Sampling,
) -> Estimate:
    limit = nan_if_failed(reached, limit)
    normal_part, found = problem.curvature(limit).normal_space()

    def energy(loss: Callable[[Any], Array], state: Any) -> Array:
        noise = normal_part(ravel_pytree(jax.grad(loss)(state))[0])
        return jnp.asarray(step_size, noise.dtype) / 4 * (noise @ noise)

    masked = MaskedLoss(problem.network(limit), limit, batch_size)
    floor = sampling.estimate(key, masked, limit, energy)
    status = worst_status(reached, found, floor.status)
    return dataclasses.replace(floor, value=nan_if_failed(status, floor.value), status=status)


def noise_floor(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    *,
    step_size: ArrayLike,
    batch_size: int | None = None,
    samples: int = DEFAULT_SAMPLES,
    throw: bool = True,
) -> Estimate:
    """The excess risk at which `dropout_sgd` with these options settles, near the weights `w`.

        step_size / 4 * trace(the gradient noise's covariance on the normal space)

    It is taken at the flow's limit from `w`. SGD drifts along the minimizers, so pass a run's
    current weights. It holds for `step_size * largest eigenvalue` up to about 0.05.

    >>> print(0 < jd.noise_floor(key, problem, w, step_size=0.01).value < 0.01)
    True
    """
    step_size = as_scalar("step_size", step_size)
    batch_size = None if batch_size is None else as_count("batch_size", batch_size)
    # Each sample is squared, so a lattice's mean would not do.
    sampling = as_sampling(samples, None, None, stratify=False)
    run = gradient_flow(problem, w, throw=False)
    settings = step_size, batch_size, sampling
    return call(_noise_floor, key, problem, run.weights, run.status, *settings, throw=throw)
