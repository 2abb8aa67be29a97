"""The Hessian of a linear network, with its first matrix U eliminated.

All of the data's conditioning sits in U, and the risk is quadratic in it. With `rest` the other
weights, t the outputs and a last 1, `D = E[x x']` and `C = E[t x']`,

    risk = tr(M U D U') - 2 <N C, U> + r + decay |U|^2

where M, N and r depend on `rest` alone. In the eigenvectors of M and of D, the block of the Hessian
in U is the diagonal `2 m_i d_j + 2 decay`. Its Schur complement has the order of `rest`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.linalg import divide_or_zero, graded_eigh
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.curvature.direct import AbstractDirect, Condensed
from jaxdrop.problems.curvature.hessian import Found
from jaxdrop.problems.curvature.matrix_free import DEFAULT_COUNT
from jaxdrop.problems.curvature.products import Operator, Vector
from jaxdrop.problems.curvature.scaling import Scaling, filled
from jaxdrop.problems.curvature.stationary import Stationary
from jaxdrop.problems.linear.axes import Axes
from jaxdrop.problems.linear.blocks import blocks_after_first
from jaxdrop.problems.linear.layers import Noise, parts

# What a gradient costs in flops however small it is, for the launches of its kernels.
_LEAST_FLOPS = 1e6
# Up to this many inputs for each row of `[U D; C]`, a basis of those rows costs more than it saves.
_FEW_INPUTS = 1.5


def _floored(curvatures: Array, decay: Array | float = 0.0) -> Array:
    """Those of one layer's units. One that has died would otherwise turn noise into curvature."""
    return curvatures + trees.epsilon(curvatures) ** 0.4 * (jnp.mean(curvatures) + decay)


