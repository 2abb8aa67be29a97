"""Paths of a block Markov chain, with no n x n array."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdrop.clustering.markov.chain import BlockChain
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count
from jaxdrop.numerics.lattice import fast_key

MAX_STEPS = 2**28
# Up to this size, following every history at once costs less than taking the steps one by one.
_SMALL_TABLE = 128


def _thresholds(laws: Float[Array, "rows outcomes"]) -> Float[Array, "rows outcomes"]:
    """Cumulative sums that end at exactly 1, so that no draw lands on an impossible outcome."""
    sums = jnp.cumsum(laws, axis=1)
    return jnp.where(sums < sums[:, -1:], sums / sums[:, -1:], 1)


def _outcome(thresholds: Array, row: Array, uniform: Array) -> Array:
    """How many thresholds of `row` are at most `uniform`, by bisection without copying the row."""
    last = thresholds.shape[1] - 1
    found = jnp.zeros(jnp.broadcast_shapes(row.shape, uniform.shape), jnp.int32)
    for bit in reversed(range(last.bit_length())):
        probe = jnp.minimum(found + (2**bit - 1), last)
        threshold = thresholds.at[row, probe].get(mode="clip", wrap_negative_indices=False)
        found = jnp.where(threshold <= uniform, probe + 1, found)
    return found


def _cluster_path(key: PRNGKeyArray, chain: BlockChain, length: int) -> Int32[Array, " length"]:
    """Time is cut into stretches, each followed from every history to learn where the next starts.

    So the loops take about `sqrt(length)` turns, not `length`.
    """
    (histories, clusters), thresholds = chain.transitions.shape, _thresholds(chain.transitions)
    stretches = math.isqrt(length) if thresholds.size <= _SMALL_TABLE else 1
    first_key, key = jax.random.split(key)
    uniforms = jax.random.uniform(key, (-(-length // stretches), stretches), thresholds.dtype)

    def step(history: Array, uniform: Array) -> tuple[Array, Array]:
        cluster = _outcome(thresholds, history, jnp.broadcast_to(uniform, history.shape))
        return (history * clusters + cluster) % histories, cluster

    start = jax.random.categorical(first_key, jnp.log(chain.stationary)).astype(jnp.int32)
    if stretches == 1:
        return jax.lax.scan(step, start, uniforms[:, 0])[1]
    every = jax.lax.broadcasted_iota(jnp.int32, (histories, stretches), 0)
    ends = jax.lax.scan(lambda at, uniform: (step(at, uniform)[0], None), every, uniforms)[0]
    starts = jax.lax.scan(lambda at, end: (end[at], at), start, ends.T)[1]
    return jax.lax.scan(step, starts, uniforms)[1].T.ravel()[:length]


def _simulate(key: PRNGKeyArray, chain: BlockChain, steps: int) -> Int32[Array, " length"]:
    path_key, member_key = jax.random.split(fast_key(key))
    path = _cluster_path(path_key, chain, steps + 1)
    sizes = jnp.bincount(chain.labels, length=chain.clusters).astype(jnp.int32)
    ranks = jax.random.randint(member_key, path.shape, 0, sizes[path], jnp.int32)
    members = jnp.argsort(chain.labels).astype(jnp.int32)
    return members[(jnp.cumsum(sizes, dtype=jnp.int32) - sizes)[path] + ranks]


def simulate(key: PRNGKeyArray, chain: BlockChain, *, steps: int) -> Int32[Array, " length"]:
    """A stationary path of `steps + 1` states: the clusters' chain, then a member of each.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> path = simulate(key, block_chain([[0, 1], [1, 0]], states=10), steps=5)
    >>> abs(jnp.diff(path // 5)).tolist()
    [1, 1, 1, 1, 1]
    """
    if (steps := as_count("steps", steps)) > MAX_STEPS:
        raise ValueError(f"steps is limited to {MAX_STEPS:,}, not {steps:,}; draw several paths")
    return call(_simulate, key, chain, steps)
