"""The Hessian outside the core: the unused directions and the tail of the target.

With `Mu = 2 (W2'W2 + lam Diag W2'W2)` and `Mv` the same of `W1 W1'`, an unused input has the
Hessian Mu, an unused output Mv, and a singular value sigma that is not fitted has
`[[Mv, -2 sigma I], [-2 sigma I, Mu]]`.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import linalg
from jaxdrop.numerics.branches import either
from jaxdrop.problems.results import Part
from jaxdrop.problems.shallow.eigenvalues import Eigenvalues, joined, listed, rounding_error
from jaxdrop.problems.shallow.point import Point
from jaxdrop.problems.shallow.shrinkage import Core, Shrinkage
from jaxdrop.problems.shallow.weights import Weights


def _layer_block(shrinkage: Shrinkage, vectors: Float[Array, "n f"]) -> Float[Array, "f f"]:
    gram = vectors.T @ vectors
    return 2 * (gram + shrinkage.penalty * jnp.diag(jnp.diagonal(gram)))


def _spare_inputs(shrinkage: Shrinkage) -> int:
    return len(shrinkage.right) - len(shrinkage.left)


def _unused_block(shrinkage: Shrinkage, core: Core) -> Float[Array, "f f"]:
    return _layer_block(shrinkage, core[0] if _spare_inputs(shrinkage) > 0 else core[1])


def _tail_block(shrinkage: Shrinkage, core: Core, index: Array) -> Float[Array, "n n"]:
    outgoing, incoming = (_layer_block(shrinkage, vectors) for vectors in core)
    coupling = -2 * shrinkage.singular[index] * jnp.eye(shrinkage.width, dtype=outgoing.dtype)
    return jnp.block([[incoming, coupling], [coupling, outgoing]])


def _tied_counts(shrinkage: Shrinkage) -> tuple[Int32[Array, ""], Int32[Array, ""]]:
    """How many fitted and how many unfitted singular values tie with the last fitted one."""
    tied = shrinkage.tied_with_last
    fitted = jnp.sum(tied[: len(shrinkage.shrunk)] & shrinkage.fitted, dtype=jnp.int32)
    return fitted, jnp.sum(tied, dtype=jnp.int32) - fitted


def _tail_zeros(shrinkage: Shrinkage, index: Array) -> Int32[Array, ""]:
    """Imbalance is a congruence of a tail block, so its zeros can be counted from the ties."""
    return jnp.where(shrinkage.tied_with_last[index], _tied_counts(shrinkage)[0], 0)


def outer_zeros(shrinkage: Shrinkage) -> Int32[Array, ""]:
    """One extra zero for each way to swap a fitted direction for an unfitted one tied with it."""
    fitted, unfitted = _tied_counts(shrinkage)
    return fitted * unfitted


def _applies(shrinkage: Shrinkage) -> Bool[Array, ""]:
    """Without dropout, a network wide enough to fit everything has no such blocks."""
    return (shrinkage.penalty > 0) | shrinkage.truncated


def slowest_tail_indices(shrinkage: Shrinkage) -> Int32[Array, " 2"]:
    """The blocks that can hold the tail's smallest positive value: the first, and one past ties."""
    unfitted = _tied_counts(shrinkage)[1]
    past = jnp.where(unfitted > 0, shrinkage.rank + unfitted, len(shrinkage.singular))
    return jnp.stack([shrinkage.rank, past])


def outer_eigenvalues(point: Point, core: Core, indices: Int32[Array, " k"]) -> Eigenvalues:
    """The f unused eigenvalues, then 2 f for each of the singular values `indices`."""
    shrinkage = point.shrinkage
    width, size = shrinkage.width, len(shrinkage.shrunk)
    # The eigenvalues of both Mu and Mv at a balanced point, ascending.
    closed_form = 2 * (shrinkage.threshold + jnp.pad(shrinkage.shrunk, (0, width - size))[::-1])
    spare = abs(_spare_inputs(shrinkage))

    def exists(index: Array) -> Array:
        return _applies(shrinkage) & (index >= shrinkage.rank) & (index < len(shrinkage.singular))

    def tail(index: Array) -> Eigenvalues:
        present = exists(index)
        shift = 2 * shrinkage.singular[index]
        values = either(
            point.balanced | ~present,
            lambda: jnp.sort(jnp.concatenate([closed_form - shift, closed_form + shift])),
            lambda: jnp.linalg.eigvalsh(_tail_block(shrinkage, core, index)),
        )
        positive = jnp.arange(2 * width, dtype=jnp.int32) >= _tail_zeros(shrinkage, index)
        return listed(values, rounding_error(values[-1]), present & positive, Part.TAIL)

    unused = either(
        point.balanced | (spare == 0),
        lambda: closed_form,
        lambda: jnp.linalg.eigvalsh(_unused_block(shrinkage, core)),
    )
    tails = either(
        ~exists(indices).any(),
        lambda: listed(jnp.zeros(2 * width * len(indices), unused.dtype), 0, 0, Part.TAIL),
        lambda: jax.tree.map(jnp.ravel, jax.lax.map(tail, indices)),
    )
    count = jnp.where(_applies(shrinkage), spare, 0)
    return joined(
        listed(unused, rounding_error(unused[-1]), count, Part.UNUSED),
        tails,
    )


def outer_direction(
    shrinkage: Shrinkage, core: Core, indices: Int32[Array, " k"], position: Array
) -> Weights:
    """The eigenvector of entry `position` of `outer_eigenvalues`."""
    width = shrinkage.width

    def unused() -> Weights:
        vector = jnp.linalg.eigh(_unused_block(shrinkage, core))[1][:, position]
        return Weights(
            jnp.outer(vector, linalg.orthogonal_direction(shrinkage.right)),
            jnp.outer(linalg.orthogonal_direction(shrinkage.left), vector),
        )

    def tail() -> Weights:
        block, column = jnp.divmod(position - width, 2 * width)
        index = indices[block]
        vector = jnp.linalg.eigh(_tail_block(shrinkage, core, index))[1][:, column]
        return Weights(
            jnp.outer(vector[width:], shrinkage.right[:, index]),
            jnp.outer(shrinkage.left[:, index], vector[:width]),
        )

    return jax.lax.cond(position < width, unused, tail)
