"""Checks of users' arguments. Shapes are always checked, values when they are concrete."""

import math
import operator
from collections.abc import Collection
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def is_concrete(value: Any) -> bool:
    """Whether `value` can be read now, outside any JAX transformation."""
    return not isinstance(value, jax.core.Tracer)


def as_floats(name: str, value: Any, ndim: int | None = None) -> Float[Array, "..."]:
    """`value` as a non-empty array of float32 or float64."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.dtype.kind in "biu":
        array = array.astype(jnp.result_type(float))
    if array.dtype not in (np.float32, np.float64):
        raise ValueError(f"{name} must hold real numbers in float32 or float64, not {array.dtype}")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimensions, but its shape is {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    return array if isinstance(array, jax.Array) else jnp.asarray(array)


def finite[Tree](name: str, tree: Tree) -> Tree:
    """`tree` itself, once no concrete leaf has been found to hold a NaN or an infinity."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        floats = eqx.is_inexact_array(leaf) and is_concrete(leaf)
        if floats and not (good := np.isfinite(np.asarray(leaf))).all():
            where, index = jax.tree_util.keystr(path), tuple(np.argwhere(~good)[0].tolist())
            raise ValueError(f"{name}{where} has a NaN or infinite entry at index {index}")
    return tree


def as_callable(name: str, function: Any) -> Any:
    """`function` as a pytree, so that what holds it can pass through `jax.jit`."""
    if not callable(function):
        raise ValueError(f"{name} must be a function, not {type(function).__name__}")
    plain = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    return jax.tree_util.Partial(function) if plain and jax.tree.leaves(function) else function


def as_count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """`value` as a Python integer; it fixes a shape, so it cannot be traced."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a static whole number, not {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    if most is not None and count > most:
        raise ValueError(f"{name} must be at most {most:,}, not {count:,}")
    return count


def as_scalar(
    name: str, value: Any, low: int | float = 0, high: int | float = math.inf, ends: str = "()"
) -> Array | np.ndarray:
    """`value` as a scalar array, so that a new value does not recompile.

    `ends` gives the brackets of the allowed interval from `low` to `high`, such as `"(]"`.
    """
    if np.ndim(value) != 0:
        raise ValueError(
            f"{name} must be a scalar, but its shape is {np.shape(value)}; use jax.vmap for several"
        )
    if not is_concrete(value):
        return value
    number = np.asarray(value, float)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        raise ValueError(f"{name} must be in {ends[0]}{low}, {high}{ends[1]}, not {value}")
    return number


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value
