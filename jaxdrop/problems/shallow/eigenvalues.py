"""Lists of eigenvalues of a fixed length, in which the blocks of the Hessian report."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.problems.results import Part


class Eigenvalues(NamedTuple):
    """Eigenvalues with their absolute errors. Entries of multiplicity zero are padding."""

    values: Float[Array, " n"]
    errors: Float[Array, " n"]
    multiplicities: Int32[Array, " n"]
    parts: Int32[Array, " n"]

    def or_infinity(self) -> Float[Array, " n"]:
        return jnp.where(self.multiplicities > 0, self.values, jnp.inf)

    def take(self, indices: Array) -> "Eigenvalues":
        return jax.tree.map(lambda leaf: leaf[indices], self)

    def padded(self, size: int) -> "Eigenvalues":
        return jax.tree.map(lambda leaf: jnp.pad(leaf, (0, size - len(leaf))), self)

    def within(self, part: Part | None) -> "Eigenvalues":
        if part is None:
            return self
        return self._replace(multiplicities=jnp.where(self.parts == part, self.multiplicities, 0))


def listed(
    values: Array, errors: ArrayLike, multiplicities: ArrayLike, parts: ArrayLike | Part
) -> Eigenvalues:
    """Broadcast the other arguments against `values`, and flatten them all."""

    def spread(entries: ArrayLike, dtype: jax.typing.DTypeLike) -> Array:
        return jnp.broadcast_to(jnp.asarray(entries, dtype), values.shape).ravel()

    return Eigenvalues(
        values.ravel(),
        spread(errors, values.dtype),
        spread(multiplicities, jnp.int32),
        spread(parts, jnp.int32),
    )


def joined(*lists: Eigenvalues) -> Eigenvalues:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *lists)


def rounding_error(size: Array) -> Array:
    """The error that rounding leaves in any eigenvalue of a matrix whose norm is `size`."""
    return 4.5 * trees.epsilon(size) * size
