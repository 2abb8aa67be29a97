"""Backward differentiation formulas of orders 1 to 5, as tables on a history of differences.

The form is that of Shampine and Reichelt (1997), SIAM J. Sci. Comput. 18(1). Row j of a history is
the backward difference of order j + 1 of the points so far, at equal steps h. A step of order k
moves by `predicted + correction`, where for the flow of a gradient g

    g(point + predicted + correction) + leading(k) / h * (lag + correction) = 0

and its error is `correction / (k + 1)`.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

MAX_ORDER = 5
# Two more than the order, for the error of this order and of the next.
ROWS = MAX_ORDER + 2

History = Float[Array, "rows n"]
Order = Int32[Array, ""]
_DEGREES = np.arange(1, ROWS + 1)
_HARMONIC = np.cumsum(1 / _DEGREES)


def _pick(table: np.ndarray, order: Order, like: Array) -> Array:
    return jnp.asarray(table, like.dtype)[order - 1]


def leading(order: Order, like: Array) -> Float[Array, ""]:
    return _pick(_HARMONIC, order, like)


def extrapolated(history: History, order: Order) -> Float[Array, "2 n"]:
    """`predicted` and `lag`."""
    used = np.tri(MAX_ORDER, ROWS)
    table = np.stack([used, used * _HARMONIC / _HARMONIC[:MAX_ORDER, None]], axis=1)
    return _pick(table, order, history) @ history


def extended(history: History, order: Order, correction: Float[Array, " n"]) -> History:
    """The history after a step."""
    table = np.zeros((MAX_ORDER, ROWS, ROWS + 1))
    for k, matrix in enumerate(table, start=1):
        matrix[:k, :k] = np.tri(k).T
        matrix[: k + 2, -1] = 1
        matrix[k + 1, k] = -1
    return _pick(table, order, history) @ jnp.concatenate([history, correction[None]])


def rescaled(history: History, order: Order, ratio: Float[Array, ""]) -> History:
    """The history of the same polynomial, at steps `ratio` times as long."""
    degrees = _DEGREES.astype(history.dtype)
    terms = (degrees[:, None] - 1 - ratio * degrees[None]) / degrees[:, None]
    values = jnp.where(_pick(np.tri(ROWS), order, history)[:, None] > 0, jnp.cumprod(terms, 0), 0)
    differencing = np.cumprod((degrees[:, None] - 1 - degrees[None]) / degrees[:, None], axis=0)
    return (values @ differencing).T @ history
