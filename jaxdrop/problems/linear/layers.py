"""Masked linear layers, by the first two moments of what passes through them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.filters.interface import AbstractFilter, Moments
from jaxdrop.filters.sites import Layout
from jaxdrop.numerics.checks import as_floats
from jaxdrop.problems.network import as_examples


def as_regression(x: Any, y: Any) -> tuple[Any, Float[Array, "n outputs"]]:
    """Checked examples, with a vector `y` as one column."""
    y = as_floats("y", y)
    if y.ndim not in (1, 2):
        raise ValueError(f"y must be a vector or have one row a sample, but it is {y.shape}")
    return as_examples((x, y.reshape(len(y), -1)))


def parts(layer: Any) -> tuple[Array, Array | None]:
    """A layer's matrix, and its bias if it has one."""
    return (layer[0], layer[1]) if isinstance(layer, tuple) else (layer, None)


def matrix_name(index: int, layer: Any) -> str:
    return f"{index}.0" if isinstance(layer, tuple) else str(index)


def as_layer(name: str, layer: Any, inputs: int | None, outputs: int | None = None) -> Any:
    """A matrix `(out, in)`, or a pair of one and its bias."""
    paired = (
        isinstance(layer, tuple | list) and len(layer) == 2 and jnp.ndim(jnp.asarray(layer[0])) == 2
    )
    matrix = as_floats(name, layer[0] if paired else layer, ndim=2)
    if matrix.shape != (outputs or len(matrix), inputs or matrix.shape[1]):
        raise ValueError(
            f"{name} must have shape (out, in) = ({outputs or 'any'}, {inputs}), not {matrix.shape}"
        )
    if not paired:
        return matrix
    bias = as_floats(f"the bias of {name}", layer[1])
    if bias.shape != matrix.shape[:1]:
        raise ValueError(f"the bias of {name} must have shape {matrix.shape[:1]}, not {bias.shape}")
    return matrix, bias


def as_layers(w: Any, inputs: int | None = None, outputs: int | None = None) -> tuple[Any, ...]:
    """Layers that feed one another, first layer first."""
    if not isinstance(w, tuple | list) or not w:
        raise ValueError(f"weights must be a tuple of layers, not {type(w).__name__}")
    checked = []
    for index, layer in enumerate(w):
        checked.append(
            as_layer(f"layer {index}", layer, inputs, outputs if index == len(w) - 1 else None)
        )
        inputs = len(parts(checked[-1])[0])
    return tuple(checked)


def apply_layer(layer: Any, inputs: Float[Array, " units"]) -> Float[Array, " outputs"]:
    matrix, bias = parts(layer)
    return matrix @ inputs.astype(matrix.dtype) + (0 if bias is None else bias)


def moments_by_layer(filter: AbstractFilter, layout: Layout) -> list[list[Moments]]:
    names = layout.architecture.matrices
    found = filter.moments(layout)
    for group, _, _ in found:
        if len(group) > 1 or group[0].leaf not in names or group[0].axis == 0:
            raise ValueError(
                f"this exact risk needs independent masks on the entries or the inputs (axis 1) "
                f"of the matrices {names}, not on {group}; use a Network"
            )
    return [[moments for moments in found if moments.group[0].leaf == name] for name in names]


class Noise(NamedTuple):
    """A layer's masks together: their mean, and their spread on its input units and entries."""

    mean: Array
    units: Array
    entries: Array

    @classmethod
    def of(cls, masks: list[Moments], like: Array) -> "Noise":
        mean, units, entries = jnp.ones((), like.dtype), *jnp.zeros(2, like.dtype)
        for (site,), own_mean, spread in masks:
            mean = mean * own_mean
            if site.axis is None:
                entries = entries + spread * (1 + entries)
            else:
                if max(units.ndim, spread.ndim) == 2:
                    units, spread = (_as_covariance(x, like.shape[1]) for x in (units, spread))
                units = units + spread * (1 + units)
        return cls(mean, units, entries)

    def covariance(self, units: int) -> Float[Array, "units units"]:
        return _as_covariance(self.units, units)


def _as_covariance(spread: Array, units: int) -> Float[Array, "units units"]:
    return spread if spread.ndim == 2 else jnp.diag(jnp.broadcast_to(spread, units))


class Signal(NamedTuple):
    """Activations whose second moment is `mean' mean + covariance + Diag(variance)`.

    The rows of `mean` are the samples over the root of their number, or any rotation of those.
    Keeping the masks' noise apart from them means that no digits cancel in the risk.
    """

    mean: Float[Array, "rows units"]
    covariance: Float[Array, "units units"] | None
    variance: Float[Array, " units"]

    def noise(self) -> Float[Array, " units"]:
        return self.variance + (0 if self.covariance is None else jnp.diagonal(self.covariance))

    def power(self) -> Float[Array, " units"]:
        return jnp.sum(self.mean**2, axis=0) + self.noise()

    def masked(self, spread: Array) -> "Signal":
        """After a mask of mean one on the units."""
        if spread.ndim < 2:
            return self._replace(variance=self.variance + spread * self.power())
        before = 0 if self.covariance is None else self.covariance
        second = self.mean.T @ self.mean + before + jnp.diag(self.variance)
        return self._replace(covariance=before + spread * second)


def squared_error(
    layers: Sequence[Any],
    masks: Sequence[list[Moments]],
    inputs: Float[Array, "rows units"],
    ones: Float[Array, " rows"],
    outputs: Float[Array, "rows outputs"],
) -> Float[Array, ""]:
    """`E |outputs - network(inputs)|^2`. `ones` is the constant input, rotated as the rest are."""
    signal, noisy = Signal(inputs, None, jnp.zeros_like(inputs[0])), False
    for depth, (layer, moments) in enumerate(zip(layers, masks, strict=True), start=1):
        (matrix, bias), entry_spread = parts(layer), jnp.zeros((), inputs.dtype)
        for (site,), mean, spread in moments:
            matrix = matrix * jnp.reshape(mean, (1, -1))
            if site.axis is None:
                entry_spread = entry_spread + spread * (1 + entry_spread)
            else:
                signal, noisy = signal.masked(spread), True
        variance = matrix**2 @ (entry_spread * signal.power())
        spread_out = matrix * signal.variance[None]
        if signal.covariance is not None:
            spread_out += matrix @ signal.covariance
        mean = signal.mean @ matrix.T + (0 if bias is None else jnp.outer(ones, bias))
        if not noisy:  # XLA would multiply the zeros out, here and in the next layer
            signal, noisy = Signal(mean, None, variance), bool(moments)
        elif depth == len(layers):  # only the trace is needed
            signal = Signal(mean, None, variance + jnp.sum(spread_out * matrix, axis=1))
        else:
            signal = Signal(mean, spread_out @ matrix.T, variance)
    return jnp.sum((outputs - signal.mean) ** 2) + jnp.sum(signal.noise())
