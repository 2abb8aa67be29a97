"""Hessian-vector products of a gradient on flat vectors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.numerics import chunks

Vector = Float[Array, " n"]
Operator = Callable[[Array], Array]
_PRODUCTS_AT_ONCE = 16


def hessian_times(gradient: Operator, point: Vector, vector: Vector) -> Vector:
    # Linearising once would store every chunk of a sampled risk.
    return jax.jvp(gradient, (point,), (vector,))[1]


def hessian_rows(
    gradient: Operator, point: Vector, rows: Float[Array, "k n"]
) -> Float[Array, "k n"]:
    return chunks.map_over(lambda row: hessian_times(gradient, point, row), rows, _PRODUCTS_AT_ONCE)


def dense_hessian(gradient: Operator, point: Vector) -> Float[Array, "n n"]:
    return hessian_rows(gradient, point, jnp.eye(len(point), dtype=point.dtype))
