"""The linear system behind the core's inverse and the projection on the tangent space.

A change P keeps A a frame, to first order, if `P A' + A P' = 0` and each column of P is
orthogonal to A's. The directions that break the first condition are `across(E A)` for symmetric
E, where `across` removes from each column its part along A's. This module solves

    P A' + A P' = right side,    P = 2 across(E A) / cosh

for E. That is a Lyapunov equation less a term of rank f, so Woodbury's identity leaves one
f x f matrix to invert. It is a graph Laplacian on the hidden units, with one zero for each
group of columns that is orthogonal to all the others.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import linalg, trees
from jaxdrop.problems.shallow.point import Point


def orthogonal_groups(point: Point) -> Bool[Array, "f f"]:
    """Which pairs of units are joined by a chain of columns that are not orthogonal."""
    cosines = linalg.transposed(point.frame) @ point.frame / point.shrinkage.share
    return linalg.same_component(jnp.abs(cosines) > linalg.tie_tolerance(cosines))


def group_count(together: Bool[Array, "f f"]) -> Int32[Array, ""]:
    return jnp.sum(jnp.argmax(together, axis=1) == jnp.arange(len(together)), dtype=jnp.int32)


def _coupling(
    frame: Float[Array, "r f"], values: Float[Array, " r"], fitted: Bool[Array, " r"]
) -> Float[Array, "f f"]:
    """`sum_jk A_ji A_jl A_ki A_kl / (2 (b_j + b_k))` for all units i and l, with `values` b.

    The Cauchy matrix `1 / (b_j + b_k)` has a pivoted Cholesky factor in closed form. About ten of
    its columns give every entry to rounding, and each costs one matrix product.
    """
    transposed = linalg.transposed(frame)

    def add_column(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, rest = carry
        pivot = values[jnp.argmax(jnp.abs(rest))]
        column = rest * jnp.sqrt(pivot) / (values + pivot)
        total += ((transposed * column[None]) @ frame) ** 2
        return total, rest * (values - pivot) / (values + pivot)

    start = jnp.zeros((frame.shape[1],) * 2, frame.dtype), fitted.astype(frame.dtype)
    tolerance = trees.epsilon(frame) / 4
    return jax.lax.while_loop(lambda c: jnp.max(c[1] ** 2) > tolerance, add_column, start)[0]


class Constraints(eqx.Module):
    """The factored system: O(f^3) to build, and O(r^2 f + f^2) for each solve."""

    together: Bool[Array, "f f"]
    rotation: Float[Array, "r r"]
    rotated_frame: Float[Array, "r f"]
    inverse_sums: Float[Array, "r r"]
    coupling: Float[Array, "f f"]
    correction: Float[Array, "f f"]
    cosh: Float[Array, " f"]

    def __init__(self, point: Point) -> None:
        shrinkage, weight = point.shrinkage, 1 / point.cosh
        self.cosh = point.cosh[0]
        gram = (point.frame * weight) @ point.frame.T
        # Padding sits above the true values, so that the two never mix.
        padding = jnp.diag(jnp.where(shrinkage.fitted, 0, 2 * jnp.trace(gram)))
        values, self.rotation = jnp.linalg.eigh(gram + padding)
        self.rotated_frame = frame = self.rotation.T @ point.frame
        self.inverse_sums = 0.5 / (values[:, None] + values[None])

        self.coupling = _coupling(frame, values, shrinkage.fitted)
        identity = jnp.eye(shrinkage.width, dtype=frame.dtype)
        # Each column's own length, not c, so that Newton's method can use this off the frames.
        squares = jnp.sum(frame**2, axis=0, keepdims=True)
        self.together = orthogonal_groups(point)
        null = jnp.sqrt(weight * squares)
        grouped = jnp.where(self.together, null, 0)
        null_projector = null.T * grouped / jnp.sum(grouped**2, axis=1, keepdims=True)
        outer = 4 * (null / squares).T * (null / squares)
        factor = jnp.linalg.cholesky(identity - outer * self.coupling + null_projector)
        half = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
        self.correction = outer * (linalg.transposed(half) @ half)

    def solve(
        self, right_side: Float[Array, "r r"], stretch: Float[Array, " f"] | None = None
    ) -> tuple[Float[Array, "r r"], Float[Array, " f"]]:
        """A solution E, unique up to the identity on each group, and `a_i' E a_i / c`.

        Both matrices are in the basis `rotation`, where the Lyapunov equation is diagonal.
        `stretch` adds `A diag(stretch) A'` to the right side, without the cost of forming it.
        """
        frame = self.rotated_frame
        plain = right_side * self.inverse_sums
        overlaps = jnp.sum(frame * (plain @ frame), axis=0)
        loads = self.correction @ (overlaps + (0 if stretch is None else self.coupling @ stretch))
        total = loads + (0 if stretch is None else stretch)
        solution = plain + ((frame * total[None]) @ frame.T) * self.inverse_sums
        return solution, loads * self.cosh / 4

    def across(
        self, solution: Float[Array, "r r"], parallel: Float[Array, " f"]
    ) -> Float[Array, "r f"]:
        """`across(E A)` for what `solve` gave, back in the frame's own basis."""
        frame = self.rotated_frame
        return self.rotation @ (solution @ frame - frame * parallel[None])

    def keep_rows(self, change: Float[Array, "r f"]) -> Float[Array, "r f"]:
        """The closest change with the same part along each column that leaves `A A'` as it is."""
        overlap = self.rotation.T @ change @ self.rotated_frame.T
        return change - 2 * self.across(*self.solve(overlap + overlap.T)) / self.cosh[None]
