"""What a problem asks of a filter."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, UInt32

from jaxdrop.filters.sites import Group, Layout
from jaxdrop.numerics import models
from jaxdrop.numerics.linalg import stored


def _by_name(masks: Any) -> dict[str, Any]:
    return {leaf.name: leaf.value for leaf in models.leaves(masks)}


def _multiplied(what: str, tree: Any, masks: Any) -> Any:
    masks = _by_name(masks)
    names = [leaf.name for leaf in models.leaves(tree) if eqx.is_array(leaf.value)]
    if strays := [name for name in masks if name not in names]:
        raise ValueError(f"there is a mask for {strays[0]!r}, but the {what} has only {names}")

    def multiplied(leaf: models.Leaf) -> Any:
        if leaf.name not in masks:
            return leaf.value
        mask, shape = jnp.asarray(masks[leaf.name]), leaf.value.shape
        # Broadcasting a mask of lower rank would be a guess at its axis.
        if mask.ndim not in (0, len(shape)) or any(
            n not in (1, full) for n, full in zip(mask.shape, shape, strict=False)
        ):
            raise ValueError(
                f"the mask for {leaf.name!r} has shape {mask.shape}, which does not fit {shape}; "
                "give it the same rank, with 1 along the axes where it is constant"
            )
        dtype = leaf.value.dtype if eqx.is_inexact_array(leaf.value) else mask.dtype
        mask = mask.astype(dtype)
        return leaf.value.astype(dtype) * (stored(mask) if mask.size < leaf.value.size else mask)

    return models.map_leaves(multiplied, tree)


class Masks(NamedTuple):
    """One draw of a filter: factors for the weights and for an example.

    Each is a pytree like what it masks, with `None` where there is no mask, or a dictionary from
    dotted names to masks.
    """

    weights: Any = None
    example: Any = None

    def apply(self, w: Any, example: Any = None) -> tuple[Any, Any]:
        """The masked weights and the masked example."""
        return (
            _multiplied("model", w, self.weights),
            _multiplied("example", example, self.example),
        )

    def times(self, other: "Masks") -> "Masks":
        def product(left: Any, right: Any) -> dict[str, Any]:
            left, right = _by_name(left), _by_name(right)
            return left | right | {name: left[name] * right[name] for name in left if name in right}

        return Masks(*map(product, self, other))


class Moments(NamedTuple):
    """The first two moments of one group's mask, which are all that a linear network feels.

    Attributes:
        mean: a scalar, or one for each unit.
        spread: the covariance of `mask / mean`: a scalar, its diagonal, or the whole matrix.
    """

    group: Group
    mean: Array
    spread: Array


class AbstractFilter(eqx.Module):
    """A law of masks, as a function of independent uniform 32-bit words.

    Taking words and not a key lets Monte Carlo stratify them. For a law of your own, see `Custom`.
    """

    @abc.abstractmethod
    def word_count(self, layout: Layout) -> int:
        """How many words a draw takes."""

    @abc.abstractmethod
    def masks(self, words: UInt32[Array, " words"], layout: Layout) -> Masks:
        """The draw that these words stand for."""

    def outcome_count(self, layout: Layout) -> int:
        """How many different draws there are."""
        raise ValueError(
            f"the masks of {type(self).__name__} cannot be enumerated; "
            "use estimate_risk, or sampled(key, problem) for the verbs that take no key"
        )

    def outcome(
        self, index: Int32[Array, ""], layout: Layout
    ) -> tuple[UInt32[Array, " words"], Float[Array, ""]]:
        """Words for the draw with this index, and its probability."""
        raise NotImplementedError

    def moments(self, layout: Layout) -> list[Moments]:
        """The moments of each independent group."""
        raise ValueError(f"{type(self).__name__} has no exact risk here; use a Network")

    def mean_masks(self, layout: Layout) -> Masks:
        """The mean of a draw."""
        raise ValueError(f"the mean mask of this {type(self).__name__} is unknown; give it mean=")

    def keep_probs(self, layout: Layout) -> Float[Array, " words"]:
        """For a filter that tosses a coin for each word, the chance that each keeps."""
        raise ValueError(f"{type(self).__name__} is not made of independent coins, as Dropout is")

    def from_coins(self, values: Float[Array, " words"], layout: Layout) -> Masks:
        """The masks with these values in place of the coins' outcomes."""
        raise NotImplementedError


def as_filter(filter: Any) -> AbstractFilter:
    if not isinstance(filter, AbstractFilter):
        raise ValueError(
            f"filter must be one such as DropConnect(keep_prob=0.7) or Custom(function), "
            f"not {filter!r}"
        )
    return filter


class AbstractSited(AbstractFilter):
    """A filter that draws a vector of factors for each group of sites."""

    sites: eqx.AbstractVar[tuple[Group, ...] | None]
    # Whether a site without an axis means the units of its input, or all its entries.
    on_units: eqx.AbstractClassVar[bool]

    @abc.abstractmethod
    def factors(self, words: UInt32[Array, " words"], layout: Layout) -> Float[Array, " n"]:
        """One group's mask, flat."""

    @abc.abstractmethod
    def mean_and_spread(self, layout: Layout) -> tuple[Array, Array]:
        """The moments of `factors`."""

    def words_for(self, size: int) -> int:
        """How many words a group with `size` factors takes."""
        return size

    def groups(self, layout: Layout) -> dict[Group, int]:
        """The groups, each with its number of words."""
        placed = layout.place(self.sites, units=self.on_units)
        return {group: self.words_for(layout.size(group)) for group in placed}

    def word_count(self, layout: Layout) -> int:
        return sum(self.groups(layout).values())

    def placed(self, factors: Callable[[Array], Array], values: Array, layout: Layout) -> Masks:
        """Each group's `factors` of its share of `values`, on its sites."""
        masks, start = Masks({}, {}), 0
        for group, count in self.groups(layout).items():
            own = factors(values[start : (start := start + count)])
            for site in group:
                masks = masks.times(Masks({site.leaf: own.reshape(layout.mask_shape(site))}))
        return masks

    def masks(self, words: UInt32[Array, " words"], layout: Layout) -> Masks:
        return self.placed(lambda own: self.factors(own, layout), words, layout)

    def mean_masks(self, layout: Layout) -> Masks:
        return Masks({}, {})

    def moments(self, layout: Layout) -> list[Moments]:
        return [Moments(group, *self.mean_and_spread(layout)) for group in self.groups(layout)]
