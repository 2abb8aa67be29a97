"""Exact reduced coordinates for the flow and for descent.

The gradient moves the rows of W1 only within the span of the target's rows and their own, which
has at most `outputs + width` dimensions however many inputs there are. Likewise W2's columns.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.numerics.linalg import spectral_norm_bound, transposed
from jaxdrop.problems.coordinates import AbstractCoordinates
from jaxdrop.problems.shallow.weights import Weights


class Columns(NamedTuple):
    """The units' vectors u_i and v_i, as columns."""

    outgoing: Array
    incoming: Array


def _squared_lengths(columns: Float[Array, "n f"]) -> Float[Array, "1 f"]:
    rows, width = columns.shape
    if rows <= 32 or rows % 2:
        return jnp.sum(columns**2, axis=0, keepdims=True)
    # On CPU, XLA splits a sum over more than 32 rows into three kernels. Folding saves two.
    halves = jnp.sum(columns.reshape(rows // 2, 2 * width) ** 2, axis=0, keepdims=True)
    return halves[:, :width] + halves[:, width:]


class ReducedCoordinates(AbstractCoordinates):
    """Coordinates in which the risk is `factor (|target - X Z'|^2 + penalty sum |x|^2 |z|^2)`."""

    target: Float[Array, "j k"]
    penalty: Float[Array, ""]
    factor: Float[Array, ""]
    output_basis: Float[Array, "e j"] | None
    input_basis: Float[Array, "h k"] | None

    def gradient(self, state: Columns) -> Columns:
        outgoing, incoming = state
        twice = 2 * self.factor
        residual = twice * (outgoing @ incoming.T - self.target)
        return Columns(
            residual @ incoming + outgoing * (twice * self.penalty * _squared_lengths(incoming)),
            transposed(residual) @ outgoing
            + incoming * (twice * self.penalty * _squared_lengths(outgoing)),
        )

    def expand(self, state: Columns) -> Weights:
        return Weights(
            state.incoming.T if self.input_basis is None else (self.input_basis @ state.incoming).T,
            state.outgoing if self.output_basis is None else self.output_basis @ state.outgoing,
        )

    def units(self, state: Columns) -> tuple[Float[Array, ""], Float[Array, ""]]:
        size = jnp.linalg.norm(self.target)
        return jnp.sqrt(size), self.factor * size**1.5

    def curvature_bound(self, state: Columns) -> Float[Array, ""]:
        """The top eigenvalue of the 2 x 2 matrix of the norms of the Hessian's blocks."""
        outgoing, incoming = map(spectral_norm_bound, state)
        out_lengths, in_lengths = map(_squared_lengths, state)
        first = incoming**2 + self.penalty * jnp.max(in_lengths)
        second = outgoing**2 + self.penalty * jnp.max(out_lengths)
        cross = spectral_norm_bound(state.outgoing @ state.incoming.T - self.target)
        cross += 2 * self.penalty * jnp.sqrt(jnp.max(out_lengths * in_lengths))
        cross += outgoing * incoming
        return self.factor * (first + second + jnp.hypot(first - second, 2 * cross))


def _compress(
    target: Float[Array, "n other"], columns: Float[Array, "n f"], spare: int
) -> tuple[Array | None, Array, Array]:
    """An orthonormal basis of the target and `spare` columns, if that is smaller; both in it."""
    stacked = jnp.concatenate([target, columns[:, :spare]], axis=1)
    if stacked.shape[0] <= stacked.shape[1]:
        return None, target, columns
    basis, triangle = jnp.linalg.qr(stacked)
    target, first = jnp.split(triangle, [target.shape[1]], axis=1)
    return basis, target, jnp.concatenate([first, basis.T @ columns[:, spare:]], axis=1)


def reduce(
    target: Float[Array, "e h"], penalty: Array, gain: Array, w: Weights, spare: int
) -> tuple[ReducedCoordinates, Columns]:
    """Beside the target's axes it keeps `spare` others. A whole run needs one for each unit."""
    input_basis, flipped, incoming = _compress(target.T / gain, w.w1.T, spare)
    output_basis, target, outgoing = _compress(flipped.T, w.w2, spare)
    coordinates = ReducedCoordinates(target, penalty, gain**2, output_basis, input_basis)
    return coordinates, Columns(outgoing, incoming)
