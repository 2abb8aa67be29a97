"""Derivatives that are zero, that would be wrong, or that JAX has in reverse mode alone."""

from collections.abc import Callable
from typing import Any, NoReturn

import equinox as eqx
import jax
import optax
from jaxtyping import Array

from jaxdrop.numerics import tracing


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


def _gradient_by_reverse(scalar: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Any]:
    """The gradient of `scalar(x, fixed)` in x, whose own tangents come from reverse mode."""
    gradient = eqx.filter_custom_jvp(lambda x, fixed: jax.grad(scalar)(x, fixed))

    @gradient.def_jvp
    def change(primals: Any, tangents: Any) -> tuple[Any, Any]:
        # The Hessian is symmetric, so its product is the gradient of a slope.
        def slope(x: Any, given: Any) -> Array:
            fixed, along = given
            moved, rest = _moving((x, fixed), along)
            slopes = jax.grad(lambda moved: scalar(*eqx.combine(moved, rest)))(moved)
            return optax.tree.vdot(slopes, along)

        x, fixed = primals
        try:
            return gradient(x, fixed), _gradient_by_reverse(slope)(x, (fixed, tuple(tangents)))
        except (ValueError, RuntimeError, NotImplementedError) as error:
            raise ValueError(
                "the loss has a custom_vjp that cannot be differentiated twice, so it has no "
                "Hessian; give diffrax adjoint=diffrax.DirectAdjoint(), or write a custom_jvp"
            ) from error

    return gradient


def _moving(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The primals that have a tangent, and the others."""
    return eqx.partition(primals, jax.tree.map(lambda _, t: t is not None, primals, tangents))


def in_any_mode(scalar: Callable[[Any], Array], x: Any) -> Callable[[Any], Array]:
    """`scalar` on arguments like `x`, with forward derivatives even through a `custom_vjp`."""
    closed = jax.make_jaxpr(scalar)(x)

    def evaluate(leaves: list[Any], constants: list[Any]) -> Array:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *leaves)[0]

    if not tracing.has_custom_vjp(closed.jaxpr.eqns):
        return lambda x: evaluate(jax.tree.leaves(x), list(closed.consts))
    value = eqx.filter_custom_jvp(evaluate)

    @value.def_jvp
    def change(primals: Any, tangents: Any) -> tuple[Array, Array]:
        gradient = _gradient_by_reverse(lambda moved, rest: evaluate(*eqx.combine(moved, rest)))
        slopes = gradient(*_moving(tuple(primals), tuple(tangents)))
        return value(*primals), optax.tree.vdot(slopes, tuple(tangents))

    return lambda x: value(jax.tree.leaves(x), list(closed.consts))
