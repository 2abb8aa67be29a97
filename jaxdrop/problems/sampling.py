"""How masks are drawn for a mean: in lattices, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int32, PRNGKeyArray

from jaxdrop.numerics import chunks, trees
from jaxdrop.numerics.averages import Average, accumulate
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.derivatives import constant
from jaxdrop.numerics.lattice import Lattice, fast_key, lattice_sizes
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.problems.masked import MaskedLoss

DEFAULT_SAMPLES = 4096
# The default cap when a precision is asked for, and the most that can be counted.
_PRECISION_SAMPLES, _MOST_SAMPLES = 2**24, 2**30

# From a noisy risk, as a function of the parameters, to what is wanted of it there.
Quantity = Callable[[Callable[[Any], Array], Any], Any]


class Estimate(Result):
    """A Monte Carlo mean.

    Attributes:
        value: a scalar, or a pytree like the trainable part of the weights.
        standard_error: one for each entry. `value +/- 1.96 standard_error` is a 95% interval.
        samples: how many masks were drawn: the number asked for, rounded up to whole lattices.
    """

    value: Any
    standard_error: Any
    samples: Int32[Array, ""]

    @property
    def error(self) -> Any:
        """The standard error, under the name that every result has for its error."""
        return self.standard_error

    def detail(self) -> str:
        error = optax.tree.norm(self.standard_error)
        short = self.status == int(Status.TOO_FEW_SAMPLES)
        return f"standard error {error:.2g} after {self.samples:,} samples" if short else ""


def as_estimate(found: Average, points: int, too_few: Any = False, widening: Any = 1) -> Estimate:
    """Of replicates that each stand for this many `points`. Its error includes rounding."""
    fixed = constant(found)
    # A few roundings in each loss, and a random walk of them in the running mean.
    share = trees.epsilon(fixed.mean) * (2 + jnp.sqrt(found.replicates.astype(jnp.float32)) / 4)
    error = jax.tree.map(
        lambda error, mean: jnp.hypot(
            jnp.asarray(widening, mean.dtype) * error, share.astype(mean.dtype) * mean
        ),
        fixed.standard_error(),
        fixed.mean,
    )
    status = first_status(
        (~trees.all_finite(fixed.mean), Status.INVALID_INPUT), (too_few, Status.TOO_FEW_SAMPLES)
    )
    value = nan_if_failed(status, found.mean)
    return Estimate(value, error, found.replicates * points, status=status)


class Lattices(NamedTuple):
    """`number` lattices of `points` masks, `at_once` to a chunk.

    `draw(index)` is one's shared words, and `losses(w, index)` its losses, with these or without.
    """

    number: int
    points: int
    at_once: int
    draw: Callable[[Array], Lattice | None]
    losses: Callable[..., Array]

    def risk(self, *arguments: Any) -> Array:
        """Their mean: an unbiased estimate."""
        return jnp.mean(self.losses(*arguments))


class Sampling(eqx.Module):
    """How many masks to draw, and how."""

    samples: int = eqx.field(static=True)
    precision: Any = None
    chunk_size: int | None = eqx.field(static=True, default=None)
    stratify: bool = eqx.field(static=True, default=True)

    def lattices(self, key: PRNGKeyArray, masked: MaskedLoss) -> Lattices:
        """One round. Lattice i is keyed by i alone, so chunks change only the order of a sum."""
        first = self.samples if self.precision is None else min(self.samples, DEFAULT_SAMPLES)
        number, points = lattice_sizes(first) if self.stratify else (first, 1)
        key, masked = fast_key(key), masked.for_sampling(key)
        at_once, chunk = masked.chunk_sizes.at_once(points, self.chunk_size)

        def draw(index: Array) -> Lattice | None:
            return masked.lattice(jax.random.fold_in(key, index), points)

        def losses(w: Any, index: Array, drawn: Lattice | None = None) -> Array:
            own, shared = jax.random.fold_in(key, index), drawn or draw(index)
            sample = functools.partial(masked.sample, w, own, shared, points)
            indices = jnp.arange(points, dtype=jnp.int32)
            return chunks.map_over(sample, indices, chunk, checkpoint=True)

        return Lattices(number, points, at_once, draw, losses)

    def estimate(
        self, key: PRNGKeyArray, masked: MaskedLoss, w: Any, quantity: Quantity
    ) -> Estimate:
        """One round, with no check for rare masks."""
        lattices, (state, rest) = self.lattices(key, masked), masked.network.partition(w)

        def replicate(index: Array) -> Any:
            return quantity(lambda state: lattices.risk(eqx.combine(state, rest), index), state)

        found = accumulate(replicate, lattices.number, lattices.at_once, Average.empty)
        return as_estimate(found, lattices.points)


def as_samples(samples: Any) -> int:
    return as_count("samples", samples, least=2, most=_MOST_SAMPLES)


def as_sampling(samples: Any, precision: Any, chunk_size: Any, stratify: bool) -> Sampling:
    if samples is None:
        samples = DEFAULT_SAMPLES if precision is None else _PRECISION_SAMPLES
    return Sampling(
        as_samples(samples),
        None if precision is None else as_scalar("precision", precision),
        None if chunk_size is None else as_count("chunk_size", chunk_size),
        bool(stratify),
    )
