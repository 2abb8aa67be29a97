"""Biased coins, as functions of uniform 32-bit words."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32, UInt32


def kept(words: UInt32[Array, "*shape"], keep_prob: Array) -> Bool[Array, "*shape"]:
    """On 31 bits, so that a threshold for keep_prob = 1 exists."""
    return (words >> 1) < (keep_prob * 2.0**31).astype(jnp.uint32)


def forcing(keep: Bool[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Words that give these results, whatever the keep probability."""
    return jnp.where(keep, np.uint32(0), np.uint32(2**32 - 1))


def outcome(index: Int32[Array, ""], count: int) -> UInt32[Array, " {count}"]:
    """Words that keep the coins whose bit in `index` is set."""
    return forcing((index >> jnp.arange(count, dtype=jnp.int32)) & 1 == 1)


def chance(words: UInt32[Array, "*shape"], keep_prob: Float[Array, "*shape"]) -> Float[Array, ""]:
    """Of the outcome that `words` force."""
    return jnp.prod(jnp.where(words == 0, keep_prob, 1 - keep_prob))
