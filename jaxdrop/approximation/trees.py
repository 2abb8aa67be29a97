"""Dropout trees: each layer averages many masked copies of what lies below it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxdrop.approximation.first_layer import FirstLayer
from jaxdrop.approximation.models import AbstractRandomModel
from jaxdrop.approximation.perceptron import Perceptron, as_perceptron
from jaxdrop.filters.bernoulli import AbstractBernoulli, as_plain_bernoulli, probability
from jaxdrop.numerics.calls import compiled
from jaxdrop.numerics.checks import as_count
from jaxdrop.numerics.lattice import binomial_share, fast_key

# The most weights that a tree may hold at once, unless it shares its masks.
MAX_PARAMETERS = 2**27


class DropoutTree(AbstractRandomModel):
    """A wider network, close to `network` under random masks and equal to it under their mean.

    A vertex of level j computes `s_j(mean over its N_j children of (W_j * F / E F) child + b_j)`.

    Attributes:
        network: a `Perceptron`, an Equinox `MLP`, or a `Sequential` of either framework.
        filter: `DropConnect` masks entries, and `Dropout` columns.
        branching: `(N_2, ..., N_L)`, or one number for all. With fewer, the lower levels are plain.
        shared: all vertices of a level use the same masks. The tree then collapses to the network
            with the weights `W * mean F / E F`, and costs no more than it.
        first_layer: a `FirstLayer`, to mask the first layer and the input too.

    >>> network = Perceptron([jnp.ones((2, 1)), jnp.ones((3, 2)), jnp.ones((1, 3))], jnp.tanh)
    >>> tree = DropoutTree(network, jd.DropConnect(keep_prob=0.5), branching=(4, 8))
    >>> tree.leaves, tree(key, jnp.ones(1)).shape
    (32, (1,))
    """

    network: Perceptron
    filter: AbstractBernoulli
    first_layer: FirstLayer | None
    branching: tuple[int, ...] = eqx.field(static=True)
    shared: bool = eqx.field(static=True)

    def __init__(
        self,
        network: Any,
        filter: Any,
        *,
        branching: Any,
        shared: bool = False,
        first_layer: Any = None,
    ) -> None:
        self.network, self.filter = as_perceptron(network), as_plain_bernoulli(filter)
        levels = len(self.network.matrices) - 1
        branching = [branching] * levels if np.ndim(branching) == 0 else branching
        self.branching = tuple(as_count("branching", count) for count in branching)
        if not isinstance(first_layer, FirstLayer | None):
            raise ValueError(f"first_layer must be a FirstLayer, not {first_layer!r}")
        if len(self.branching) > levels or (first_layer and len(self.branching) < levels):
            raise ValueError(f"this tree needs {levels} branching numbers, not {len(branching)}")
        self.first_layer, self.shared = first_layer, bool(shared)
        if not self.shared and (held := self.cost(None)) > MAX_PARAMETERS:
            raise ValueError(
                f"this tree has {self.leaves:,} leaves and needs {held:,} numbers at once, and the "
                f"limit is {MAX_PARAMETERS:,}; use shared=True"
            )

    @property
    def _levels(self) -> range:
        """The indices of the layers that branch."""
        return range(len(self.network.matrices) - len(self.branching), len(self.network.matrices))

    def _edges(self) -> list[int]:
        """How many edges enter each of those levels."""
        return [math.prod(self.branching[level:]) for level in range(len(self.branching))]

    @property
    def leaves(self) -> int:
        return math.prod(self.branching)

    @property
    def parameters(self) -> int:
        """The weights and biases of the tree, written out as one network."""
        plain, first = self._levels.start, 2 * self.first_layer.copies if self.first_layer else 1
        matrices = [self.leaves * first] * plain + self._edges()
        vertices = [self.leaves] * plain + [*self._edges()[1:], 1][: len(self.branching)]
        sizes = (array.size for array in self.network.matrices + self.network.biases)
        return sum(count * size for count, size in zip(matrices + vertices, sizes, strict=True))

    def cost(self, x: Any) -> int:
        first = 2 * self.leaves if self.first_layer else 1
        copies = [first] * self._levels.start + self._edges()
        pairs = zip(copies, self.network.matrices, strict=True)
        return sum(matrix.size * (2 if self.shared else count) for count, matrix in pairs)

    @compiled
    def masks(self, key: PRNGKeyArray) -> list[Array]:
        """One draw, over its mean. For each level it is `(vertices, children, rows, columns)`.

        A shared level has one vertex and one child, with the mean of its N masks. Those of a
        `first_layer` come first.
        """
        return self.draw(key, self.branching, self.first_layer and self.first_layer.copies)

    def draw(self, key: PRNGKeyArray, branching: Sequence[Any], copies: Any) -> list[Array]:
        """`masks`. A shared tree's shapes do not depend on these counts, so they may be traced."""
        dtype, key = self.network.matrices[0].dtype, fast_key(key)
        keep_prob, masks = probability(self.filter.keep_prob, dtype), []

        def shape(index: int) -> tuple[int, int]:
            rows, columns = self.network.matrices[index].shape
            return 1 if self.filter.on_units else rows, columns

        if self.first_layer:
            leaves = 1 if self.shared else self.leaves
            masks.append(
                self.first_layer.draw(
                    jax.random.fold_in(key, 0), self.filter, copies, (leaves, *shape(0)), dtype
                )
            )
        shapes = [
            (*((1, 1) if self.shared else (edges // count, count)), *shape(index))
            for index, count, edges in zip(self._levels, self.branching, self._edges(), strict=True)
        ]
        # One draw for all levels, since each binomial sampler takes seconds to compile.
        sizes = np.array([math.prod(each) for each in shapes], int)
        trials = jnp.repeat(jnp.array(branching, dtype), sizes) if self.shared else 1
        kept = binomial_share(jax.random.fold_in(key, 1), trials, keep_prob, (int(sizes.sum()),))
        levels = jnp.split(kept / keep_prob, np.cumsum(sizes))
        return masks + [level.reshape(each) for level, each in zip(levels, shapes, strict=False)]

    def _upwards(self, products: Array | None, masks: list[Array], x: Any) -> Array:
        """From the first layer's `products` at the leaves, or else from the plain lower levels."""
        network = self.network
        if products is None:
            signals = network(x, self._levels.start)[None]
        else:
            signals = jax.vmap(functools.partial(network.activate, 0))(products)
        for index, mask in zip(self._levels, masks, strict=True):
            vertices, children = mask.shape[:2]
            below = jnp.broadcast_to(signals, (vertices * children, signals.shape[1]))
            below = below.reshape(vertices, children, -1)
            products = jnp.einsum("vcoi,vci->vo", network.matrices[index][None, None] * mask, below)
            signals = jax.vmap(functools.partial(network.activate, index))(products / children)
        return signals[0]

    @compiled
    def under(self, masks: list[Array], x: Any) -> Array:
        """The output for a draw of `masks`."""
        if (first := self.first_layer) is None:
            return self._upwards(None, masks, x)
        matrix, x = self.network.matrices[0], self.network.as_input(x)
        return self._upwards(
            jax.vmap(lambda own: first.product(matrix, own, x))(masks[0]), masks[1:], x
        )

    @compiled
    def __call__(self, key: PRNGKeyArray, x: Any) -> Array:
        return self.under(self.masks(key), x)

    @compiled
    def replaced(self, x: Any) -> Array:
        matrix, first = self.network.matrices[0], self.first_layer
        products = None if first is None else first.replaced(matrix, self.network.as_input(x))[None]
        return self._upwards(products, [jnp.ones((1,) * 4, matrix.dtype) for _ in self._levels], x)

    def target(self, x: Any) -> Array:
        return self.network(x)
