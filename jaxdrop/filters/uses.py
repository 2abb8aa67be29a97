"""How a traced loss uses each array of the weights."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxdrop.numerics import tracing

PRODUCTS = "dot_general", "conv_general_dilated"
OPAQUE = "while", "cond"
_VIEWS = "reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"
_LOOK_UPS = "gather", "dynamic_slice"


class Use(NamedTuple):
    """An operation in which an array, or something made of weights alone, meets other values.

    Attributes:
        position: among the operation's inputs.
        views: the operations that led there, if they only reshape it; or else `None`.
        other: the other input of a binary operation, before any reshaping.
        smaller: whether that has fewer numbers than this one, broadcasting apart.
    """

    operation: tracing.Operation
    position: int
    views: tuple[str, ...] | None
    other: int
    smaller: bool


def find_uses(
    graph: list[tracing.Operation], weights: Iterable[int], others: Iterable[int]
) -> dict[int, list[Use]]:
    """The uses of each of the inputs `weights`. The `others` are the example and the keys."""
    uses: dict[int, list[Use]] = {number: [] for number in weights}
    made_of: dict[int, dict[int, tuple[str, ...] | None]] = {n: {n: ()} for n in uses}
    activations, origins, sizes = set(others), dict[int, int](), dict[int, int]()
    for operation in graph:
        name, inputs = operation.name, operation.inputs
        counts = [
            sizes.get(value, math.prod(shape))
            for value, shape in zip(inputs, operation.shapes, strict=False)
        ]
        if name in _VIEWS:
            origins[operation.outputs[0]] = origins.get(inputs[0], inputs[0])
            sizes[operation.outputs[0]] = counts[0]
        if name == "carry":
            activations.update(operation.outputs)
        elif name in (*PRODUCTS, *OPAQUE, *_LOOK_UPS) or activations.intersection(inputs):
            activations.update(operation.outputs)
            for position, value in enumerate(inputs):
                partner = 1 - position if len(inputs) == 2 else position
                other = origins.get(inputs[partner], inputs[partner])
                smaller = counts[partner] < counts[position]
                for number, views in made_of.get(value, {}).items():
                    uses[number].append(Use(operation, position, views, other, smaller))
        else:
            sources = {
                number: (*views, name) if views is not None and name in _VIEWS else None
                for value in inputs
                for number, views in made_of.get(value, {}).items()
            }
            made_of.update(dict.fromkeys(operation.outputs, sources))
    return uses


def reads_elsewhere(graph: list[tracing.Operation], number: int, use: Use) -> bool:
    """Whether anything but `use` reads the input `number`, or a view of it."""
    views, reads = {number}, 0
    for operation in graph:
        if operation.name in _VIEWS and operation.inputs[0] in views:
            views.update(operation.outputs)
        else:
            reads += sum(value in views for value in operation.inputs)
    return reads > 1 or use.operation.repeated
