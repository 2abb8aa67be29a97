"""A user's own law."""

from typing import Any

import jax
from jaxtyping import Array, UInt32

from jaxdrop.filters.interface import AbstractFilter, Masks
from jaxdrop.filters.sites import Layout
from jaxdrop.numerics.checks import as_callable
from jaxdrop.numerics.derivatives import constant
from jaxdrop.numerics.lattice import KEY_IMPLEMENTATION, key_like


def _as_masks(masks: Any) -> Masks:
    if not jax.tree.leaves(masks):
        raise ValueError(f"the filter's function must return masks, not {masks!r}")
    return masks if isinstance(masks, Masks) else Masks(masks)


class Custom(AbstractFilter):
    """The masks that `sample(key, weights, example)` returns.

    They are a pytree like the weights with `None` where there is no mask, a dictionary from dotted
    names to masks, or `Masks` to mask the example too. When masks are drawn once a batch, every
    example gets the same key. No gradient flows through a mask. `mean(weights, example)` gives
    their mean in the same form; only an audit needs it.

    >>> def scaled_layer(key, w, example):
    ...     return {"w2": jax.random.uniform(key, minval=0.5, maxval=1.5)}
    >>> law = jd.Custom(scaled_layer)
    """

    sample: Any
    mean: Any

    def __init__(self, sample: Any, *, mean: Any = None) -> None:
        self.sample = as_callable("sample", sample)
        self.mean = None if mean is None else as_callable("mean", mean)

    def word_count(self, layout: Layout) -> int:
        return 2

    def masks(self, words: UInt32[Array, " words"], layout: Layout) -> Masks:
        key = key_like(layout.key, jax.random.wrap_key_data(words, impl=KEY_IMPLEMENTATION))
        return _as_masks(self.sample(key, constant(layout.weights), layout.example))

    def mean_masks(self, layout: Layout) -> Masks:
        if self.mean is None:
            return super().mean_masks(layout)
        return _as_masks(self.mean(constant(layout.weights), layout.example))
