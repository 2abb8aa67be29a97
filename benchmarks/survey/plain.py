"""What a plain alternative is: a call's answer from JAX, NumPy, SciPy and their kin alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

from benchmarks.cases import relative_gap


def _whole(result: Any) -> Any:
    return result


class Plain(NamedTuple):
    """An alternative to one call of the survey.

    Attributes:
        call: gives its answer.
        ours: from our result to what that answer must match; `None` if the answers are random.
        accuracy: the `gap` allowed between them.
        share: the part of our job that it does, if it would have to be repeated for the whole.
    """

    call: Callable[[], Any]
    ours: Callable[[Any], Any] | None = _whole
    accuracy: float = 1e-6
    share: float = 1.0
    gap: Callable[[Any, Any], float] = relative_gap


# An entry gives `None` where the plain way does not fit in memory.
Alternatives = dict[str, Callable[[Any], Plain | None]]


def jitted(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    return partial(jax.jit(function), *jax.device_put(args))
