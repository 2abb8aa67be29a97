"""The least risk, and random weights on and off the minimizers."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.problems.interface import AbstractProblem, as_kind, checked
from jaxdrop.problems.shallow.frames import sample_frame
from jaxdrop.problems.shallow.point import Point
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.weights import Weights


def _minimum_risk(problem: ShallowLinear) -> Float[Array, ""]:
    shrinkage, factor = problem.shrinkage(problem.target.dtype)
    fitted = jnp.arange(len(shrinkage.singular), dtype=jnp.int32) < shrinkage.rank
    misfit = jnp.where(fitted, shrinkage.threshold, shrinkage.singular)
    return factor * (misfit @ misfit + shrinkage.threshold * jnp.sum(shrinkage.shrunk))


def minimum_risk(problem: AbstractProblem) -> Float[Array, ""]:
    """The risk at every minimizer: `rho alpha^2 + sum_(k > rho) sigma_k^2 + alpha sum(s)`.

    >>> print(f"{jd.minimum_risk(problem):.6f} {jd.risk(problem, w):.6f}")
    0.172941 0.172941
    """
    problem = as_kind(ShallowLinear, problem, "take the risk at the limit of gradient_flow")
    return call(_minimum_risk, problem)


def sample_minimizer_kernel(key: PRNGKeyArray, problem: ShallowLinear, scale_std: Any) -> Weights:
    dtype = problem.target.dtype
    frame_key, scale_key = jax.random.split(key)
    shrinkage, _ = problem.shrinkage(dtype)
    frame = sample_frame(frame_key, shrinkage.shrunk, problem.width)
    log_scale = jnp.asarray(scale_std, dtype) * jax.random.normal(
        scale_key, (problem.width,), dtype
    )
    w = Point(shrinkage, frame, log_scale).weights()
    return jax.tree.map(lambda leaf: jnp.where(shrinkage.rank > 0, leaf, jnp.nan), w)


def sample_minimizer(
    key: PRNGKeyArray, problem: AbstractProblem, *, scale_std: ArrayLike = 0.0
) -> Weights:
    """A random minimizer `W2 = U A C`, `W1 = C^-1 A' V'`; not a uniform one.

    It is balanced by default. Otherwise the diagonal of `log C` is normal with the standard
    deviation `scale_std`. For a fixed key it is continuous and differentiable in the problem,
    except where the number of fitted directions changes.

    >>> w = jd.sample_minimizer(key, problem)
    >>> w.w1.shape, w.w2.shape
    ((4, 3), (2, 4))
    """
    problem = as_kind(ShallowLinear, problem, "take the limit of gradient_flow")
    return call(sample_minimizer_kernel, key, problem, as_scalar("scale_std", scale_std, ends="[)"))


def _sample_weights(key: PRNGKeyArray, problem: Any, std: Any, around: Any) -> Any:
    if around is None:
        (outputs, inputs), dtype = problem.target.shape, problem.target.dtype
        around = Weights(
            jnp.zeros((problem.width, inputs), dtype), jnp.zeros((outputs, problem.width), dtype)
        )
    centre, rest = problem.partition(around)
    noise = optax.tree.random_like(key, centre)
    moved = optax.tree.add_scale(centre, jnp.asarray(std, trees.dtype_of(centre)), noise)
    return eqx.combine(moved, rest)


def sample_weights(
    key: PRNGKeyArray, problem: AbstractProblem, *, std: ArrayLike, around: Any = None
) -> Any:
    """A start for training: independent normal weights, centred on zero or on `around`.

    Only a shallow problem knows its weights' shapes; any other needs `around`.

    >>> jd.sample_weights(key, problem, std=0.1).w1.shape
    (4, 3)
    """
    if around is None:
        as_kind(ShallowLinear, problem, "give weights of the right shapes as around")
    around = None if around is None else checked(problem, around)
    return call(_sample_weights, key, problem, as_scalar("std", std, ends="[)"), around)
