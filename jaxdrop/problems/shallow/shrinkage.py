"""What all minimizers share: the target's singular values, shrunk by a common threshold.

Arrays over the fitted directions are padded with zeros to `r = min(width, outputs, inputs)`,
so that the true number of them can be traced.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import linalg
from jaxdrop.numerics.branches import rarely
from jaxdrop.problems.shallow.weights import Weights

# The units' outgoing and incoming vectors along the fitted directions.
Core = tuple[Float[Array, "r f"], Float[Array, "r f"]]


class Shrinkage(eqx.Module):
    """The product at every minimizer, `left diag(shrunk) right'`.

    Attributes:
        left, singular, right: the target's thin SVD.
        penalty: lam, the weight of the dropout term in the risk.
        rank: rho, the number of fitted directions.
        threshold: alpha, by which their singular values shrink.
        shrunk: s = sigma - alpha.
    """

    left: Float[Array, "e m"]
    singular: Float[Array, " m"]
    right: Float[Array, "h m"]
    penalty: Float[Array, ""]
    rank: Int32[Array, ""]
    threshold: Float[Array, ""]
    shrunk: Float[Array, " r"]
    width: int = eqx.field(static=True)

    @property
    def fitted(self) -> Bool[Array, " r"]:
        return jnp.arange(len(self.shrunk), dtype=jnp.int32) < self.rank

    @property
    def share(self) -> Float[Array, ""]:
        """c = |u_i| |v_i|, the same for every unit."""
        return jnp.sum(self.shrunk) / self.width

    @property
    def resolution(self) -> Float[Array, ""]:
        """Singular values closer than this are tied."""
        return linalg.tie_tolerance(self.singular) * self.singular[0]

    @property
    def first_unfitted(self) -> Float[Array, ""]:
        """sigma_(rho + 1), or zero if every direction is fitted."""
        return jnp.pad(self.singular, (0, 1))[self.rank]

    @property
    def truncated(self) -> Bool[Array, ""]:
        """Whether the minimizers leave out a direction of the target."""
        return self.first_unfitted > self.resolution

    @property
    def tied_with_last(self) -> Bool[Array, " m"]:
        return jnp.abs(self.singular - self.singular[self.rank - 1]) <= self.resolution

    @property
    def on_threshold(self) -> Bool[Array, ""]:
        """Whether a direction is just about to be fitted, which makes an eigenvalue zero."""
        spare = (self.rank < min(self.width, len(self.singular))) & (self.penalty > 0)
        return spare & self.truncated & (self.threshold - self.first_unfitted <= self.resolution)

    def product(self) -> Float[Array, "e h"]:
        size = len(self.shrunk)
        return (self.left[:, :size] * self.shrunk[None]) @ self.right[:, :size].T

    def to_weights(self, outgoing: Float[Array, "r f"], incoming: Float[Array, "r f"]) -> Weights:
        """The weights whose u_i and v_i have these coordinates in the singular bases."""
        size = len(self.shrunk)
        return Weights(incoming.T @ self.right[:, :size].T, self.left[:, :size] @ outgoing)

    def to_core(self, w: Weights) -> Core:
        """The coordinates of u_i and of v_i along the fitted directions."""
        size, fitted = len(self.shrunk), self.fitted[:, None]
        outgoing = linalg.transposed(self.left[:, :size]) @ w.w2
        # Merged with its transpose, the large product would take XLA's slow kernel.
        incoming = jax.lax.optimization_barrier(w.w1 @ self.right[:, :size]).T
        return jnp.where(fitted, outgoing, 0), jnp.where(fitted, incoming, 0)


def deficits(singular: Float[Array, " r"]) -> Float[Array, " r"]:
    """`sum_(i <= j) (sigma_i - sigma_j)`. Direction j is fitted if `f sigma_j` > lam times this."""
    gaps = singular[None] - singular[:, None]
    return jnp.sum(jnp.tril(gaps), axis=1)


def shrink(target: Float[Array, "e h"], penalty: Float[Array, ""], width: int) -> Shrinkage:
    left, singular, right = linalg.svd(target)
    top = singular[:width]
    margins = top - penalty * deficits(top) / width
    rank = jnp.sum(margins > linalg.tie_tolerance(top) * top[0], dtype=jnp.int32)
    fitted = jnp.arange(len(top), dtype=jnp.int32) < rank
    denominator = width + rank.astype(top.dtype) * penalty
    threshold = penalty * jnp.sum(top, where=fitted) / denominator
    # sigma - alpha, arranged so that nothing cancels when the penalty is large.
    excess = jnp.sum(top[:, None] - top[None], axis=1, where=fitted[None])
    shrunk = jnp.where(fitted, (width * top + penalty * excess) / denominator, 0)
    return Shrinkage(left, singular, right, penalty, rank, threshold, shrunk, width)


def align_ties(shrinkage: Shrinkage, w: Weights) -> Shrinkage:
    """Where only some of a group of tied directions are fitted, put those that `w` fits first."""
    tied = shrinkage.tied_with_last
    left, right = shrinkage.left, shrinkage.right

    def rotated() -> tuple[Array, Array]:
        product = (left.T @ w.w2) @ (w.w1 @ right)
        product = jnp.where(tied[:, None] & tied[None], product + product.T, 0)
        product = linalg.divide_or_zero(product, 2 * jnp.linalg.norm(product), product != 0)
        # Whole-number levels keep the order of everything outside the group.
        levels = jnp.where(tied, jnp.argmax(tied), jnp.arange(len(tied))).astype(product.dtype)
        rotation = jnp.linalg.eigh(jnp.diag(levels) - product)[1]
        return left @ rotation, right @ rotation

    split = jnp.sum(tied) > jnp.sum(tied[: len(shrinkage.shrunk)] & shrinkage.fitted)
    bases = rarely(split, rotated, (left, right))
    return eqx.tree_at(lambda s: (s.left, s.right), shrinkage, bases)
