"""Reading a minimizer's frame and scales off its weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.problems.shallow.frames import fit_rows
from jaxdrop.problems.shallow.shrinkage import Shrinkage, align_ties
from jaxdrop.problems.shallow.weights import Weights

_PROBES = 8


def minimizer_tolerance(array: Array) -> float:
    """The relative distance within which weights count as a minimizer."""
    return 1e-6 if array.dtype == jnp.float64 else 1e-3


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


def nearby_point(shrinkage: Shrinkage, w: Weights) -> Point:
    """A point close to `w`, whose columns have equal lengths only if `w` is a minimizer."""
    outgoing, incoming = shrinkage.to_core(w)
    # Unlike the ratio |u|/|v|, the imbalance is insensitive to noise in the smaller vector.
    log_scale = jnp.arcsinh(jnp.sum(outgoing**2 - incoming**2, axis=0) / (2 * shrinkage.share)) / 2
    scale = jnp.exp(log_scale)[None]
    frame = (outgoing * scale + incoming / scale) / (scale**2 + scale**-2)
    return Point(shrinkage, fit_rows(frame, shrinkage.shrunk), log_scale)


def _unfitted_squares(
    shrinkage: Shrinkage, basis: Float[Array, "n m"], vectors: Float[Array, "f n"]
) -> Float[Array, " f"]:
    """Each vector's squared length outside the fitted directions, from a few generic probes.

    A difference of squares would lose half the digits, and a full projection rivals the SVD's cost.
    """
    basis = basis[:, : len(shrinkage.shrunk)]
    probes = trees.generic_like(jnp.zeros((len(basis), _PROBES), basis.dtype))
    probes -= basis @ jnp.where(shrinkage.fitted[:, None], basis.T @ probes, 0)
    return jnp.mean((vectors @ probes) ** 2, axis=1)


def locate(shrinkage: Shrinkage, w: Weights) -> tuple[Point, Float[Array, ""], Int32[Array, ""]]:
    """The minimizer that `w` is, an estimate of its distance from one, and a status."""
    point = nearby_point(align_ties(shrinkage, w), w)
    shrinkage, squared_scale = point.shrinkage, point.scale[0] ** 2
    core = shrinkage.to_core(w)

    def filtered() -> tuple[Array, Array]:
        outgoing = jnp.sum((core[0] - point.frame * point.scale) ** 2, axis=0)
        incoming = jnp.sum((core[1] - point.frame / point.scale) ** 2, axis=0)
        outgoing += _unfitted_squares(shrinkage, shrinkage.left, w.w2.T)
        incoming += _unfitted_squares(shrinkage, shrinkage.right, w.w1)
        uneven = (jnp.linalg.norm(point.frame, axis=0) - jnp.sqrt(shrinkage.share)) ** 2
        plain = jnp.sum(incoming + outgoing + 2 * point.cosh[0] * uneven)
        # Judged after balancing, or a unit's long vector would hide any error in its short one.
        balanced = jnp.sum(incoming * squared_scale + outgoing / squared_scale + 2 * uneven)
        return jnp.sqrt(plain), jnp.sqrt(balanced / (2 * jnp.sum(shrinkage.shrunk)))

    def unfiltered() -> tuple[Array, Array]:
        # Without dropout, any factorisation of the product is a minimizer.
        misfit = jnp.linalg.norm(w.w2 @ w.w1 - shrinkage.product())
        size = jnp.linalg.norm(shrinkage.shrunk)
        return misfit / jnp.maximum(trees.norm(w), jnp.sqrt(size)), misfit / size

    distance, defect = jax.lax.cond(shrinkage.penalty == 0, unfiltered, filtered)
    status = first_status(
        (~jnp.isfinite(defect + shrinkage.penalty), Status.INVALID_INPUT),
        (shrinkage.on_threshold, at_precision(defect.dtype, Status.NOT_EXPONENTIAL)),
        (defect > minimizer_tolerance(defect), Status.NOT_A_MINIMIZER),
    )
    return point, distance, status
