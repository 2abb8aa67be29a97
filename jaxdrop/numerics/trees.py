"""What `optax.tree` lacks for pytrees of arrays."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

# The most numbers that are stored in a compiled kernel. More are made in it.
_LARGEST_CONSTANT = 2**16


def _holds_floats(leaf: Any) -> bool:
    planned = isinstance(leaf, jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jnp.floating)
    return planned or eqx.is_inexact_array(leaf)


def dtype_of(tree: Any) -> np.dtype:
    """The widest dtype among the leaves that are arrays of floats."""
    return np.result_type(*(x.dtype for x in jax.tree.leaves(tree) if _holds_floats(x)))


def epsilon(tree: Any) -> float:
    """The machine epsilon of the leaves."""
    return float(jnp.finfo(dtype_of(tree)).eps)


def all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _hashed_positions(like: Array, seed: np.uint32) -> Array:
    """Uniform entries of unit variance, from the integer hash that ends MurmurHash3.

    It fuses into one kernel, where `jax.random` takes hundreds of operations.
    """
    bits = jnp.arange(like.size, dtype=jnp.uint32) + seed
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return (12**0.5 * (bits.astype(like.dtype) / 2.0**32 - 0.5)).reshape(like.shape)


def generic_like[Tree](tree: Tree) -> Tree:
    """Fixed values shaped like `tree` that share no symmetry with it: a start for iterations."""
    generator = np.random.default_rng(0)

    def draw(leaf: Array) -> Array:
        if leaf.size > _LARGEST_CONSTANT:
            return _hashed_positions(leaf, generator.integers(2**32, dtype=np.uint32))
        return jnp.asarray(generator.standard_normal(leaf.shape), leaf.dtype)

    return jax.tree.map(draw, tree)


def generic_rows(generic: Float[Array, " n"], count: int) -> Float[Array, "count n"]:
    """Several more generic vectors from one, with no larger constant."""
    shifts = jnp.arange(1, count + 1)
    if len(generic) <= count:  # the shifts would repeat
        return generic_like(jnp.zeros((count + 1, len(generic)), generic.dtype))[1:]
    return jax.vmap(lambda by: jnp.roll(generic, by))(shifts)
