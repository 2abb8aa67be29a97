"""Cutout, of DeVries and Taylor (2017), arXiv:1708.04552."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, UInt32

from jaxdrop.filters.interface import AbstractFilter, Masks
from jaxdrop.filters.sites import Layout
from jaxdrop.numerics import models
from jaxdrop.numerics.checks import as_count


def _cell(length: int) -> np.uint32:
    """How many words stand for each of `length` positions."""
    return np.uint32(min(-(-(2**32) // length), 2**32 - 1))


class Cutout(AbstractFilter):
    """Zero a square of the input image. Its centre is any pixel, so it may overhang the edge.

    Attributes:
        size: the square's side, in pixels.
        axes: the image's two spatial axes: `(0, 1)` for Flax's layout, `(1, 2)` for Equinox's.
            An image without channels needs none.
        image: the name of the image within an example, if several leaves have two or more axes.

    >>> jd.Cutout(size=8, axes=(0, 1)).size
    8
    """

    size: int = eqx.field(static=True)
    axes: tuple[int, ...] | None = eqx.field(static=True)
    image: str | None = eqx.field(static=True)

    def __init__(self, *, size: Any, axes: Any = None, image: str | int | None = None) -> None:
        self.size = as_count("size", size)
        self.axes = None if axes is None else tuple(map(int, np.ravel(axes)))
        self.image = None if image is None else str(image)

    def _image(self, layout: Layout) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
        """Its name, the shape of its mask, and the spatial axes."""
        shapes = {leaf.name: leaf.value.shape for leaf in models.leaves(layout.example)}
        names = [n for n, shape in shapes.items() if len(shape) > 1 and self.image in (None, n)]
        if len(names) != 1:
            raise ValueError(
                f"Cutout needs one image of two or more axes, but an example has {shapes}; "
                "reshape the data, or name it with image="
            )
        shape = shapes[names[0]]
        given = self.axes or range(len(shape))
        axes = tuple(sorted({axis % len(shape) for axis in given}))
        if len(axes) != 2 or not all(-len(shape) <= axis < len(shape) for axis in given):
            raise ValueError(f"give Cutout axes=, the two spatial axes of an image of {shape}")
        return names[0], tuple(n if axis in axes else 1 for axis, n in enumerate(shape)), axes

    def word_count(self, layout: Layout) -> int:
        return 2

    def masks(self, words: UInt32[Array, " words"], layout: Layout) -> Masks:
        name, shape, axes = self._image(layout)
        inside = jnp.ones(shape, bool)
        for word, axis in zip(words, axes, strict=True):
            first = (word // _cell(shape[axis])).astype(jnp.int32) - self.size // 2
            pixels = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
            inside &= (pixels >= first) & (pixels < first + self.size)
        return Masks({}, {name: (~inside).astype(layout.dtype)})

    def mean_masks(self, layout: Layout) -> Masks:
        name, shape, axes = self._image(layout)
        cut = np.ones(shape)
        for axis in axes:
            pixels, length = np.indices(shape)[axis] + self.size // 2, shape[axis]
            cut *= (
                np.minimum(pixels, length - 1) - np.maximum(pixels - self.size + 1, 0) + 1
            ) / length
        return Masks({}, {name: jnp.asarray(1 - cut, layout.dtype)})

    def outcome_count(self, layout: Layout) -> int:
        return math.prod(self._image(layout)[1])

    def outcome(
        self, index: Int32[Array, ""], layout: Layout
    ) -> tuple[UInt32[Array, " words"], Float[Array, ""]]:
        _, shape, axes = self._image(layout)
        centre = jnp.stack(jnp.divmod(index, shape[axes[1]])).astype(jnp.uint32)
        cells = np.array([_cell(shape[axis]) for axis in axes])
        return centre * cells, jnp.asarray(1 / math.prod(shape), layout.dtype)
