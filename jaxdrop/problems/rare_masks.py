"""Whether a Monte Carlo mean rests on masks that are too rare for its samples.

Its standard error is then too small as well. There are three signs: few coins land on their rare
side, the losses that were seen have a heavy tail, or probes with many more rare outcomes than usual
find losses beyond those. A strong sign refuses the mean. A weak one widens its error, since the
runs that just pass are those that saw the least of the tail.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxdrop.numerics import chunks, coins, trees
from jaxdrop.numerics.averages import Average
from jaxdrop.numerics.derivatives import constant
from jaxdrop.numerics.lattice import fast_key
from jaxdrop.problems.masked import MaskedLoss

# With fewer rare outcomes, their count is too skewed for a normal interval.
_LEAST_RARE = 20
# The largest deviations that stand for the tail.
_TAIL = 32
# From a tail index of 1/2 on there is no variance. An exponential tail shows 1 / log(n / _TAIL).
_HEAVIEST_INDEX, _EXPONENTIAL_MARGIN = 0.5, 2.4
# The error is widened from this share of the allowed index on, and up to this many times.
_SUSPECT, _WIDEST = 0.6, 4
# How many times the rest of the tail a deviation must be to stand alone.
_OUTLIER = 200
# Deviations under this many roundings of the mean show no tail.
_ROUNDINGS = 64
# Probes are drawn if some coin's rare side is rarer than this.
_RARE = 0.2
_TILTS, _MOST_PROBES, _SAMPLES_PER_PROBE = 16, 512, 8


class Losses(NamedTuple):
    """The mean of the losses so far, and the highest of them and of their negatives."""

    average: Average
    extremes: Float[Array, "2 tail"]

    @classmethod
    def empty(cls, like: Any) -> "Losses":
        extremes = jnp.full((2, _TAIL + 1), -jnp.inf, like.dtype)
        return cls(Average.empty(extremes[0, 0]), extremes)

    def including(self, losses: Float[Array, "k points"], fresh: Bool[Array, " k"]) -> "Losses":
        signed = jnp.where(fresh[None, :, None], jnp.stack([losses, -losses]), -jnp.inf)
        merged = jnp.concatenate([self.extremes, signed.reshape(2, -1)], axis=1)
        average = self.average.including(jnp.mean(losses, axis=1), fresh)
        return Losses(average, jax.lax.top_k(merged, _TAIL + 1)[0])

    def deviations(self) -> Float[Array, " tail"]:
        """The largest distances from the mean, descending."""
        mean = self.average.mean
        distances = self.extremes - jnp.stack([mean, -mean])[:, None]
        rounding = _ROUNDINGS * trees.epsilon(mean) * jnp.abs(mean)
        return jnp.maximum(jax.lax.top_k(distances.ravel(), _TAIL + 1)[0], rounding)


def _heaviness(deviations: Float[Array, " tail"], samples: Array) -> Float[Array, ""]:
    """The estimate of Hill (1975) of the tail index, as a share of the largest that is allowed."""
    index = jnp.mean(jnp.log(deviations[:-1] / deviations[-1]))
    allowed = jnp.maximum(_HEAVIEST_INDEX, _EXPONENTIAL_MARGIN / jnp.log(samples / _TAIL))
    # One loss can drag the mean so far that all the others seem to deviate alike.
    dragged = deviations[0] > jnp.minimum(samples / 4, _OUTLIER) * deviations[-1]
    share = jnp.where(dragged, jnp.inf, jnp.nan_to_num(index / allowed))
    return jnp.where(samples > 2 * _TAIL, share, 0)


def _probe(
    key: PRNGKeyArray, masked: MaskedLoss, w: Any, keep_probs: Array, count: int
) -> tuple[Float[Array, " probes"], Float[Array, " probes"]]:
    """Losses under coins whose odds are tilted towards their rare side, and importance weights."""
    rare = jnp.minimum(keep_probs, 1 - keep_probs)
    # From two to fifteen standard deviations of the number of rare outcomes.
    spread = jnp.sqrt(jnp.sum(rare * (1 - rare)))
    ends = jnp.minimum(jnp.array([2, 15], rare.dtype) / spread, jnp.array([1, 8], rare.dtype))
    tilts = jnp.linspace(ends[0], ends[1], _TILTS)
    normalisers = jax.lax.map(lambda tilt: jnp.sum(jnp.log1p(rare * jnp.expm1(tilt))), tilts)

    def probe(index: Array) -> tuple[Array, Array]:
        own, odds = jax.random.fold_in(key, index), rare * jnp.exp(tilts[index % _TILTS])
        landed = coins.kept(jax.random.bits(own, rare.shape, jnp.uint32), odds / (odds + 1 - rare))
        words = coins.forcing(landed == (keep_probs < 0.5))
        loss = masked.over_examples(w, lambda _: words, own, masked.network.data)
        ratios = jnp.sum(landed, dtype=rare.dtype) * tilts - normalisers
        weight = jnp.exp(-jax.nn.logsumexp(ratios)) * _TILTS / count
        return loss + masked.penalty(w), weight.astype(loss.dtype)

    def draw() -> tuple[Array, Array]:
        return chunks.map_over(probe, jnp.arange(count, dtype=jnp.int32), masked.chunk_sizes.masks)

    draw = jax.jit(draw)  # traced once, for its shape and for the branch
    none = jax.tree.map(jnp.zeros_like, draw.eval_shape())
    return jax.lax.cond(jnp.any((rare > 0) & (rare < _RARE)), draw, lambda: none)


def rare_mask_check(
    key: PRNGKeyArray, masked: MaskedLoss, w: Any, first_round: int
) -> Callable[[Losses, int], tuple[Bool[Array, ""], Float[Array, ""]]]:
    """From the losses so far and a lattice's points: whether to refuse, and the error's factor."""
    copies = masked.examples if masked.network.per_example or masked.draws_its_own else 1
    masked = masked.with_own_coins()
    keep_probs = masked.keep_probs() if masked.words else None
    count = min(first_round // _SAMPLES_PER_PROBE, _MOST_PROBES) // _TILTS * _TILTS
    probes = None
    if keep_probs is not None and count:
        probes = constant(_probe(fast_key(key), masked, constant(w), keep_probs, count))

    def judged(losses: Losses, points: int) -> tuple[Bool[Array, ""], Float[Array, ""]]:
        average, deviations = losses.average, losses.deviations()
        samples = average.replicates.astype(deviations.dtype) * points
        heaviness = _heaviness(deviations, samples)
        refused = heaviness > 1
        factor = 1 + (_WIDEST - 1) * jnp.clip((heaviness - _SUSPECT) / (1 - _SUSPECT), 0, 1)
        if keep_probs is not None:
            rare = jnp.sum(jnp.minimum(keep_probs, 1 - keep_probs)).astype(samples.dtype)
            refused |= (rare > 0) & (rare * samples * copies < _LEAST_RARE)
        if probes is not None:
            # A mask that is likelier than one in all the draws would have been seen.
            weights = jnp.minimum(probes[1], 1 / (samples * copies))
            beyond = jnp.fmax(jnp.abs(probes[0] - average.mean) - deviations[0], 0)
            error = jnp.maximum(average.standard_error(), deviations[0] / samples)
            unseen = jnp.nan_to_num(jnp.sum(weights * beyond, where=weights > 0) / error)
            refused, factor = refused | (unseen > 1), factor + 2 * jnp.minimum(unseen, 1)
        return refused, factor

    return judged
