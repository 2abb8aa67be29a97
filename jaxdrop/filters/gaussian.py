"""Filters that multiply by normal noise of mean one."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, UInt32

from jaxdrop.filters.bernoulli import probability
from jaxdrop.filters.interface import AbstractSited
from jaxdrop.filters.sites import Group, Layout, as_groups
from jaxdrop.numerics import trees
from jaxdrop.numerics.checks import as_floats, as_scalar, finite, is_concrete
from jaxdrop.numerics.lattice import standard_normal


class Gaussian(AbstractSited):
    """A normal factor for each weight, with the variance `(1 - p)/p` of rescaled coins.

    With `sites={leaf: axis}` there is one for each unit along that axis instead.

    >>> print(jd.Gaussian(keep_prob=0.8).keep_prob)
    0.8
    """

    keep_prob: Array | np.ndarray
    sites: tuple[Group, ...] | None = eqx.field(static=True)
    on_units: ClassVar[bool] = False

    def __init__(self, *, keep_prob: ArrayLike, sites: Any = None) -> None:
        self.keep_prob = as_scalar("keep_prob", keep_prob, 0, 1, "(]")
        self.sites = as_groups(sites)

    def factors(self, words: UInt32[Array, " words"], layout: Layout) -> Float[Array, " n"]:
        return 1 + jnp.sqrt(self.mean_and_spread(layout)[1]) * standard_normal(words, layout.dtype)

    def mean_and_spread(self, layout: Layout) -> tuple[Array, Array]:
        keep_prob = probability(self.keep_prob, layout.dtype)
        return jnp.ones_like(keep_prob), (1 - keep_prob) / keep_prob


class Correlated(AbstractSited):
    """Normal factors on the hidden units, with mean one and the given `covariance`.

    A linear network under the squared loss feels only these two moments, so its risk under this
    filter is its risk under any law that has them.

    >>> jd.Correlated(covariance=0.2 * jnp.eye(4) + 0.1).covariance.shape
    (4, 4)
    """

    covariance: Float[Array, "units units"]
    sites: tuple[Group, ...] | None = eqx.field(static=True)
    on_units: ClassVar[bool] = True

    def __init__(self, *, covariance: Any, sites: Any = None) -> None:
        covariance = finite("covariance", as_floats("covariance", covariance, ndim=2))
        if covariance.shape[0] != covariance.shape[1]:
            raise ValueError(f"covariance must be square, but its shape is {covariance.shape}")
        if is_concrete(covariance):
            matrix = np.asarray(covariance)
            slack = trees.epsilon(matrix) ** 0.5 * np.abs(matrix).max()
            if np.abs(matrix - matrix.T).max() > slack or np.linalg.eigvalsh(matrix)[0] < -slack:
                raise ValueError("covariance must be symmetric and positive semidefinite")
        self.covariance, self.sites = covariance, as_groups(sites)

    def words_for(self, size: int) -> int:
        if size != len(self.covariance):
            raise ValueError(f"covariance is {self.covariance.shape}, but a layer has {size} units")
        return size

    def factors(self, words: UInt32[Array, " words"], layout: Layout) -> Float[Array, " n"]:
        values, vectors = jnp.linalg.eigh(self.covariance.astype(layout.dtype))
        scores = jnp.sqrt(jnp.maximum(values, 0)) * standard_normal(words, layout.dtype)
        return 1 + vectors @ scores

    def mean_and_spread(self, layout: Layout) -> tuple[Array, Array]:
        return jnp.ones((), layout.dtype), self.covariance.astype(layout.dtype)
