"""What a function computes from what, read off its jaxpr."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import Literal

_LOOPS = "scan", "while", "cond"


class Operation(NamedTuple):
    """One primitive. Values are numbered, the function's inputs first; a constant is -1."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    size: int


def _inner_jaxprs(equation: Any) -> Iterator[Any]:
    for parameter in equation.params.values():
        for item in parameter if isinstance(parameter, tuple) else (parameter,):
            if hasattr(inner := getattr(item, "jaxpr", item), "eqns"):
                yield inner


def _size(variables: Iterable[Any]) -> int:
    return sum(math.prod(getattr(variable.aval, "shape", ())) for variable in variables)


def operations(jaxpr: Any) -> list[Operation]:
    """The primitives in order. Calls are inlined; a loop or a branch stays one operation."""
    found: list[Operation] = []
    count = len(jaxpr.invars)

    def inline(jaxpr: Any, inputs: Iterable[int]) -> list[int]:
        nonlocal count
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Any]) -> list[int]:
            return [-1 if isinstance(atom, Literal) else numbers.get(atom, -1) for atom in atoms]

        for equation in jaxpr.eqns:
            name, given = equation.primitive.name, read(equation.invars)
            inner = list(_inner_jaxprs(equation))
            ends = [(len(j.invars), len(j.outvars)) for j in inner]
            if name not in _LOOPS and ends == [(len(given), len(equation.outvars))]:
                outputs = inline(inner[0], given)
            else:
                outputs = list(range(count, count := count + len(equation.outvars)))
                found.append(Operation(name, tuple(given), tuple(outputs), _size(equation.outvars)))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    inline(jaxpr, range(count))
    return found


def downstream(graph: list[Operation], sources: Iterable[int]) -> set[int]:
    """The `sources`, and every value computed from them."""
    reached = set(sources)
    for operation in graph:
        if reached.intersection(operation.inputs):
            reached.update(operation.outputs)
    return reached


def draws_random_bits(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name in ("random_bits", "random_gamma", "random_unwrap")
        or any(map(draws_random_bits, _inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )
