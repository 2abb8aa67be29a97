"""Cutting derivatives off: silently where they are zero, loudly where they would be wrong."""

from typing import Any, NoReturn

import equinox as eqx
import jax


def constant[Tree](tree: Tree) -> Tree:
    """`stop_gradient` on the arrays of a pytree."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)


def without_derivative[Tree](tree: Tree, reason: str) -> Tree:
    """`tree` itself; differentiating through it raises `NotImplementedError(reason)`."""
    identity = jax.custom_jvp(lambda arrays: arrays)

    @identity.defjvp
    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise NotImplementedError(reason)

    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(identity(arrays), rest)
