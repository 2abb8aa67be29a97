"""Filters that keep or drop with one biased coin each."""

from typing import ClassVar

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxdrop.numerics.checks import as_scalar


class AbstractBernoulli(eqx.Module):
    """Independent masks that keep with probability `keep_prob`.

    Attributes:
        keep_prob: in (0, 1]. It can be traced, and a new value does not recompile.
        rescale: divide the masks by `keep_prob`, as Flax, Equinox and PyTorch do.
            `False` gives masks of zeros and ones.
    """

    keep_prob: Array | np.ndarray
    rescale: bool = eqx.field(static=True)
    # How many masks lie on a path from an input through one hidden unit to an output.
    masks_per_path: eqx.AbstractClassVar[int]

    def __init__(self, *, keep_prob: ArrayLike, rescale: bool = True) -> None:
        self.keep_prob = as_scalar("keep_prob", keep_prob, 0, 1, "(]")
        self.rescale = bool(rescale)


class Dropout(AbstractBernoulli):
    """One mask bit for each hidden unit.

    >>> print(jd.Dropout(keep_prob=0.7).keep_prob)
    0.7
    """

    masks_per_path: ClassVar[int] = 1


class DropConnect(AbstractBernoulli):
    """One mask bit for each weight.

    >>> jd.DropConnect(keep_prob=0.7, rescale=False).rescale
    False
    """

    masks_per_path: ClassVar[int] = 2
