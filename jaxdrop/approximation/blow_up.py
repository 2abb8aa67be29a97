"""Sums of masked copies of a network whose mean is exactly that network."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.approximation.audit import as_inputs, over_outputs
from jaxdrop.approximation.coefficients import (
    MAX_BLOCKS,
    along_bits,
    check_blocks,
    independent_coefficients,
    subset_bits,
)
from jaxdrop.approximation.models import EVALUATIONS_AT_ONCE, AbstractRandomModel, DropoutModel
from jaxdrop.approximation.perceptron import Perceptron, as_perceptron
from jaxdrop.filters.bernoulli import probability
from jaxdrop.numerics import chunks
from jaxdrop.numerics.calls import call, compiled
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.lattice import binomial_share, fast_key

_MAX_EVALUATIONS = 2**30


def _check_evaluations(count: int) -> None:
    if count > _MAX_EVALUATIONS:
        raise ValueError(
            f"an output takes {count:,} evaluations; the limit is {_MAX_EVALUATIONS:,}"
        )


class BlowUp(AbstractRandomModel):
    """`Y = mean over copies of sum_U a_U psi(1_U * f)`, with independent masks of zeros and ones.

    Each coin of the model's filter is a block, and `psi(m)` is the model under the mask m.

    Attributes:
        copies: M. The variance is V / M, and an output costs `M 2^r` evaluations.
        sample_subsets: draw one subset for each copy, in place of the sum over all. That has no
            limit on r, but a variance that grows with the square of `amplification`.

    >>> filter = jd.DropConnect(keep_prob=0.5)
    >>> model = DropoutModel(lambda w, x: jnp.tanh(w @ x), jnp.ones(2), filter)
    >>> mean, variance = BlowUp(model, copies=16).moments(jnp.ones(2))
    >>> print(jnp.isclose(mean, jnp.tanh(2.0)))
    True
    """

    model: DropoutModel
    copies: int = eqx.field(static=True)
    sample_subsets: bool = eqx.field(static=True)

    def __init__(self, model: Any, *, copies: Any = 1, sample_subsets: bool = False) -> None:
        if not isinstance(model, DropoutModel):
            raise ValueError(f"model must be a DropoutModel, not {type(model).__name__}")
        self.model, self.copies = model, as_count("copies", copies)
        self.sample_subsets = bool(sample_subsets)

    def _blocks(self, x: Any) -> tuple[Float[Array, " r"], Any]:
        """Their keep probabilities, and psi."""
        layout, filter = self.model.fitted(x).layout, self.model.filter

        def psi(mask: Array) -> Array:
            return self.model.under(filter.from_coins(mask.astype(layout.dtype), layout), x)

        return filter.keep_probs(layout), psi

    def _over_subsets(self, term: Any, keep_probs: Array, copies: int) -> Array:
        """The mean over copies of `sum_U a_U term(index, U)`."""
        check_blocks(blocks := len(keep_probs))
        _check_evaluations(count := copies << blocks)
        coefficients = independent_coefficients(keep_probs)

        def weighted(index: Array, _: None) -> Array:
            subset = index % 2**blocks
            output = term(index, subset_bits(subset, blocks))
            return coefficients[subset].astype(output.dtype) * output

        return chunks.sum_over(weighted, count, EVALUATIONS_AT_ONCE) / copies

    @compiled
    def amplification(self, x: Any) -> Float[Array, ""]:
        """`A = sum |a_U| = prod (2 - p_i)/p_i`. Only the shape of `x` matters."""
        return jnp.prod(2 / self._blocks(x)[0] - 1)

    @compiled
    def __call__(self, key: PRNGKeyArray, x: Any) -> Array:
        (keep_probs, psi), key = self._blocks(x), fast_key(key)

        def coins(index: Array, stream: int, chances: Array) -> Array:
            return jax.random.bernoulli(
                jax.random.fold_in(jax.random.fold_in(key, stream), index), chances
            )

        def term(index: Array, subset: Array) -> Array:
            return psi(subset & coins(index, 0, keep_probs))

        def signed(index: Array, _: None) -> Array:
            subset = coins(index, 1, 1 / (2 - keep_probs))
            output = term(index, subset)
            return jnp.where(jnp.sum(~subset) % 2 == 0, output, -output)

        if not self.sample_subsets:
            return self._over_subsets(term, keep_probs, self.copies)
        _check_evaluations(self.copies)
        total = chunks.sum_over(signed, self.copies, EVALUATIONS_AT_ONCE)
        return jnp.prod(2 / keep_probs - 1).astype(total.dtype) * total / self.copies

    @compiled
    def replaced(self, x: Any) -> Array:
        keep_probs, psi = self._blocks(x)
        return self._over_subsets(
            lambda _, subset: psi(jnp.where(subset, keep_probs, 0)), keep_probs, 1
        )

    def target(self, x: Any) -> Array:
        return self.model.target(x)

    @compiled
    def moments(self, x: Any) -> tuple[Array, Array] | None:
        keep_probs, psi = self._blocks(x)
        if (blocks := len(keep_probs)) > MAX_BLOCKS and self.sample_subsets:
            return None
        check_blocks(blocks)
        masks = jnp.arange(2**blocks, dtype=jnp.int32)
        table = chunks.map_over(
            lambda mask: psi(subset_bits(mask, blocks)), masks, EVALUATIONS_AT_ONCE
        )
        keep_probs = keep_probs.astype(table.dtype)

        def averaged(block: int, without: Array, within: Array) -> tuple[Array, Array]:
            """By the law of total variance, on pairs of a mean and a variance."""
            chance, gap = keep_probs[block], within[..., 0] - without[..., 0]
            mixed = without + chance * (within - without)
            return without, mixed.at[..., 1].add(chance * (1 - chance) * gap**2)

        pairs = along_bits(jnp.stack([table, jnp.zeros_like(table)], axis=-1), averaged)
        means, variances = pairs[..., 0], pairs[..., 1]
        coefficients = independent_coefficients(keep_probs)
        mean, sizes = jnp.tensordot(coefficients, means, 1), jnp.abs(coefficients)
        if self.sample_subsets:
            variance = jnp.sum(sizes) * jnp.tensordot(sizes, variances + means**2, 1) - mean**2
        else:
            variance = jnp.tensordot(sizes**2, variances, 1)
        return mean, variance / self.copies

    def cost(self, x: Any) -> int:
        return EVALUATIONS_AT_ONCE * self.model.cost(x)


class UnitBlowUp(AbstractRandomModel):
    """For one hidden layer and a linear output, the same at linear cost: each unit is mended alone.

        sum_j c_j [s(f_j w_j x + b_j)/p - s(b_j) (1 - p)/p]

    Attributes:
        network: a `Perceptron`, or a model that converts to one.
        copies: how many independent copies are averaged.

    >>> from jaxdrop.approximation import Perceptron
    >>> network = Perceptron([jnp.ones((3, 2)), jnp.ones((1, 3))], jnp.tanh)
    >>> UnitBlowUp(network, keep_prob=0.5, copies=100)(key, jnp.ones(2)).shape
    (1,)
    """

    network: Perceptron
    keep_prob: Array | np.ndarray
    copies: int = eqx.field(static=True)

    def __init__(self, network: Any, *, keep_prob: ArrayLike, copies: Any = 1) -> None:
        self.network = as_perceptron(network)
        if len(self.network.matrices) != 2 or self.network.activations[1]:
            raise ValueError("this form needs one hidden layer and a linear output; use BlowUp")
        self.keep_prob = as_scalar("keep_prob", keep_prob, 0, 1, "(]")
        self.copies = as_count("copies", copies)

    def _parts(self, x: Any) -> tuple[Array, Array, Array]:
        """The keep probability, a dropped unit's activation, and what keeping it adds."""
        dropped = self.network.layer(0, 0 * x)
        return (
            probability(self.keep_prob, dropped.dtype),
            dropped,
            self.network.layer(0, x) - dropped,
        )

    @compiled
    def __call__(self, key: PRNGKeyArray, x: Any) -> Array:
        keep_prob, dropped, gain = self._parts(x)
        kept = binomial_share(key, self.copies, keep_prob, gain.shape)
        return self.network.layer(1, dropped + kept / keep_prob * gain)

    @compiled
    def replaced(self, x: Any) -> Array:
        keep_prob, dropped, _ = self._parts(x)
        gain = self.network.layer(0, keep_prob * x) - dropped
        return self.network.layer(1, dropped + gain / keep_prob)

    def target(self, x: Any) -> Array:
        return self.network(x)

    @compiled
    def moments(self, x: Any) -> tuple[Array, Array]:
        keep_prob, _, gain = self._parts(x)
        spread = (1 - keep_prob) / keep_prob / self.copies
        return self.network(x), spread * self.network.matrices[1] ** 2 @ gain**2


