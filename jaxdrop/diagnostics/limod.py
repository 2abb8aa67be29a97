"""The LiMoD step: plain SGD, written as a length tau and a unit direction."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxdrop.diagnostics.families import UnitGaussian, as_family
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import as_traced, call
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.numerics.linalg import divide_or_zero


class LimodState(NamedTuple):
    """The length `tau` of the latest step."""

    tau: Float[Array, ""]


def _update(gradient: Any, step_size: Any, normalised: bool) -> tuple[Any, LimodState]:
    length = optax.tree.norm(gradient)
    tau = jnp.asarray(step_size, length.dtype) * (jnp.sign(length) if normalised else length)
    return optax.tree.scale(-divide_or_zero(tau, length, length != 0), gradient), LimodState(tau)


def limod(step_size: Any, *, normalised: bool = False) -> optax.GradientTransformation:
    """`w <- w - tau g/|g|` with `tau = step_size |g|`, for a batch's mean gradient g.

    The path is that of SGD; the state logs tau.

    Args:
        normalised: take `tau = step_size`. That is normalised descent, which is not sign descent.

    >>> optimizer, gradient = limod(0.1), jnp.array([3.0, 4.0])
    >>> print(optimizer.update(gradient, optimizer.init(gradient))[1].tau)
    0.5
    """
    step_size = as_scalar("step_size", step_size)

    def init(parameters: Any) -> LimodState:
        return LimodState(jnp.zeros((), trees.dtype_of(parameters)))

    def update(gradient: Any, state: LimodState, parameters: Any = None) -> tuple[Any, LimodState]:
        return call(_update, gradient, step_size, normalised)

    return optax.GradientTransformation(init, update)


def _scaled_identity(tau: Any, outputs: int) -> Float[Array, "outputs outputs"]:
    return tau * jnp.eye(outputs, dtype=jnp.result_type(tau, 1.0))


def variance_prior(family: Any, tau: Any, outputs: int) -> Float[Array, "outputs outputs"]:
    """`tau Hess Phi(0)`. Of the families here, only `UnitGaussian` has the mean 0 in its interior.

    >>> print(variance_prior(UnitGaussian(), 0.5, 1))
    [[0.5]]
    """
    if not isinstance(as_family(family), UnitGaussian):
        raise ValueError(
            f"the mean 0 is not inside the range of the {type(family).__name__} family"
        )
    return call(_scaled_identity, as_traced(tau), outputs)
