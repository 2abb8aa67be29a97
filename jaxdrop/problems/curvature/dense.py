"""The Hessian as a matrix, for any risk of a few thousand weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.numerics.linalg import graded_svd, sqrt_or_zero
from jaxdrop.numerics.status import Status
from jaxdrop.problems.curvature.direct import AbstractDirect, Condensed
from jaxdrop.problems.curvature.hessian import Found
from jaxdrop.problems.curvature.products import Operator, Vector, dense_hessian
from jaxdrop.problems.curvature.scaling import filled
from jaxdrop.problems.curvature.stationary import Stationary

# The most weights for which the Hessian is formed by default, and at all.
DENSE_BY_DEFAULT, DENSE_AT_MOST = 2048, 8192


def check_dense_size(size: int, advice: str) -> None:
    if size > DENSE_AT_MOST:
        raise ValueError(
            f"a dense Hessian of {size:,} weights is over the limit of {DENSE_AT_MOST:,}; {advice}"
        )


def unscaled_eigenpairs(
    values: Vector, vectors: Float[Array, "n n"], scales: Vector
) -> tuple[Vector, Float[Array, "n n"]]:
    """The eigenpairs of H, largest first, from those of `H / (scales scales')`.

    Each value keeps its relative accuracy. Those that are not positive become zeros.
    """
    root = sqrt_or_zero(values)[:, None] * vectors.T * scales[None]
    singular, right = graded_svd(root[::-1])
    return jnp.where(jnp.arange(len(values)) < jnp.sum(values > 0), singular**2, 0), right


@dataclasses.dataclass(frozen=True)
class Dense(AbstractDirect):
    """Nothing is eliminated."""

    matrix: Float[Array, "n n"]

    @classmethod
    def at(cls, gradient: Operator, point: Vector) -> "Dense":
        matrix = dense_hessian(gradient, point)
        diagonal = jnp.abs(jnp.diagonal(matrix))
        return cls(gradient, point, filled(jnp.sqrt(diagonal), diagonal == 0), matrix)

    @property
    def cost(self) -> float:
        """A product for each weight, and a Cholesky factor; a gradient is 100 flops a weight."""
        return 2.5 * len(self.point) + len(self.point) ** 2 / 300

    def condensed(self, shift: ArrayLike, margin: ArrayLike) -> Condensed:
        scales = jnp.sqrt(self.scales**2 + jnp.abs(shift))
        matrix = self.matrix + jnp.diag(shift + margin * self.scales**2)
        return Condensed(
            scales[:0],
            matrix / scales[:, None] / scales[None],
            lambda inner, vector: inner(vector / scales) / scales,
        )

    def own_curvature(self, vector: Vector) -> Float[Array, ""]:
        return jnp.sum((self.scales * vector) ** 2)

    def eigenvalues(self, at: Stationary, count: int | None, known: Float[Array, "k n"]) -> Found:
        """With one scale for all weights, the scaled eigenvalues are already the answer."""
        level, scales = at.zero_level, self.scales
        scaled, vectors = jnp.linalg.eigh(self.condensed(0.0, 0.0).complement)
        zero = jnp.abs(scaled) <= level

        def found(values: Vector, basis: Float[Array, "n n"]) -> Found:
            padded = jnp.where(values == 0, jnp.inf, values)
            order = jnp.argsort(padded)[:count]
            wanted = basis[:, order]
            defects = self.matrix @ wanted - wanted * values[order][None]
            sizes = jnp.linalg.norm(wanted * scales[:, None], axis=0)
            return Found(
                values=padded[order],
                residuals=jnp.linalg.norm(defects / scales[:, None], axis=0) * sizes,
                rounding=level * sizes**2,
                direction=wanted[:, 0],
                least=jnp.min(scaled, where=~zero, initial=jnp.inf),
                zeros=jnp.sum(zero, dtype=jnp.int32),
                zeros_error=jnp.zeros_like(level),
                trusted_zeros=jnp.int32(0),
                status=jnp.int32(Status.OK),
            )

        def uniform() -> Found:
            return found(jnp.where(zero, 0, scaled * scales[0] ** 2), vectors)

        def graded() -> Found:
            if count == 1:
                return self.certified(at, scaled, count)
            return found(*unscaled_eigenpairs(jnp.where(zero, 0, scaled), vectors, scales))

        return jax.lax.cond(at.graded, graded, uniform)
