"""Filters that keep or drop with one biased coin each."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int32, UInt32

from jaxdrop.filters.interface import AbstractSited, Masks, Moments
from jaxdrop.filters.sites import Group, Layout, as_groups
from jaxdrop.numerics import coins
from jaxdrop.numerics.checks import as_count, as_floats, as_scalar, is_concrete


def probability(keep_prob: Any, dtype: DTypeLike) -> Float[Array, "..."]:
    """A traced keep probability cannot raise; NaN carries the fault to the status."""
    keep_prob = jnp.asarray(keep_prob, dtype)
    return jnp.where((keep_prob > 0) & (keep_prob <= 1), keep_prob, jnp.nan)


def as_keep_probs(keep_prob: Any) -> Float[Array, "..."]:
    """One keep probability, or a vector of them."""
    keep_prob = as_floats("keep_prob", keep_prob)
    if keep_prob.ndim > 1:
        raise ValueError(f"keep_prob must be a scalar or a vector, not {keep_prob.shape}")
    for value in (
        (np.min(given := np.asarray(keep_prob)), np.max(given)) if is_concrete(keep_prob) else ()
    ):
        as_scalar("keep_prob", value, 0, 1, "(]")
    return keep_prob


class AbstractCoins(AbstractSited):
    """Independent coins that keep with probability `keep_prob`."""

    keep_prob: eqx.AbstractVar[Array | np.ndarray]
    rescale: eqx.AbstractVar[bool]

    def factors(self, words: UInt32[Array, " words"], layout: Layout) -> Float[Array, " n"]:
        keep_prob = probability(self.keep_prob, layout.dtype)
        kept = coins.kept(words, keep_prob)
        factor = self.mean_and_spread(layout)[0] / keep_prob
        return self._on_units(jnp.where(kept, factor, 0 * factor))  # a NaN must survive

    def _on_units(self, values: Float[Array, " words"]) -> Float[Array, " n"]:
        return values

    def keep_probs(self, layout: Layout) -> Float[Array, " words"]:
        keep_prob = probability(self.keep_prob, layout.dtype)
        return jnp.tile(keep_prob, self.word_count(layout) // keep_prob.size)

    def from_coins(self, values: Float[Array, " words"], layout: Layout) -> Masks:
        return self.placed(self._on_units, values, layout)

    def mean_masks(self, layout: Layout) -> Masks:
        return Masks({}, {}) if self.rescale else self.from_coins(self.keep_probs(layout), layout)

    def mean_and_spread(self, layout: Layout) -> tuple[Array, Array]:
        keep_prob = probability(self.keep_prob, layout.dtype)
        return jnp.ones_like(keep_prob) if self.rescale else keep_prob, (1 - keep_prob) / keep_prob

    def outcome_count(self, layout: Layout) -> int:
        return 1 << self.word_count(layout)

    def outcome(
        self, index: Int32[Array, ""], layout: Layout
    ) -> tuple[UInt32[Array, " words"], Float[Array, ""]]:
        keep_prob = self.keep_probs(layout)
        words = coins.outcome(index, len(keep_prob))
        return words, coins.chance(words, keep_prob)


class AbstractBernoulli(AbstractCoins):
    """Coins with one keep probability.

    Attributes:
        keep_prob: in (0, 1]. It can be traced, and a new value does not recompile.
        rescale: divide the masks by `keep_prob`, as Flax, Equinox and PyTorch do.
            `False` gives masks of zeros and ones.
        sites: where the masks go: names of leaves or layers, or a mapping from names to axes.
            A tuple of names as a key shares one mask.
    """

    keep_prob: Array | np.ndarray
    rescale: bool = eqx.field(static=True)
    sites: tuple[Group, ...] | None = eqx.field(static=True)
    # How many masks lie on a path from an input through one hidden unit to an output.
    masks_per_path: eqx.AbstractClassVar[int]

    def __init__(self, *, keep_prob: ArrayLike, rescale: bool = True, sites: Any = None) -> None:
        self.keep_prob = as_scalar("keep_prob", keep_prob, 0, 1, "(]")
        self.rescale = bool(rescale)
        self.sites = as_groups(sites)


class Dropout(AbstractBernoulli):
    """One mask bit for each hidden unit, on the input axis of every layer that consumes it.

    The hidden units of Equinox and Flax NNX models are found; for a convolution they are its
    channels. Plain arrays need `sites`, since a guess at a square matrix's layout may be wrong.

    >>> jd.Dropout(keep_prob=0.7, sites={"w2": 1}).sites
    ((Site(leaf='w2', axis=1),),)
    """

    masks_per_path: ClassVar[int] = 1
    on_units: ClassVar[bool] = True


class DropConnect(AbstractBernoulli):
    """One mask bit for each weight. Biases and norms are left alone unless `sites` names them.

    >>> jd.DropConnect(keep_prob=0.7, rescale=False).rescale
    False
    """

    masks_per_path: ClassVar[int] = 2
    on_units: ClassVar[bool] = False


def as_plain_bernoulli(filter: Any) -> AbstractBernoulli:
    """The filter of a problem whose closed forms fix where the masks go."""
    if not isinstance(filter, AbstractBernoulli) or filter.sites is not None:
        raise ValueError(
            f"filter must be a Dropout or a DropConnect without sites, not {filter!r}; "
            "DeepLinear and Network take others"
        )
    return filter


class DropBlock(AbstractCoins):
    """One mask bit for each block of `size` neighbouring units; otherwise as `Dropout`.

    Attributes:
        keep_prob: a scalar, or one for each block. With `size=1`, that is one for each unit.

    >>> jd.DropBlock(keep_prob=[0.5, 0.7, 0.9], size=2).keep_prob.shape
    (3,)
    """

    keep_prob: Array | np.ndarray
    size: int = eqx.field(static=True)
    rescale: bool = eqx.field(static=True)
    sites: tuple[Group, ...] | None = eqx.field(static=True)
    on_units: ClassVar[bool] = True

    def __init__(
        self, *, keep_prob: Any, size: Any = 1, rescale: bool = True, sites: Any = None
    ) -> None:
        self.keep_prob, self.size = as_keep_probs(keep_prob), as_count("size", size)
        self.rescale, self.sites = bool(rescale), as_groups(sites)

    def words_for(self, size: int) -> int:
        blocks, spare = divmod(size, self.size)
        if spare:
            raise ValueError(f"a layer's {size} units do not divide into blocks of {self.size}")
        if self.keep_prob.shape not in ((), (blocks,)):
            raise ValueError(
                f"keep_prob has {self.keep_prob.size} entries, but a layer has {blocks} blocks"
            )
        return blocks

    def _on_units(self, values: Float[Array, " words"]) -> Float[Array, " n"]:
        return jnp.repeat(values, self.size)

    def moments(self, layout: Layout) -> list[Moments]:
        def of(group: Group, blocks: int) -> Moments:
            mean, spread = (jnp.broadcast_to(x, blocks) for x in self.mean_and_spread(layout))
            if self.size > 1:
                spread = jnp.kron(jnp.diag(spread), jnp.ones((self.size,) * 2, spread.dtype))
            return Moments(group, jnp.repeat(mean, self.size), spread)

        return [of(*pair) for pair in self.groups(layout).items()]
