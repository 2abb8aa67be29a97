"""A minimizer in terms of its frame and scales."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrop.numerics import trees
from jaxdrop.problems.shallow.frames import fit_rows
from jaxdrop.problems.shallow.shrinkage import Core, Shrinkage
from jaxdrop.problems.shallow.weights import Weights


class Point(eqx.Module):
    """The minimizer `W2 = U A C`, `W1 = C^-1 A' V'`, with `frame` A and `log_scale` log C."""

    shrinkage: Shrinkage
    frame: Float[Array, "r f"]
    log_scale: Float[Array, " f"]

    @property
    def scale(self) -> Float[Array, "1 f"]:
        return jnp.exp(self.log_scale)[None]

    @property
    def cosh(self) -> Float[Array, "1 f"]:
        """`(C^2 + C^-2) / 2`: the metric that imbalance puts on each column of the frame."""
        return jnp.cosh(2 * self.log_scale)[None]

    @property
    def sinh(self) -> Float[Array, "1 f"]:
        return jnp.sinh(2 * self.log_scale)[None]

    @property
    def balanced(self) -> Bool[Array, ""]:
        """Whether C = I up to rounding, so that the closed forms apply."""
        even = jnp.max(jnp.abs(self.log_scale)) <= 64 * trees.epsilon(self.frame)
        return even & (self.shrinkage.penalty > 0)

    def weights(self) -> Weights:
        return self.shrinkage.to_weights(self.frame * self.scale, self.frame / self.scale)

    def along(self, change: Float[Array, "r f"]) -> Float[Array, "r f"]:
        """The part of each column of `change` that is parallel to the frame's column."""
        overlaps = jnp.sum(self.frame * change, axis=0, keepdims=True)
        return self.frame * (overlaps / self.shrinkage.share)


def nearby_point(shrinkage: Shrinkage, core: Core) -> Point:
    """A point close to `core`. Its columns have equal lengths only if that is a minimizer's."""
    outgoing, incoming = core
    # Unlike the ratio |u|/|v|, the imbalance is insensitive to noise in the smaller vector.
    log_scale = jnp.arcsinh(jnp.sum(outgoing**2 - incoming**2, axis=0) / (2 * shrinkage.share)) / 2
    scale = jnp.exp(log_scale)[None]
    frame = (outgoing * scale + incoming / scale) / (scale**2 + scale**-2)
    return Point(shrinkage, fit_rows(frame, shrinkage.shrunk), log_scale)
