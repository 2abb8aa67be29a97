"""A linear network of any depth, on raw data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.filters.interface import AbstractFilter, as_filter
from jaxdrop.filters.sites import Architecture, Layout, chain
from jaxdrop.numerics import models, trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_floats, as_scalar
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.linear import layers
from jaxdrop.problems.network import Network


def _compress(x: Float[Array, "n h"], y: Float[Array, "n e"]) -> Float[Array, "rows columns"]:
    """At most as many rows as columns, with the same second moments as `[x, 1, y]`."""
    dtype = trees.dtype_of((x, y))
    columns = jnp.concatenate([x, jnp.ones_like(x[:, :1]), y], axis=1, dtype=dtype) / len(x) ** 0.5
    return jnp.linalg.qr(columns, mode="r") if len(x) > columns.shape[1] else columns


def _architecture(w: tuple[Any, ...]) -> Architecture:
    return chain(tuple(layers.matrix_name(*pair) for pair in enumerate(w)))


def _loss(w: tuple[Any, ...], example: tuple[Array, Array]) -> Float[Array, ""]:
    signal, y = example
    for layer in w:
        signal = layers.apply_layer(layer, signal)
    return jnp.sum((y.astype(signal.dtype) - signal) ** 2)


def _decay(strength: Any, w: tuple[Any, ...]) -> Float[Array, ""]:
    matrices = [layers.parts(layer)[0] for layer in w]
    return jnp.asarray(strength, trees.dtype_of(w)) * trees.inner(matrices, matrices)


class DeepLinear(AbstractProblem):
    """The risk `E mean |y - W_L ... W_1 x|^2 + weight_decay sum |W_l|^2`, in time linear in L.

    The weights are a tuple, first layer first. A layer is a matrix `(out, in)`, or a pair of one
    and its bias; biases are neither masked nor decayed. A filter's sites are layers' indices.

    Attributes:
        x, y: samples in rows. They need not be whitened.
        filter: any but `Cutout` and `Custom`. `Dropout` masks the hidden units.

    >>> x = jax.random.normal(key, (50, 3))
    >>> deep = jd.DeepLinear(x, x[:, :2], filter=jd.DropConnect(keep_prob=0.7))
    >>> zeros = jnp.zeros((4, 3)), (jnp.zeros((4, 4)), jnp.zeros(4)), jnp.zeros((2, 4))
    >>> print(jnp.isclose(jd.risk(deep, zeros), jnp.sum(x[:, :2] ** 2) / 50))
    True
    """

    x: Float[Array, "n inputs"]
    y: Float[Array, "n outputs"]
    filter: AbstractFilter
    weight_decay: Array | np.ndarray
    compressed: Float[Array, "rows columns"]

    def __init__(self, x: Any, y: Any, filter: Any, *, weight_decay: ArrayLike = 0.0) -> None:
        self.x, self.y = layers.as_regression(as_floats("x", x, ndim=2), y)
        self.filter = as_filter(filter)
        self.weight_decay = as_scalar("weight_decay", weight_decay, ends="[)")
        self.compressed = call(_compress, self.x, self.y)

    def check(self, w: Any) -> tuple[Any, ...]:
        checked = layers.as_layers(w, self.x.shape[1], self.y.shape[1])
        return models.as_parameters(checked, like=self.compressed)

    def risk(self, w: Any) -> Float[Array, ""]:
        w, inputs = tuple(w), self.x.shape[1]
        masks = layers.moments_by_layer(self.filter, Layout(w, None, _architecture(w)))
        columns = self.compressed.astype(trees.dtype_of(w))
        # In a triangular factor, the rows below the inputs' hold only what no weights can fit.
        rows = inputs + 1 if len(columns) < len(self.x) else len(columns)
        x, ones, y = columns[:rows, :inputs], columns[:rows, inputs], columns[:rows, inputs + 1 :]
        error = layers.squared_error(w, masks, x, ones, y) + jnp.sum(columns[rows:] ** 2)
        return error + _decay(self.weight_decay, w)

    def network(self, w: Any) -> Network:
        return Network(
            _loss,
            (self.x, self.y),
            filter=self.filter,
            penalty=jax.tree_util.Partial(_decay, self.weight_decay),
            architecture=_architecture(w),
        )
