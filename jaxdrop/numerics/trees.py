"""Pytrees of arrays as vectors."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray


def dtype_of(tree: Any) -> np.dtype:
    """The widest dtype among the leaves that are arrays of floats."""
    return np.result_type(*(x.dtype for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x)))


def epsilon(tree: Any) -> float:
    """The machine epsilon of the leaves."""
    return float(jnp.finfo(dtype_of(tree)).eps)


def inner(left: Any, right: Any) -> Float[Array, ""]:
    return jax.tree.reduce(operator.add, jax.tree.map(jnp.vdot, left, right))


def norm(tree: Any) -> Float[Array, ""]:
    return jnp.sqrt(inner(tree, tree))


def all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def scale[Tree](factor: ArrayLike, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: factor * leaf, tree)


def add[Tree](left: Tree, right: Tree, times: ArrayLike = 1.0) -> Tree:
    """`left + times * right`."""
    return jax.tree.map(lambda a, b: a + times * b, left, right)


def subtract[Tree](left: Tree, right: Tree) -> Tree:
    return jax.tree.map(operator.sub, left, right)


def where[Tree](condition: ArrayLike, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def normal_like[Tree](key: PRNGKeyArray, tree: Tree) -> Tree:
    """Independent standard normal entries, shaped like `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    keys = jax.random.split(key, len(leaves))
    return jax.tree.map(
        lambda key, leaf: jax.random.normal(key, leaf.shape, leaf.dtype),
        jax.tree.unflatten(structure, keys),
        tree,
    )


def generic_like[Tree](tree: Tree) -> Tree:
    """A constant shaped like `tree` that shares no symmetry with it: a start for iterations."""
    generator = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: jnp.asarray(generator.standard_normal(leaf.shape), leaf.dtype), tree
    )


def generic_rows(generic: Float[Array, " n"], count: int) -> Float[Array, "count n"]:
    """Several more generic vectors from one, with no larger constant."""
    shifts = jnp.arange(1, count + 1)
    if len(generic) <= count:  # the shifts would repeat
        return generic_like(jnp.zeros((count + 1, len(generic)), generic.dtype))[1:]
    return jax.vmap(lambda by: jnp.roll(generic, by))(shifts)
