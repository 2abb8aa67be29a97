"""The architecture of a model: its matrices, and the hidden units that they consume.

It is read off the traced loss, since the order of a model's attributes need not be the order of
its layers, and a layer may be stacked, tied or applied to each token.
"""

import math
from typing import Any

import equinox as eqx

from jaxdrop.filters.sites import Architecture, Group, Site
from jaxdrop.filters.uses import OPAQUE, PRODUCTS, Use, find_uses, reads_elsewhere
from jaxdrop.numerics import models, tracing
from jaxdrop.numerics.models import Leaf, flax_types

_SHIFTS, _ROOTS = ("add", "sub"), ("sqrt", "rsqrt")


def _input_axis(leaf: Leaf) -> int | None:
    """By the layer's type."""
    layer, field = leaf.module, leaf.name.rpartition(".")[2]
    if isinstance(layer, eqx.nn.Linear | eqx.nn.Conv | eqx.nn.ConvTranspose) and field == "weight":
        return 1
    if isinstance(layer, flax_types("Linear", "Conv")) and field == "kernel":
        return leaf.value.ndim - 2
    return None


def _obstacle(
    leaf: Leaf, number: int, uses: list[Use], graph: list[tracing.Operation]
) -> str | None:
    """Why a mask on this leaf's input axis is not a dropout layer before it; `None` if it is."""
    if (axis := _input_axis(leaf)) is None:
        return "is not in a Linear or Conv layer of Equinox or Flax NNX"
    plain = len(uses) == 1 and uses[0].views is not None and uses[0].operation.name in PRODUCTS
    if not plain or reads_elsewhere(graph, number, uses[0]):
        return "is not applied exactly once, outside any loop"
    operation, position, views, _, _ = uses[0]
    own, other = operation.shapes[position], operation.shapes[1 - position]
    dimensions = operation.parameters["dimension_numbers"]
    convolves = operation.name != "dot_general"
    if leaf.value.ndim != (len(own) if convolves else 2):
        return "has a leading axis, as stacked layers and ensembles have"
    if convolves and operation.parameters["feature_group_count"] > 1:
        return "is a grouped convolution, in which one index of an axis is several channels"
    turns = (views or ()).count("transpose")
    if not convolves and dimensions[0][position] != ((axis + turns) % 2,):
        return "is not applied along its input axis"
    copies = (
        other[dimensions.lhs_spec[0]] if convolves else math.prod(other) // leaf.value.shape[axis]
    )
    if copies > 1:
        return "is applied along an axis, such as tokens, which would all share one mask"
    return None


def _matrices(
    leaves: list[Leaf], uses: dict[str, list[Use]], graph: list[tracing.Operation]
) -> list[Leaf]:
    """The leaves of rank two or more, or else of the highest rank, without biases and norms."""
    roots = {value for step in graph if step.name in _ROOTS for value in step.outputs}
    normalised = tracing.downstream(graph, roots)
    divided = {x.inputs[0] for x in graph if x.name == "div" and x.inputs[1] in normalised}

    def shifts_or_scales_a_norm(use: Use) -> bool:
        if use.operation.name == "mul":
            after = use.other in normalised or use.operation.outputs[0] in divided
            return use.other in roots if use.smaller else after
        return use.operation.name in _SHIFTS and not use.smaller

    named = [leaf for leaf in leaves if not leaf.name.lower().endswith(("bias", "biases"))]
    proper = [
        leaf
        for leaf in named
        if not uses[leaf.name] or not all(map(shifts_or_scales_a_norm, uses[leaf.name]))
    ] or named
    rank = min(max((leaf.value.ndim for leaf in proper), default=0), 2)
    return [leaf for leaf in proper if leaf.value.ndim >= rank]


def _hidden(
    inputs: dict[str, Site], obstacles: dict[str, str], sources: dict[str, list[int]]
) -> tuple[Group, ...] | str:
    """`sources` has the hidden values that each matrix may consume."""
    groups: dict[int, list[Site]] = {}
    for name, consumed in sources.items():
        if name in obstacles and consumed:
            return f"{name!r} {obstacles[name]}"
        for source in consumed:
            groups.setdefault(source, []).append(inputs[name])
    if groups:
        return tuple(map(tuple, groups.values()))
    reasons = (f"{name!r} {reason}" for name, reason in obstacles.items())
    return next(reasons, "no layer consumes another's output")


def infer_architecture(w: Any, inputs: int, graph: list[tracing.Operation]) -> Architecture:
    """`graph` is the traced loss. It has this many `inputs`, the arrays of `w` first."""
    if isinstance(w, tuple) and hasattr(w, "architecture"):  # the shallow problem's Weights
        return w.architecture()
    arrays = [leaf for leaf in models.leaves(w) if eqx.is_array(leaf.value)]
    numbers = {leaf.name: number for number, leaf in enumerate(arrays) if leaf.trainable}
    found = find_uses(graph, numbers.values(), set(range(inputs)).difference(numbers.values()))
    uses = {name: found[number] for name, number in numbers.items()}
    matrices = _matrices([leaf for leaf in arrays if leaf.trainable], uses, graph)
    computed = tracing.downstream(graph, (numbers[leaf.name] for leaf in matrices))

    def consumes_units(use: Use) -> bool:
        name = use.operation.name
        return name in OPAQUE or (name in PRODUCTS and use.other in computed)

    sites, obstacles, sources = {}, {}, {}
    for leaf in matrices:
        own = uses[leaf.name]
        sources[leaf.name] = [use.other for use in own if consumes_units(use)]
        if obstacle := _obstacle(leaf, numbers[leaf.name], own, graph):
            obstacles[leaf.name] = obstacle
        else:
            sites[leaf.name] = Site(leaf.name, _input_axis(leaf))
    return Architecture(
        tuple(sources),
        tuple(sites.values()),
        _hidden(sites, obstacles, sources),
        tuple(obstacles.items()),
    )
