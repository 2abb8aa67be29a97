"""A first layer that tolerates dropout on its edges and on the input itself."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.filters.bernoulli import AbstractBernoulli, probability
from jaxdrop.numerics.calls import compiled
from jaxdrop.numerics.checks import as_callable, as_count, as_scalar
from jaxdrop.numerics.lattice import binomial_share


def _identity(x: Array) -> Array:
    return x


class FirstLayer(eqx.Module):
    """In place of `W x`, 2N copies of the input, each with masks F and g of its own:

        Z = (1/N) sum_i (-1)^i (V * F_i) s((-1)^i scale (g_i * x))
        V = W / (scale slopes E F E g)

    Attributes:
        keep_prob: that of the input's masks g. Those of F come from the tree's filter.
        copies: N.
        activation: s, with `s(0) = 0`; `slopes`, the sum of its two slopes there, must not be 0.
        scale: for a piecewise linear s any will do. Otherwise the bias vanishes with it.

    >>> FirstLayer(keep_prob=0.8, activation=jax.nn.relu).slopes
    1.0
    """

    keep_prob: Array | np.ndarray
    scale: Array | np.ndarray
    activation: Any
    copies: int = eqx.field(static=True)
    slopes: float = eqx.field(static=True)

    def __init__(
        self,
        *,
        keep_prob: ArrayLike,
        copies: Any = 1,
        activation: Any = _identity,
        scale: ArrayLike = 1.0,
    ) -> None:
        self.keep_prob = as_scalar("keep_prob", keep_prob, 0, 1, "(]")
        self.scale, self.copies = as_scalar("scale", scale), as_count("copies", copies)
        self.activation = as_callable("activation", activation)
        with jax.ensure_compile_time_eval():
            points = jnp.array([0, -1e-30, 1e-30])
            values, slopes = jax.jvp(activation, (points,), (jnp.ones_like(points),))
            at_zero, self.slopes = float(values[0]), float(slopes[1] + slopes[2])
        if at_zero != 0:
            raise ValueError(f"the activation must be 0 at 0, not {at_zero:g}")
        if not 1e-6 < abs(self.slopes) < np.inf:
            raise ValueError(f"the activation's two slopes at 0 add up to {self.slopes:g}")

    def with_copies(self, copies: int) -> "FirstLayer":
        options = {"keep_prob": self.keep_prob, "activation": self.activation, "scale": self.scale}
        return FirstLayer(copies=copies, **options)

    def _sides(self, x: Array) -> Float[Array, "2 inputs"]:
        """The terms of even and of odd i, without their masks."""
        scale = jnp.asarray(self.scale, x.dtype)
        return jnp.stack([self.activation(scale * x), -self.activation(-scale * x)]) / (
            scale * self.slopes
        )

    def draw(
        self,
        key: PRNGKeyArray,
        filter: AbstractBernoulli,
        copies: Any,
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> Float[Array, "*leaves 2 rows inputs"]:
        """The mean of `F g / (E F E g)` over each side's `copies`, for masks F of this `shape`."""
        *leaves, rows, inputs = shape
        inner, outer = (probability(p, dtype) for p in (self.keep_prob, filter.keep_prob))
        input_key, edge_key = jax.random.split(key)
        present = binomial_share(input_key, copies, inner, (*leaves, 2, 1, inputs))
        counts = jnp.round(present * copies)
        return (
            present
            * binomial_share(edge_key, counts, outer, (*leaves, 2, rows, inputs))
            / (inner * outer)
        )

    def product(self, matrix: Array, masks: Float[Array, "2 rows inputs"], x: Array) -> Array:
        """Z."""
        return jnp.einsum("soi,si->o", matrix[None] * masks, self._sides(x))

    @compiled
    def replaced(self, matrix: Array, x: Array) -> Array:
        """Z with every mask replaced by its mean."""
        keep_prob = probability(self.keep_prob, x.dtype)
        return matrix @ jnp.sum(self._sides(keep_prob * x), axis=0) / keep_prob

    @compiled
    def moments(self, matrix: Array, filter: AbstractBernoulli, x: Array) -> tuple[Array, Array]:
        """The mean and the variance of Z."""
        sides = self._sides(x)
        survival = probability(self.keep_prob, x.dtype) * probability(filter.keep_prob, x.dtype)
        spread = (1 / survival - 1) / self.copies
        return matrix @ jnp.sum(sides, axis=0), spread * matrix**2 @ jnp.sum(sides**2, axis=0)
