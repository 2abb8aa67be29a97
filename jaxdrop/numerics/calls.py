"""The one wrapper between a public function and its kernel."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxdrop.numerics.checks import is_concrete
from jaxdrop.numerics.status import Result, Status, StatusError

Output = TypeVar("Output")


def precise(function: Callable[..., Output]) -> Callable[..., Output]:
    """Trace `function` at the highest matmul precision, since GPUs default to TF32."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Output:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


@functools.cache
def _compiled(kernel: Callable[..., Output]) -> Callable[..., Output]:
    return eqx.filter_jit(precise(kernel))


def raise_on_failure(result: Any) -> None:
    """Raise `StatusError` if `result` is a failure and no transformation hides its status."""
    if isinstance(result, Result) and is_concrete(result.status):
        worst = Status(int(np.asarray(result.status).max()))
        if worst > Status.EXTRA_ZEROS:
            raise StatusError(worst, result)


def call(kernel: Callable[..., Output], *args: Any, throw: bool = True, **kwargs: Any) -> Output:
    """Run `kernel` under `jit`. Arrays are traced; every other argument is static."""
    result = _compiled(kernel)(*args, **kwargs)
    if throw:
        raise_on_failure(result)
    return result
