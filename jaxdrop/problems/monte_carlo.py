"""Unbiased estimates of the risk and its derivatives, with standard errors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from jaxdrop.filters.interface import Masks
from jaxdrop.numerics import models
from jaxdrop.numerics.averages import Average, accumulate
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.derivatives import constant
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.masked import MaskedLoss
from jaxdrop.problems.rare_masks import Losses, rare_mask_check
from jaxdrop.problems.sampling import Estimate, Sampling, as_estimate, as_sampling

# From the parameters to a lattice's mean loss and, beside it, each of its losses.
_Risk = Callable[[Any], tuple[Array, Array]]


def _the_risk(risk: _Risk, state: Any) -> tuple[Array, Array]:
    return risk(state)


def _the_gradient(risk: _Risk, state: Any) -> tuple[Any, Array]:
    return jax.grad(risk, has_aux=True)(state)


def _the_product(direction: Any, risk: _Risk, state: Any) -> tuple[Any, Array]:
    return jax.jvp(jax.grad(risk, has_aux=True), (state,), (direction,), has_aux=True)[1:]


class _Total(NamedTuple):
    wanted: Average
    losses: Losses

    @classmethod
    def empty(cls, like: Any) -> "_Total":
        return cls(Average.empty(like[0]), Losses.empty(like[1]))

    @property
    def replicates(self) -> Array:
        return self.wanted.replicates

    def including(self, found: Any, fresh: Array) -> "_Total":
        return _Total(
            self.wanted.including(found[0], fresh), self.losses.including(found[1], fresh)
        )


def _estimate(
    key: PRNGKeyArray, problem: AbstractProblem, w: Any, sampling: Sampling, quantity: Any
) -> Estimate:
    masked, (state, rest) = MaskedLoss(problem.network(w), w), problem.partition(w)
    number, points, at_once, _, losses = sampling.lattices(key, masked)
    judged = rare_mask_check(key, masked, w, number * points)

    def replicate(index: Array) -> Any:
        def risk(state: Any) -> tuple[Array, Array]:
            each = losses(eqx.combine(state, rest), index)
            return jnp.mean(each), jax.lax.stop_gradient(each)

        return quantity(risk, state)

    def coarse(total: _Total) -> tuple[Array, Array]:
        refused, factor = judged(total.losses, points)
        error = optax.tree.norm(total.wanted.standard_error())
        goal = jnp.inf if sampling.precision is None else sampling.precision
        imprecise = factor.astype(error.dtype) * error > jnp.asarray(goal, error.dtype)
        return refused | imprecise, factor

    def again(total: _Total) -> Array:
        return coarse(total)[0] & (total.replicates * points < sampling.samples)

    rounds = None if sampling.precision is None else again
    total = accumulate(replicate, number, at_once, _Total.empty, rounds)
    return as_estimate(total.wanted, points, *coarse(constant(total)))


def estimate_risk(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    *,
    samples: int | None = None,
    precision: ArrayLike | None = None,
    chunk_size: int | None = None,
    stratify: bool = True,
    throw: bool = True,
) -> Estimate:
    """The risk by Monte Carlo over masks. Memory does not grow with the number of samples.

    If masks too rare for these samples may carry the mean, the status is `TOO_FEW_SAMPLES`.

    Args:
        samples: how many masks to draw, 4096 by default. With `precision` it is the cap.
        precision: draw until the standard error is at most this.
        chunk_size: how many masks to `vmap` at once. The default suits the device.
        stratify: draw the masks in lattices, which cancels most of the variance at no cost.

    >>> estimate = jd.estimate_risk(key, problem, w, precision=1e-3)
    >>> print(abs(estimate.value - jd.risk(problem, w)) < 4 * estimate.standard_error < 4e-3)
    True
    """
    sampling = as_sampling(samples, precision, chunk_size, stratify)
    return call(_estimate, key, problem, checked(problem, w), sampling, _the_risk, throw=throw)


def estimate_gradient(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    *,
    samples: int | None = None,
    precision: ArrayLike | None = None,
    chunk_size: int | None = None,
    stratify: bool = True,
    throw: bool = True,
) -> Estimate:
    """The gradient of `estimate_risk`, with its options. `precision` bounds the errors' norm.

    >>> jd.estimate_gradient(key, problem, w).standard_error.w1.shape
    (4, 3)
    """
    sampling = as_sampling(samples, precision, chunk_size, stratify)
    return call(_estimate, key, problem, checked(problem, w), sampling, _the_gradient, throw=throw)


def estimate_hvp(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    direction: Any,
    *,
    samples: int | None = None,
    precision: ArrayLike | None = None,
    chunk_size: int | None = None,
    stratify: bool = True,
    throw: bool = True,
) -> Estimate:
    """The Hessian times `direction`, which is shaped like the weights; as `estimate_gradient`.

    >>> jd.estimate_hvp(key, problem, w, w).value.w2.shape
    (2, 4)
    """
    w, sampling = checked(problem, w), as_sampling(samples, precision, chunk_size, stratify)
    direction = models.as_direction(direction, problem.partition(w)[0], w)
    product = jax.tree_util.Partial(_the_product, direction)
    return call(_estimate, key, problem, w, sampling, product, throw=throw)


def _sample_masks(key: PRNGKeyArray, problem: AbstractProblem, w: Any) -> Masks:
    return Masks().times(MaskedLoss(problem.network(w), w).draw(key))


def sample_masks(key: PRNGKeyArray, problem: AbstractProblem, w: Any) -> Masks:
    """One draw of the problem's filter, by the names of the leaves: it shows what is masked.

    >>> {name: mask.shape for name, mask in jd.sample_masks(key, problem, w).weights.items()}
    {'w2': (1, 4)}
    """
    return call(_sample_masks, key, problem, checked(problem, w))
