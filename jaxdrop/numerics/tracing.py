"""What a function computes from what, read off its jaxpr."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import Literal

# These make keys. Any other primitive whose name starts as theirs draws numbers.
_ON_KEYS = "random_seed", "random_split", "random_fold_in", "random_wrap", "random_clone"


class Operation(NamedTuple):
    """One primitive. Values are numbered, the function's inputs first; a constant is -1.

    Attributes:
        size: how many numbers it computes.
        shapes: those of its inputs.
        repeated: whether it is inside a scan.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    size: int
    shapes: tuple[tuple[int, ...], ...]
    parameters: dict[str, Any]
    repeated: bool


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    for parameter in equation.params.values():
        for item in parameter if isinstance(parameter, tuple) else (parameter,):
            if hasattr(inner := getattr(item, "jaxpr", item), "eqns"):
                yield inner


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def scan_parts(equation: Any) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried. The rest are sliced."""
    (body,) = inner_jaxprs(equation)

    def unsliced(outside: Any, inside: Any) -> int:
        return sum(_shape(a) == _shape(b) for a, b in zip(outside, inside, strict=True))

    carried = unsliced(equation.outvars, body.outvars)
    return unsliced(equation.invars, body.invars) - carried, carried


def operations(jaxpr: Any) -> list[Operation]:
    """The primitives in order. Calls and scans are inlined; a `while` or a `cond` stays whole.

    A scan's body gets its slices from a `slice`, and its carry from a `carry` of all its inputs.
    """
    found: list[Operation] = []
    count = len(jaxpr.invars)

    def inline(jaxpr: Any, inputs: Iterable[int], repeated: bool) -> list[int]:
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Any]) -> list[int]:
            return [-1 if isinstance(atom, Literal) else numbers.get(atom, -1) for atom in atoms]

        def add(name: str, given: list[int], results: Any, equation: Any) -> list[int]:
            nonlocal count
            outputs = tuple(range(count, count := count + len(results)))
            size = sum(math.prod(_shape(result)) for result in results)
            shapes = tuple(map(_shape, equation.invars))
            found.append(
                Operation(name, tuple(given), outputs, size, shapes, equation.params, repeated)
            )
            return list(outputs)

        for equation in jaxpr.eqns:
            name, given = equation.primitive.name, read(equation.invars)
            inner = list(inner_jaxprs(equation))
            ends = [(len(j.invars), len(j.outvars)) for j in inner]
            if name == "scan":
                constants, carried = scan_parts(equation)
                whole, body = constants + carried, inner[0]
                inside = given[:constants]
                inside += add("carry", given, body.invars[constants:whole], equation)
                for value, row in zip(given[whole:], body.invars[whole:], strict=True):
                    inside += add("slice", [value], [row], equation)
                outputs = add("carry", inline(body, inside, True), equation.outvars, equation)
            elif name not in ("while", "cond") and ends == [(len(given), len(equation.outvars))]:
                outputs = inline(inner[0], given, repeated)
            else:
                outputs = add(name, given, equation.outvars, equation)
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    inline(jaxpr, range(count), False)
    return found


def downstream(graph: list[Operation], sources: Iterable[int]) -> set[int]:
    """The `sources`, and every value computed from them."""
    reached = set(sources)
    for operation in graph:
        if reached.intersection(operation.inputs):
            reached.update(operation.outputs)
    return reached


def _primitives(equations: Iterable[Any]) -> Iterator[str]:
    """Their names, at any depth."""
    for equation in equations:
        yield equation.primitive.name
        for inner in inner_jaxprs(equation):
            yield from _primitives(inner.eqns)


def has_custom_vjp(equations: Iterable[Any]) -> bool:
    return "custom_vjp_call" in _primitives(equations)


def draws_random_bits(equations: Iterable[Any]) -> bool:
    return any(x.startswith("random_") and x not in _ON_KEYS for x in _primitives(equations))
