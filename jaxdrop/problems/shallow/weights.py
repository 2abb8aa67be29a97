"""The two weight matrices, and the rescaling of hidden units that leaves the risk unchanged."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.filters.sites import Architecture, chain
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_floats, finite
from jaxdrop.numerics.linalg import divide_or_zero, sqrt_or_zero


class Weights(NamedTuple):
    """The network `x -> w2 w1 x`.

    Attributes:
        w1: `(width, inputs)`. Row i is unit i's incoming vector v_i.
        w2: `(outputs, width)`. Column i is unit i's outgoing vector u_i.
    """

    w1: Array
    w2: Array

    def architecture(self) -> Architecture:
        """Where the hidden units are, for a `Network` on these weights."""
        return chain(("w1", "w2"))


def as_weights(w: Any) -> Weights:
    """Any pair of matrices that can be multiplied, as `Weights` of one dtype."""
    if not isinstance(w, tuple | list) or len(w) != 2:
        raise ValueError(f"weights must be a pair Weights(w1, w2), not {type(w).__name__}")
    w1, w2 = as_floats("w1", w[0], ndim=2), as_floats("w2", w[1], ndim=2)
    if w1.shape[0] != w2.shape[1]:
        raise ValueError(
            "weights must be w1 (width, inputs) and then w2 (outputs, width), "
            f"but their shapes are {w1.shape} and {w2.shape}"
        )
    dtype = trees.dtype_of((w1, w2))
    return Weights(w1, w2) if w1.dtype == w2.dtype else Weights(w1.astype(dtype), w2.astype(dtype))


def unit_norms(w: Weights) -> tuple[Float[Array, " f"], Float[Array, " f"]]:
    """Each unit's squared norms `|v_i|^2` and `|u_i|^2`."""
    return jnp.sum(w.w1**2, axis=1), jnp.sum(w.w2**2, axis=0)


def imbalance_kernel(w: Weights) -> Float[Array, " f"]:
    incoming, outgoing = unit_norms(w)
    return outgoing - incoming


def balance_kernel(w: Weights) -> Weights:
    incoming, outgoing = map(sqrt_or_zero, unit_norms(w))
    common = sqrt_or_zero(incoming * outgoing)
    return Weights(
        w.w1 * divide_or_zero(common, incoming, incoming != 0)[:, None],
        w.w2 * divide_or_zero(common, outgoing, outgoing != 0)[None],
    )


def imbalance(w: Any) -> Float[Array, " f"]:
    """`|u_i|^2 - |v_i|^2` for each hidden unit. The gradient flow conserves it.

    >>> print(jd.imbalance(jd.Weights(jnp.array([[1.0]]), jnp.array([[2.0]]))))
    [3.]
    """
    return call(imbalance_kernel, finite("weights", as_weights(w)))


def balance(w: Any) -> Weights:
    """Rescale each hidden unit to `|u_i| = |v_i|`. The product and the risk do not change.

    >>> print(jd.balance(jd.Weights(jnp.array([[1.0]]), jnp.array([[4.0]]))).w1)
    [[2.]]
    """
    return call(balance_kernel, finite("weights", as_weights(w)))
