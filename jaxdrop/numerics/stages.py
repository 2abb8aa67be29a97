"""A job in stages, each its own kernel, so that one that is not needed is not compiled.

A job is a generator. It yields a `Request` for each stage, is sent the result, and returns its own.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax

from jaxdrop.numerics.branches import without_rare_branches
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import is_concrete


class Request(NamedTuple):
    """`kernel(*arguments)`. In a sweep, requests with a like `cost` share a batch."""

    kernel: Callable[..., Any]
    arguments: tuple[Any, ...]
    cost: float = 0.0


Job = Generator[Request, Any, Any]


def _quietly(kernel: Callable[..., Any], *arguments: Any) -> Any:
    return call(kernel, *arguments, throw=False)


def complete(job: Job, evaluate: Callable[..., Any] = _quietly) -> Any:
    """What the job returns, with each request answered by `evaluate(kernel, *arguments)`."""
    result = None
    try:
        while True:
            kernel, arguments, _ = job.send(result)
            result = evaluate(kernel, *arguments)
    except StopIteration as end:
        return end.value


def is_planned(value: Any) -> bool:
    """Whether this is only a shape, as in a job that is being compiled ahead."""
    return isinstance(value, jax.ShapeDtypeStruct)


def may_hold(condition: Any) -> bool:
    """Whether to run a rare stage. Under `jit` it always runs, so it must test again itself."""
    return not is_planned(condition) and (not is_concrete(condition) or bool(condition))


def usual_case_first(kernel: Callable[..., Any], *arguments: Any, cost: float = 0.0) -> Job:
    """The kernel's result. Its rare branches are compiled only once a concrete call needs one."""
    if all(map(is_concrete, jax.tree.leaves(arguments))):
        result, void = yield Request(without_rare_branches(kernel), arguments, cost)
        if void is None or not may_hold(void):
            return result
    return (yield Request(kernel, arguments, cost))
