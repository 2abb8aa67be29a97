"""Random words in strata: the variance reduction of a Latin hypercube, at no cost.

Point i of a lattice is `shifts + i * strides` modulo 2^32. The shifts are uniform and independent,
so every point is an exact draw and every mean is unbiased. Each stride is near a multiple of
`2^32 / points`, so each coordinate visits every stratum about once, which cancels the part of
the variance that single coordinates cause. Random words are drawn once a lattice, not once a point.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxdrop.numerics.linalg import stored

KEY_IMPLEMENTATION = "philox4x32"
# A standard error comes from the spread of at least this many independent lattices.
_LEAST_LATTICES = 32
# Ten thousand samples fill lattices of the largest size, so more need no more memory.
_LEAST_POINTS, _MOST_POINTS = 5, 311


def fast_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A Philox key derived from `key`. On a CPU it draws ten times faster than the default."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=KEY_IMPLEMENTATION)


def key_like(like: PRNGKeyArray | None, key: PRNGKeyArray) -> PRNGKeyArray:
    """A key derived from `key`, with the implementation of `like` or else JAX's default.

    Users' code gets such keys, since some samplers, as `poisson`, need threefry.
    """
    like = jax.random.key(0) if like is None else like
    data = jax.random.bits(key, jax.random.key_data(like).shape, jnp.uint32)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))


def lattice_sizes(samples: int) -> tuple[int, int]:
    """How many lattices, of how many points, cover `samples`.

    The number of points is prime, so that any stride visits every stratum.
    """
    candidates = range(min(samples // _LEAST_LATTICES, _MOST_POINTS), _LEAST_POINTS - 1, -1)
    points = next((n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1))), 1)
    return -(-samples // points), points


class Lattice(NamedTuple):
    shifts: UInt32[Array, " words"]
    strides: UInt32[Array, " words"] | None

    def point(self, index: Array | int) -> UInt32[Array, " words"]:
        if self.strides is None:
            return self.shifts
        return self.shifts + jnp.asarray(index).astype(jnp.uint32) * self.strides


def draw_lattice(key: PRNGKeyArray, words: int, points: int) -> Lattice:
    if points == 1:
        return Lattice(jax.random.bits(key, (words,), jnp.uint32), None)
    shifts, choices = jax.random.bits(key, (2, words), jnp.uint32)
    half = points // 2
    if words <= 4 * points:
        # Coordinates with one stride move together, and cause most of the variance that is left.
        order = jax.random.permutation(jax.random.fold_in(key, 1), max(words, half))[:words]
        multiples = 1 + order.astype(jnp.uint32) % half
    else:
        multiples = 1 + ((choices >> 16) * half >> 16)
    # A drift of up to one stratum keeps counts from being almost constant, and the spread honest.
    reach = 2**32 // points**2
    drift = (choices & 0xFF) * np.uint32(reach >> 7) - np.uint32(reach)
    strides = multiples * np.uint32(round(2**32 / points)) + drift
    return Lattice(stored(shifts), stored(strides))


def standard_normal(words: UInt32[Array, "*shape"], dtype: np.dtype) -> Array:
    """The normal quantiles of `words`. Each half is measured from its own end, to keep its tail."""
    upper = words >= np.uint32(2**31)
    tail = (jnp.where(upper, ~words, words).astype(dtype) + 0.5) * 2.0**-32
    return jnp.where(upper, -1, 1).astype(dtype) * jax.scipy.special.ndtri(tail)


def binomial_share(key: PRNGKeyArray, trials: Any, chance: Array, shape: tuple[int, ...]) -> Array:
    """The mean of `trials` coins, at a cost that does not grow with their number; 0 of none."""
    if isinstance(trials, int) and trials == 1:
        return jax.random.bernoulli(key, chance, shape).astype(chance.dtype)
    trials = jnp.broadcast_to(jnp.asarray(trials, chance.dtype), shape)
    heads = jax.random.binomial(key, trials, jnp.broadcast_to(chance, shape), dtype=chance.dtype)
    return heads / jnp.maximum(trials, 1)
