"""The case `keep_prob = 1`, where every factorisation of the best product is a minimizer.

With J the derivative of `W2 W1`, the manifold's tangent space is the kernel of J, and the
eigenvalues of `J J'` are the sums `a_i + b_j` of one of `W2 W2'` and one of `W1'W1`.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import linalg
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.results import Part
from jaxdrop.problems.shallow.eigenvalues import Eigenvalues, listed, rounding_error
from jaxdrop.problems.shallow.shrinkage import Shrinkage
from jaxdrop.problems.shallow.weights import Weights


class _Layer(eqx.Module):
    """The eigenpairs of `M M'`. The last of `values` is the zero of M's left null space."""

    vectors: Float[Array, "n k"]
    values: Float[Array, " count"]
    positive: Bool[Array, " count"]

    def __init__(self, matrix: Float[Array, "n f"], least_rank: Int32[Array, ""]) -> None:
        self.vectors, singular, _ = linalg.svd(matrix)
        # Minimizers of several ranks meet here, so only a tolerance can tell which this is.
        kept = singular > tolerances(singular).minimizer * singular[0]
        kept |= jnp.arange(len(singular), dtype=jnp.int32) < least_rank
        self.values, self.positive = jnp.pad(singular**2, (0, 1)), jnp.pad(kept, (0, 1))

    @property
    def rank(self) -> Int32[Array, ""]:
        return jnp.sum(self.positive, dtype=jnp.int32)

    @property
    def multiplicities(self) -> Int32[Array, " count"]:
        size, count = self.vectors.shape
        return jnp.ones(count + 1, jnp.int32).at[-1].set(size - count)

    def vector(self, index: Array) -> Float[Array, " n"]:
        rest = linalg.orthogonal_direction(self.vectors)
        return jnp.column_stack([self.vectors, rest])[:, index]


def pull_back(w: Weights, change: Float[Array, "e h"]) -> Weights:
    """J' times a change of the product."""
    return Weights(w.w2.T @ change, change @ w.w1.T)


class Factorization(eqx.Module):
    """J at the weights `w`, diagonalised."""

    w: Weights
    outputs: _Layer
    inputs: _Layer

    def __init__(self, shrinkage: Shrinkage, w: Weights) -> None:
        self.w = w
        self.outputs, self.inputs = _Layer(w.w2, shrinkage.rank), _Layer(w.w1.T, shrinkage.rank)

    @property
    def sums(self) -> Float[Array, "i j"]:
        positive = self.outputs.positive[:, None] | self.inputs.positive[None]
        return jnp.where(positive, self.outputs.values[:, None] + self.inputs.values[None], 0)

    @property
    def multiplicities(self) -> Int32[Array, "i j"]:
        return jnp.outer(self.outputs.multiplicities, self.inputs.multiplicities)

    def eigenvalues(self, shrinkage: Shrinkage) -> Eigenvalues:
        """Those of the Hessian `2 J'J`, less the ones that a target's tail changes."""
        core = self.outputs.positive[:, None] & self.inputs.positive[None]
        counts = jnp.where(core | ((self.sums > 0) & ~shrinkage.truncated), self.multiplicities, 0)
        values = 2 * self.sums
        # An error in a singular value changes its square in proportion to that value.
        errors = rounding_error(2 * jnp.sqrt(values * values[0, 0]))
        return listed(values, errors, counts, jnp.where(core, int(Part.CORE), int(Part.UNUSED)))

    def direction(self, position: Array) -> Weights:
        """The eigenvector of entry `position` of `eigenvalues`."""
        row, column = jnp.divmod(position, len(self.inputs.values))
        return pull_back(self.w, jnp.outer(self.outputs.vector(row), self.inputs.vector(column)))

    def rank(self) -> Int32[Array, ""]:
        """The rank of J."""
        outputs, inputs = len(self.outputs.vectors), len(self.inputs.vectors)
        return outputs * inputs - (outputs - self.outputs.rank) * (inputs - self.inputs.rank)

    def extra_zeros(self, shrinkage: Shrinkage) -> Int32[Array, ""]:
        """How far J's rank falls short of that on the largest sheet of minimizers through `w`.

        Along a sheet the layers' ranks grow until they fill the width, or one of them is full.
        """
        outputs, inputs = len(self.outputs.vectors), len(self.inputs.vectors)
        left = jnp.arange(outputs + 1, dtype=jnp.int32)
        right = jnp.minimum(inputs, shrinkage.width + shrinkage.rank - left)
        reachable = (left >= self.outputs.rank) & (right >= self.inputs.rank)
        least_rank = outputs * inputs - jnp.max(
            (outputs - left) * (inputs - right), where=reachable, initial=0
        )
        return jnp.maximum(least_rank - self.rank(), 0)

    def least_change(self, change: Float[Array, "e h"], damping: Array | float = 0.0) -> Weights:
        """`J' (J J' + damping)^+ change`: the shortest move that changes the product so."""
        left, right = self.outputs.vectors, self.inputs.vectors
        # An empty null space must be masked, or its rounding is divided by a small value.
        present = (self.sums > 0) & (self.multiplicities > 0)
        inverse = linalg.divide_or_zero(1.0, self.sums + damping, present)
        inside = left.T @ change @ right
        return pull_back(
            self.w,
            left @ (inside * inverse[:-1, :-1]) @ right.T
            + left @ ((left.T @ change - inside @ right.T) * inverse[:-1, -1:])
            + ((change @ right - left @ inside) * inverse[-1:, :-1]) @ right.T,
        )
