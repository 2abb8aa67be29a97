"""The largest step at which SGD under random masks stays at a minimizer."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count
from jaxdrop.numerics.lanczos import RitzPair, top_eigenpair
from jaxdrop.numerics.status import Result, nan_if_failed
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.masked import as_batch_size
from jaxdrop.problems.sampling import as_sampling
from jaxdrop.training.second_moments import (
    DEFAULT_DRAWS,
    TOP_TOLERANCE,
    Moment,
    SecondMoments,
    second_moments,
)

# The draws' own error is a few percent.
_TOLERANCE = 1e-2
# The most draws. Their Hessians are kept: 1.1 GB.
_MOST_DRAWS = 2**15


class StableStep(Result):
    """The step `value` above which the mean square of the distance to the minimizers grows.

    Attributes:
        error: an estimate of its error, from the draws and from the subspace. It errs low.
        noise_free: the limit `2 / mu_max` of descent on the exact risk.
    """

    value: Float[Array, ""]
    error: Float[Array, ""]
    noise_free: Float[Array, ""]


def _most_amplified(moments: SecondMoments) -> RitzPair:
    """The operator keeps moments positive, so its top eigenvector is close to the identity."""
    scales = moments.scales
    start = Moment(jnp.diag(jnp.sign(jnp.diagonal(scales.modes))), jnp.sign(scales.rest))
    return top_eigenpair(moments.amplified, start, tolerance=_TOLERANCE, size=6)


def stable_step_of(moments: SecondMoments) -> StableStep:
    top = _most_amplified(moments)
    each = moments.amplifications(top.vector)
    # A subspace gives too small an eigenvalue. What its second half added may be missing again.
    halved = moments.on_stiffest(top.vector)
    gained = top.value - jnp.mean(moments.amplifications(halved)) / optax.tree.vdot(halved, halved)
    missing = top.residual + jnp.where(moments.scales.rest > 0, jnp.fmax(gained, 0), 0)
    sampling_error = jnp.std(each) / len(each) ** 0.5
    value = 2 / jnp.maximum(top.value + missing, moments.least_rho)
    share = (sampling_error + missing) / (top.value + missing) + TOP_TOLERANCE
    figures = value, value * share, 2 / moments.largest
    return StableStep(*nan_if_failed(moments.status, figures), status=moments.status)


def stable_step(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    *,
    batch_size: int | None = None,
    samples: int = DEFAULT_DRAWS,
    throw: bool = True,
) -> StableStep:
    """The largest step at which `dropout_sgd` stays at the minimizer `w`, in mean square.

    With K the Hessian of one draw's loss and H its mean, that is `2 / rho`, where rho is the top
    eigenvalue of the map from S to the X that solves `H X + X H = 2 E[K S K]` (Mulayoff and
    Michaeli, 2024). Modes a hundred times slower than the stiffest are left out,
    unless one of the most curved examples makes them unstable by itself.

    Args:
        batch_size: how many examples a step draws, with replacement. By default it uses all.
        samples: how many masks and batches to draw.

    >>> step = jd.stable_step(key, problem, w)
    >>> print(0.3 < step.value / step.noise_free < 0.8)
    True
    """
    w = checked(problem, w)
    sampling = as_sampling(as_count("samples", samples, most=_MOST_DRAWS), None, None, False)
    batch_size = as_batch_size(batch_size)
    moments = call(second_moments, key, problem, w, batch_size, sampling)
    return call(stable_step_of, moments, throw=throw)
