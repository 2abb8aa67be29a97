"""A trained network as plain layers."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.numerics import models
from jaxdrop.numerics.calls import as_traced, call
from jaxdrop.numerics.checks import as_callable, finite
from jaxdrop.problems.linear.layers import as_layers, parts


class Perceptron(eqx.Module):
    """`h_j = s_j(W_j h_(j-1) + b_j)`.

    Args:
        layers: first layer first; each a matrix `(out, in)`, or a pair of one and its bias.
        activations: one function for every layer but the last, which is then linear; or a list
            with an entry for each layer: a function, several in turn, or `None`.

    >>> print(Perceptron([jnp.ones((2, 1)), jnp.ones((1, 2))], jax.nn.relu)(jnp.ones(1)))
    [2.]
    """

    matrices: tuple[Array, ...]
    biases: tuple[Array, ...]
    activations: tuple[tuple[Any, ...], ...]

    def __init__(self, layers: Any, activations: Any) -> None:
        pairs = [
            parts(layer) for layer in finite("layers", models.as_parameters(as_layers(layers)))
        ]
        self.matrices = tuple(matrix for matrix, _ in pairs)
        self.biases = tuple(jnp.zeros_like(m[:, 0]) if bias is None else bias for m, bias in pairs)
        if callable(activations):
            activations = [activations] * (len(pairs) - 1) + [None]
        if not isinstance(activations, Sequence) or len(activations) != len(pairs):
            raise ValueError(f"activations must be a function, or a list for {len(pairs)} layers")
        self.activations = tuple(
            tuple(
                as_callable("an activation", f) for f in ([each] if callable(each) else each or ())
            )
            for each in activations
        )

    def activate(self, index: int, product: Float[Array, " units"]) -> Float[Array, " units"]:
        """A layer's output, given `W h`."""
        signal = product + self.biases[index]
        for function in self.activations[index]:
            signal = function(signal)
        return signal

    def as_input(self, x: Any, index: int = 0) -> Float[Array, " units"]:
        matrix, x = self.matrices[index], jnp.atleast_1d(x)
        if x.shape != matrix.shape[1:]:
            raise ValueError(f"an input must have shape {matrix.shape[1:]}, not {x.shape}")
        return x.astype(matrix.dtype)

    def layer(self, index: int, x: Any) -> Float[Array, " units"]:
        return self.activate(index, self.matrices[index] @ self.as_input(x, index))

    def __call__(self, x: Any, depth: int | None = None) -> Float[Array, " units"]:
        """The output, or the activations after `depth` layers."""
        return call(_forward, self, as_traced(x), len(self.matrices) if depth is None else depth)


def _forward(network: Perceptron, x: Any, depth: int) -> Array:
    for index in range(depth):
        x = network.layer(index, x)
    return x


def _steps(model: Any) -> list[Any]:
    if isinstance(model, eqx.nn.MLP):
        after = [model.activation] * model.depth + [model.final_activation]
        if any(map(eqx.is_array, jax.tree.leaves(after))):
            raise ValueError("an activation with parameters cannot be converted; use Perceptron")
        return [step for pair in zip(model.layers, after, strict=True) for step in pair]
    if isinstance(model, (eqx.nn.Sequential, *models.flax_types("Sequential"))):
        return [step for layer in model.layers for step in _steps(layer)]  # type: ignore[attr-defined]
    dropout = isinstance(model, (eqx.nn.Dropout, eqx.nn.Identity, *models.flax_types("Dropout")))
    return [] if dropout else [model.fn if isinstance(model, eqx.nn.Lambda) else model]


def as_perceptron(model: Any) -> Perceptron:
    """An Equinox `MLP`, or either framework's `Sequential` of `Linear` layers and functions."""
    if isinstance(model, Perceptron):
        return model
    layers: list[Any] = []
    activations: list[list[Callable]] = []
    for step in _steps(model):
        if isinstance(step, eqx.nn.Linear):
            matrix, bias = step.weight, step.bias
        elif isinstance(step, models.flax_types("Linear")):
            matrix, bias = step.kernel[...].T, step.bias[...] if step.use_bias else None  # type: ignore[attr-defined]
        elif layers and callable(step) and not any(map(eqx.is_array, jax.tree.leaves(step))):
            activations[-1].append(step)
            continue
        else:
            raise ValueError(
                f"cannot read a {type(step).__name__} as linear layers, each followed by "
                "functions; give Perceptron(layers, activations)"
            )
        layers.append(matrix if bias is None else (matrix, bias))
        activations.append([])
    return Perceptron(layers, activations)