@dataclasses.dataclass(frozen=True)
class Eliminated(AbstractDirect):
    """Flat vectors have U first.

    Attributes:
        unit_values, unit_axes: the eigenpairs of M.
        unit_sizes: the same quadratic forms of M's diagonal, against which they are judged.
        rest_hessian: the block of the Hessian in `rest`.
        coupling, data: their product is the block between `rest` and U, in the axes of M and D.
            It is the derivative of `2 [M, -N]` times `[U D; C]`, whose rows `data` spans. With
            few inputs there is no `data`.
    """

    axes: Axes
    decay: Float[Array, ""]
    biased: bool
    unit_values: Float[Array, " f"]
    unit_axes: Float[Array, "f f"]
    unit_sizes: Float[Array, " f"]
    rest_hessian: Float[Array, "rest rest"]
    coupling: Float[Array, "rest f columns"]
    data: Float[Array, "columns inputs"] | None
    structured: ClassVar[bool] = True

    @classmethod
    def at(
        cls,
        gradient: Operator,
        w: tuple[Any, ...],
        noises: Sequence[Noise],
        axes: Axes,
        decay: Array,
    ) -> "Eliminated":
        """`noises` are those of the layers after the first."""
        first, bias = parts(w[0])
        unravel = ravel_pytree((bias, w[1:]))[1]
        rotated, roots = first @ axes.rotation, jnp.sqrt(axes.variances)[None]
        whitened = jnp.concatenate([rotated * roots, divide_or_zero(axes.cross, roots, roots > 0)])
        moments = whitened[: len(first)] @ whitened.T
        form, changes, rest_hessian = blocks_after_first(w, noises, decay, moments, axes.targets)
        m = form[:, : len(first)]
        block = 2 * jnp.outer(_floored(jnp.diagonal(m)), axes.rotation**2 @ axes.variances)
        others = unravel(jnp.abs(jnp.diagonal(rest_hessian)))
        others = jax.tree.map(lambda leaf: _floored(leaf, decay), others)
        diagonal = ravel_pytree((block + 2 * decay, others))[0]
        unit_values, unit_axes = graded_eigh(m)
        if whitened.shape[1] <= _FEW_INPUTS * len(whitened):
            mixed, data = whitened * roots, None
        else:  # the digits that cancel must do so before the coupling is squared
            basis, triangle = jnp.linalg.qr(whitened.T)
            mixed, data = triangle.T, basis.T * roots
        coupling = jnp.einsum("ki,rka->ria", 2 * unit_axes, changes @ mixed)
        return cls(
            gradient,
            ravel_pytree(w)[0],
            filled(jnp.sqrt(diagonal), diagonal == 0),
            axes,
            decay,
            bias is not None,
            unit_values,
            unit_axes,
            _floored(jnp.diagonal(m)) @ unit_axes**2,
            rest_hessian,
            coupling,
            data,
        )

    def scaling(self) -> Scaling:
        return Scaling(self.scales, jnp.zeros(len(self.scales), bool))

    @property
    def cost(self) -> float:
        rest, inputs = len(self.rest_hessian), len(self.axes.variances)
        flops = 2 * self.coupling.size * (rest + 8 * len(self.unit_axes)) + rest**3 / 3
        return flops / (_LEAST_FLOPS + 6 * inputs * len(self.point))

    def _split(self, vector: Vector) -> tuple[Float[Array, "f inputs"], Float[Array, " rest"]]:
        """The part in U, in the axes of M and D; and the rest."""
        first, rest = jnp.split(vector, [len(vector) - len(self.rest_hessian)])
        first = first.reshape(len(self.unit_axes), -1)
        return self.unit_axes.T @ first @ self.axes.rotation, rest

    def _own(self) -> tuple[Float[Array, "f inputs"], Float[Array, " rest"]]:
        """The curvature against which a zero is judged, for each pivot and for the rest."""
        block = 2 * jnp.outer(self.unit_sizes, self.axes.variances).ravel() + 2 * self.decay
        rest = self.scales[len(block) :] ** 2
        return filled(block, block == 0).reshape(len(self.unit_axes), -1), rest

    def own_curvature(self, vector: Vector) -> Float[Array, ""]:
        (first, rest), (block, own) = self._split(vector), self._own()
        return jnp.vdot(first**2, block) + rest**2 @ own

    def own_range(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        own = ravel_pytree(self._own())[0]
        return jnp.min(own), jnp.max(own)

    def condensed(self, shift: ArrayLike, margin: ArrayLike, level: ArrayLike = 0.0) -> Condensed:
        """Pivots up to `level` count as zeros, and are not divided by."""
        (block, own), unit_axes, data = self._own(), self.unit_axes, self.data
        pivots = 2 * jnp.outer(self.unit_values, self.axes.variances) + 2 * self.decay
        pivots += shift + margin * block
        inverse = divide_or_zero(1.0, pivots, jnp.abs(pivots) > level * block)

        rest_count, width, columns = self.coupling.shape
        coupling = self.coupling.reshape(rest_count, width * columns)

        def coupled(rest: Array) -> Array:
            first = (rest @ coupling).reshape(width, columns)
            return first if data is None else first @ data

        def coupled_back(first: Array) -> Array:
            return coupling @ (first if data is None else first @ data.T).ravel()

        if data is None:
            through = self.coupling * inverse[None]
        else:  # one sum over the many inputs serves every direction
            kernels = (inverse[:, None] * data[None]) @ data.T
            through = jnp.einsum("ria,iab->rib", self.coupling, kernels)
        scales = jnp.sqrt(own + jnp.abs(shift))
        complement = self.rest_hessian + jnp.diag(shift + margin * own)
        complement -= through.reshape(coupling.shape) @ coupling.T

        def solve(inner: Operator, vector: Array) -> Array:
            first, rest = self._split(vector)
            rest = inner((rest - coupled_back(inverse * first)) / scales) / scales
            first = unit_axes @ (inverse * (first - coupled(rest))) @ self.axes.rotation.T
            return jnp.concatenate([first.ravel(), rest])

        scaled = complement / scales[:, None] / scales[None]
        return Condensed((pivots / block).ravel(), scaled, solve)

    def newton_step(self, at: Stationary) -> Vector:
        _, complement, solve = self.condensed(0.0, 0.0, at.zero_level)
        values, vectors = jnp.linalg.eigh(complement)
        inverse = divide_or_zero(1.0, values, jnp.abs(values) > at.zero_level)
        return solve(lambda vector: vectors @ (inverse * (vector @ vectors)), at.residual)

    def eigenvalues(self, at: Stationary, count: int | None, known: Float[Array, "k n"]) -> Found:
        level = at.zero_level
        pivots, complement, _ = self.condensed(0.0, 0.0, level)
        scaled = jnp.concatenate([pivots, jnp.linalg.eigvalsh(complement)])
        found = self.certified(at, scaled, count or DEFAULT_COUNT)
        # Inputs that nearly express the constant would make the first bias look like a zero.
        exact = 1e3 * trees.epsilon(level) if tolerances(level).tells_zeros else -1
        hidden = (self.axes.constant < at.least_gap * level) & (
            jnp.sqrt(self.axes.constant) > exact
        )
        unsure = (~self.axes.resolved | (self.biased & hidden)) & (found.zeros > 0)
        status = first_status(
            (unsure, at_precision(level.dtype, Status.NO_GAP)), (True, found.status)
        )
        # With the data's conditioning gone, only weight decay turns zeros into tiny eigenvalues.
        return found._replace(
            trusted_zeros=jnp.where(self.decay == 0, found.zeros, 0), status=status
        )
