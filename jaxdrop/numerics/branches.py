"""Branches that cost nothing when they are not taken: neither under `vmap`, nor to compile."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool

_LEFT_OUT: contextvars.ContextVar[list[Array] | None] = contextvars.ContextVar("left_out")


@jax.custom_batching.custom_vmap
def in_any_lane(condition: Array) -> Array:
    """The condition; under `vmap`, one answer for all lanes, so that a branch stays a branch."""
    return condition


@in_any_lane.def_vmap
def _over_lanes(size: int, batched: Any, condition: Array) -> tuple[Array, bool]:
    return in_any_lane(condition.any(axis=0)), False


def replaced_if[Tree](condition: Bool[Array, ""], other: Callable[[], Tree], value: Tree) -> Tree:
    """`other()` if the condition holds, or else `value`.

    Under `vmap`, `lax.cond` always runs both sides. This runs `other` only if some lane needs it.
    """
    return jax.lax.cond(
        in_any_lane(condition), lambda: optax.tree.where(condition, other(), value), lambda: value
    )


def either[Tree](
    condition: Bool[Array, ""], special: Callable[[], Tree], general: Callable[[], Tree]
) -> Tree:
    """`special()` if the condition holds in every lane, or else `general()`, which always does."""
    return jax.lax.cond(in_any_lane(~condition), general, special)


def may_assume_not(rare: Bool[Array, ""]) -> bool:
    """Whether to trace as if `rare` were false. It may not be asked inside a loop or a branch.

    It may within `without_rare_branches`, whose result is void if the assumption was wrong.
    """
    if (left_out := _LEFT_OUT.get(None)) is not None:
        left_out.append(rare)
    return left_out is not None


def rarely[Tree](condition: Bool[Array, ""], other: Callable[[], Tree], value: Tree) -> Tree:
    """`replaced_if`, which `without_rare_branches` leaves out."""
    return value if may_assume_not(condition) else replaced_if(condition, other, value)


@contextlib.contextmanager
def _collecting(left_out: list[Array] | None) -> Iterator[None]:
    token = _LEFT_OUT.set(left_out)
    try:
        yield
    finally:
        _LEFT_OUT.reset(token)


def every_branch() -> contextlib.AbstractContextManager[None]:
    """For a kernel's own trace, which JAX may use again outside the kernel that called it."""
    return _collecting(None)


@functools.cache
def without_rare_branches(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that also says whether its result is void, or `None` if it has no rare branch."""

    @functools.wraps(kernel)
    def usual(*arguments: Any) -> tuple[Any, Bool[Array, ""] | None]:
        left_out: list[Array] = []
        with _collecting(left_out):
            return kernel(*arguments), jnp.stack(left_out).any() if left_out else None

    return usual