def _copies_needed(model: Any, inputs: Array, tolerance: Any, failure_prob: Any) -> Array:
    moments = chunks.map_over(model.moments, inputs, 8)
    if moments is None:
        raise ValueError(f"the variance is exact up to {MAX_BLOCKS} blocks; audit estimates it")
    variance = model.copies * jnp.max(over_outputs(moments[1]))
    return jnp.maximum(
        jnp.ceil(variance / jnp.asarray(failure_prob * tolerance**2, variance.dtype)), 1
    )


def copies_needed(
    model: BlowUp | UnitBlowUp, inputs: Any, *, tolerance: ArrayLike, failure_prob: ArrayLike
) -> Float[Array, ""]:
    """Chebyshev's `M = V / (failure_prob tolerance^2)`, which holds at each input taken alone.

    It is a whole number in a float, since it can be past any integer type.

    >>> from jaxdrop.approximation import Perceptron
    >>> model = UnitBlowUp(Perceptron([jnp.ones((1, 1))] * 2, jax.nn.relu), keep_prob=0.5)
    >>> print(copies_needed(model, [[1.0], [2.0]], tolerance=0.5, failure_prob=0.25))
    64.0
    """
    limits = as_scalar("tolerance", tolerance), as_scalar("failure_prob", failure_prob, 0, 1)
    return call(_copies_needed, model, as_inputs(model, inputs), *limits)
