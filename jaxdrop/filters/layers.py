"""The architecture of an Equinox or Flax NNX model.

A layer's type gives its input axis. Whether that input is hidden is read off the traced loss,
since the order of a model's attributes need not be the order of its layers.
"""

from typing import Any

import equinox as eqx

from jaxdrop.filters.sites import Architecture, Group, Site
from jaxdrop.numerics import models, tracing
from jaxdrop.numerics.models import Leaf, flax_types

_PRODUCTS = "dot_general", "conv_general_dilated"
_VIEWS = "reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"


def _input_axis(leaf: Leaf) -> int | None:
    layer, field = leaf.module, leaf.name.rpartition(".")[2]
    if getattr(layer, "groups", 1) != 1 or getattr(layer, "feature_group_count", 1) != 1:
        return None  # in a grouped convolution, one index of that axis is several channels
    if isinstance(layer, eqx.nn.Linear | eqx.nn.Conv | eqx.nn.ConvTranspose) and field == "weight":
        return 1
    if isinstance(layer, flax_types("Linear", "Conv")) and field == "kernel":
        return leaf.value.ndim - 2
    return None


def _matrices(leaves: list[Leaf]) -> list[Leaf]:
    """The leaves of rank two or more; in a model without any, those of the highest rank."""
    weights = [
        leaf
        for leaf in leaves
        if leaf.trainable
        and not leaf.name.lower().endswith(("bias", "biases"))
        and "Norm" not in type(leaf.module).__name__
    ]
    rank = min(max((leaf.value.ndim for leaf in weights), default=0), 2)
    return [leaf for leaf in weights if leaf.value.ndim >= rank]


def _hidden(
    numbers: dict[str, int], axes: dict[str, int], graph: list[tracing.Operation]
) -> tuple[Group, ...] | str:
    computed = tracing.downstream(graph, numbers.values())
    origins: dict[int, int] = {}
    consumed: dict[int, set[int]] = {number: set() for number in numbers.values()}
    for operation in graph:
        inputs = [origins.get(value, value) for value in operation.inputs]
        if operation.name in _VIEWS:
            origins[operation.outputs[0]] = inputs[0]
        elif operation.name in _PRODUCTS:
            for matrix, other in (inputs, inputs[::-1]):
                consumed.get(matrix, set()).add(other)
    groups: dict[int, list[Site]] = {}
    for name, number in numbers.items():
        sources = consumed[number]
        if name not in axes and (sources & computed or not axes):
            return f"{name!r} is not in a Linear or Conv layer of Equinox or Flax NNX"
        if name in axes and len(sources) != 1 and (sources & computed or not sources):
            return f"{name!r} is not applied exactly once, outside any loop"
        for source in sources & computed:
            groups.setdefault(source, []).append(Site(name, axes[name]))
    return tuple(map(tuple, groups.values())) or "no layer consumes another's output"


def infer_architecture(w: Any, graph: list[tracing.Operation]) -> Architecture:
    """`graph` is the traced loss, whose first inputs are the arrays of `w`."""
    if isinstance(w, tuple) and hasattr(w, "architecture"):  # the shallow problem's Weights
        return w.architecture()
    arrays = [leaf for leaf in models.leaves(w) if eqx.is_array(leaf.value)]
    numbers = {leaf.name: number for number, leaf in enumerate(arrays)}
    matrices = _matrices(arrays)
    axes = {leaf.name: axis for leaf in matrices if (axis := _input_axis(leaf)) is not None}
    return Architecture(
        tuple(leaf.name for leaf in matrices),
        tuple(Site(*pair) for pair in axes.items()),
        _hidden({leaf.name: numbers[leaf.name] for leaf in matrices}, axes, graph),
    )
