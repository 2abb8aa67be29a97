"""Dropout before a last linear layer, on any features."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.filters.interface import AbstractFilter, as_filter
from jaxdrop.filters.sites import Architecture, Layout, chain
from jaxdrop.numerics import models
from jaxdrop.numerics.calls import output_shapes
from jaxdrop.numerics.checks import as_callable
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.linear import layers
from jaxdrop.problems.network import Network


def _architecture(w: tuple[Any, Any]) -> Architecture:
    return chain((layers.matrix_name(1, w[1]),), first_hidden=0)


def _loss(features: Any, w: tuple[Any, Any], example: tuple[Any, Array]) -> Float[Array, ""]:
    output = layers.apply_layer(w[1], features(w[0], example[0]))
    return jnp.sum((example[1].astype(output.dtype) - output) ** 2)


class LinearReadout(AbstractProblem):
    """The exact risk of `x -> head features(body, x)` under the squared loss, masked at the head.

        D = mean |y - W a|^2 + (1 - p)/p sum_i |W[:, i]|^2 mean a_i^2        for Dropout

    The weights are a pair `(body, head)`: any pytree or model, and a matrix `(outputs, units)` or
    a pair of one and its bias.

    Attributes:
        features: `features(body, x)`, the vector a for one sample. It must not be random.
        x, y: samples in rows.
        filter: any but `Cutout` and `Custom`.

    >>> x = jax.random.normal(key, (50, 3))
    >>> tanh = jd.LinearReadout(
    ...     lambda body, x: jnp.tanh(body @ x), x, jnp.ones(50), jd.Dropout(keep_prob=0.7))
    >>> print(f"{jd.risk(tanh, (jnp.ones((4, 3)), jnp.zeros((1, 4)))):.3f}")
    1.000
    """

    features: Any
    x: Any
    y: Float[Array, "n outputs"]
    filter: AbstractFilter

    def __init__(self, features: Any, x: Any, y: Any, filter: Any) -> None:
        self.features = as_callable("features", features)
        self.x, self.y = layers.as_regression(x, y)
        self.filter = as_filter(filter)

    def _activations(self, body: Any) -> Any:
        def of(x: Any) -> Any:
            activations = self.features(model := models.copy(body), x)
            models.refuse_batch_statistics(body, model)
            return activations

        first = jax.tree.map(lambda leaf: leaf[0], self.x)
        models.refuse_random(lambda body: self.features(body, first), body)
        return jax.vmap(of)(self.x)

    def check(self, w: Any) -> tuple[Any, Any]:
        if not isinstance(w, tuple | list) or len(w) != 2:
            raise ValueError(f"weights must be a pair (body, head), not {type(w).__name__}")
        body, head = w
        found = output_shapes(LinearReadout._activations, self, body)
        if getattr(found, "ndim", None) != 2:
            raise ValueError(f"features must return a vector for a sample, but all gave {found}")
        head = layers.as_layer("the head", head, found.shape[1], self.y.shape[1])
        return models.as_parameters((body, head), like=found)

    def risk(self, w: Any) -> Float[Array, ""]:
        masks = layers.moments_by_layer(self.filter, Layout(w, None, _architecture(w)))
        dtype, share = layers.parts(w[1])[0].dtype, len(self.y) ** -0.5
        inputs, outputs = (share * a.astype(dtype) for a in (self._activations(w[0]), self.y))
        return layers.squared_error(
            [w[1]], masks, inputs, jnp.full_like(inputs[:, 0], share), outputs
        )

    def network(self, w: Any) -> Network:
        loss = jax.tree_util.Partial(_loss, self.features)
        return Network(loss, (self.x, self.y), filter=self.filter, architecture=_architecture(w))
