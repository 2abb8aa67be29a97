"""Several independent filters at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, UInt32

from jaxdrop.filters.interface import AbstractFilter, Masks, Moments, as_filter
from jaxdrop.filters.sites import Layout


class Mixture(AbstractFilter):
    """Independent filters, usually each with the `sites` of its own layers.

    Masks on one leaf multiply. `Mixture()` masks nothing.

    >>> both = jd.Mixture(
    ...     jd.DropConnect(keep_prob=0.9, sites="w1"), jd.Dropout(keep_prob=0.5, sites="w2"))
    >>> len(both.parts)
    2
    """

    parts: tuple[AbstractFilter, ...]

    def __init__(self, *parts: Any) -> None:
        self.parts = tuple(map(as_filter, parts))

    def word_count(self, layout: Layout) -> int:
        return sum(part.word_count(layout) for part in self.parts)

    def _product(self, of: Callable[[Any, Array], Masks], values: Array, layout: Layout) -> Masks:
        masks, start = Masks({}, {}), 0
        for part in self.parts:
            masks = masks.times(
                of(part, values[start : (start := start + part.word_count(layout))])
            )
        return masks

    def masks(self, words: UInt32[Array, " words"], layout: Layout) -> Masks:
        return self._product(lambda part, own: part.masks(own, layout), words, layout)

    def from_coins(self, values: Float[Array, " words"], layout: Layout) -> Masks:
        return self._product(lambda part, own: part.from_coins(own, layout), values, layout)

    def mean_masks(self, layout: Layout) -> Masks:
        means = (part.mean_masks(layout) for part in self.parts)
        return functools.reduce(Masks.times, means, Masks({}, {}))

    def keep_probs(self, layout: Layout) -> Float[Array, " words"]:
        each = (part.keep_probs(layout) for part in self.parts)
        return jnp.concatenate([jnp.zeros(0, layout.dtype), *each])

    def outcome_count(self, layout: Layout) -> int:
        return math.prod(part.outcome_count(layout) for part in self.parts)

    def outcome(
        self, index: Int32[Array, ""], layout: Layout
    ) -> tuple[UInt32[Array, " words"], Float[Array, ""]]:
        words, chance = jnp.zeros(0, jnp.uint32), jnp.ones((), layout.dtype)
        for part in self.parts:
            index, digit = jnp.divmod(index, part.outcome_count(layout))
            more, factor = part.outcome(digit, layout)
            words, chance = jnp.concatenate([words, more]), chance * factor
        return words, chance

    def moments(self, layout: Layout) -> list[Moments]:
        return [moments for part in self.parts for moments in part.moments(layout)]
