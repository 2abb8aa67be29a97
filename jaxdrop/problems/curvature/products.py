"""A gradient on flat vectors: its rounding, and its Hessian-vector products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.numerics import chunks, trees

Vector = Float[Array, " n"]
Operator = Callable[[Array], Array]
PRODUCTS_AT_ONCE = 16


def with_rounding(gradient: Operator, point: Vector) -> tuple[Vector, Vector]:
    """The gradient, and how it changes when the point changes in its last digits."""
    jittered = point * (1 + trees.epsilon(point) * trees.generic_like(point))
    here, nearby = jax.lax.map(gradient, jnp.stack([point, jittered]))  # one copy to compile
    return here, nearby - here


def hessian_times(gradient: Operator, point: Vector, vector: Vector) -> Vector:
    # Linearising once would store every chunk of a sampled risk.
    return jax.jvp(gradient, (point,), (vector,))[1]


def hessian_rows(
    gradient: Operator, point: Vector, rows: Float[Array, "k n"], most: int = PRODUCTS_AT_ONCE
) -> Float[Array, "k n"]:
    return chunks.map_over(lambda row: hessian_times(gradient, point, row), rows, most)


def dense_hessian(gradient: Operator, point: Vector) -> Float[Array, "n n"]:
    return hessian_rows(gradient, point, jnp.eye(len(point), dtype=point.dtype))
