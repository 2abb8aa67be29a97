"""The covariance of gradient noise, from mini-batches or from masks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdrop.diagnostics.lengthening import lengthening, mean_gaussian_norm
from jaxdrop.numerics import chunks, trees
from jaxdrop.numerics.calls import call, compiled
from jaxdrop.numerics.checks import as_count
from jaxdrop.numerics.linalg import divide_or_zero
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.problems.curvature.dense import DENSE_AT_MOST
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.masked import MaskedLoss
from jaxdrop.problems.network import Network
from jaxdrop.problems.sampling import Sampling, as_samples

# Gradients are held in blocks of at most this many bytes, and computed again when needed.
_BLOCK_BYTES = 2**27


class GradientNoise(Result):
    """`Sigma = mean (g_i - g)(g_i - g)'` over the examples, or over sampled masks.

    Attributes:
        gradient: g, the mean.
        variances: Sigma's eigenvalues, descending, with 0 for those at the level of rounding.
            There are as many as there are samples or weights, whichever is fewer.
        components: g in that eigenbasis.
        covariance: Sigma itself, on the flattened parameters, if it was asked for.
        population: the number of examples; `None` for masks.
    """

    gradient: Any
    variances: Float[Array, " k"]
    components: Float[Array, " k"]
    covariance: Float[Array, "n n"] | None
    population: int | None = eqx.field(static=True)

    @property
    def rank(self) -> Int32[Array, ""]:
        return jnp.sum(self.variances > 0, dtype=jnp.int32)

    @property
    def trace(self) -> Float[Array, ""]:
        """`E |e|^2`. This, and not the rank, sets the noise's norm."""
        return jnp.sum(self.variances)

    def for_batch(self, size: int, *, replace: bool = True) -> "GradientNoise":
        """The noise of a mean of B draws: `Sigma / B`, times `(D - B)/(D - 1)` if not `replace`."""
        factor = 1 / as_count("size", size)
        if not replace:
            if self.population is None or size > self.population:
                raise ValueError(
                    f"cannot draw {size} of {self.population} examples without replacement"
                )
            factor *= (self.population - size) / max(self.population - 1, 1)
        variances, covariance = optax.tree.scale(factor, (self.variances, self.covariance))
        return dataclasses.replace(self, variances=variances, covariance=covariance)

    def _ends(self) -> Float[Array, " 2"]:
        largest = self.variances[0]
        return jnp.stack([self.variances[jnp.maximum(self.rank - 1, 0)], largest])

    @compiled
    def squared_norm_bounds(self) -> Float[Array, " 2"]:
        """The rank times the least and the largest positive variance, around `trace`."""
        return self.rank.astype(self.variances.dtype) * self._ends()

    @compiled
    def norm_bounds(self) -> Float[Array, " 2"]:
        """Bounds on `E |e|`, if the noise is normal, as it is for large batches."""
        return mean_gaussian_norm(self.rank).astype(self.variances.dtype) * jnp.sqrt(self._ends())

    @compiled
    def norm_limit(self, failure_prob: Any) -> Float[Array, ""]:
        """A length that `|g + e|` exceeds with at most this chance, if the noise is normal."""
        typical = jnp.sqrt(optax.tree.vdot(self.gradient, self.gradient) + self.trace)
        return typical + jnp.sqrt(
            -2 * self.variances[0] * jnp.log(jnp.asarray(failure_prob, typical.dtype))
        )

    def lengthening(self) -> Float[Array, ""]:
        """`P(|g + e| >= |g|)`, if the noise is normal."""
        return call(lengthening, self.components, self.variances)


def _noise(
    loss: Callable[[Any, Array], Array],
    parts: tuple[Any, Any],
    count: int,
    population: int | None,
    whole: bool,
) -> GradientNoise:
    """`loss(weights, index)` is that of one example or mask, and `parts` a partition."""
    rest, (point, unravel) = parts[1], ravel_pytree(parts[0])
    by_weights = whole or len(point) <= count
    if (order := len(point) if by_weights else count) > DENSE_AT_MOST:
        raise ValueError(
            f"{count:,} gradients of {len(point):,} weights need a matrix of order {order:,}, and "
            f"the limit is {DENSE_AT_MOST:,}; use a subset, and do not ask for the covariance"
        )
    blocks, size = chunks.split(count, min(_BLOCK_BYTES // point.nbytes, 1024))
    gradient = jax.jit(jax.grad(lambda v, index: loss(eqx.combine(unravel(v), rest), index)))

    def block(number: Array, centre: Array) -> Float[Array, "size n"]:
        indices = number * size + jnp.arange(size, dtype=jnp.int32)
        rows = chunks.map_over(lambda i: gradient(point, jnp.minimum(i, count - 1)), indices, 16)
        return jnp.where((indices < count)[:, None], rows - centre[None], 0)

    def over_blocks(term: Callable[[Array], Array], zero: Array) -> Array:
        return (
            jax.lax.fori_loop(
                jnp.int32(0), jnp.int32(blocks), lambda i, total: total + term(i), zero
            )
            / count
        )

    mean = over_blocks(lambda i: jnp.sum(block(i, 0 * point), axis=0), 0 * point)
    if by_weights:
        matrix = over_blocks(
            lambda i: (rows := block(i, mean)).T @ rows, jnp.zeros((order, order), point.dtype)
        )
        along = mean
    else:

        def block_row(row: Array) -> tuple[Array, Array]:
            own = block(row, mean)
            lower = jax.lax.fori_loop(
                jnp.int32(0),
                row,
                lambda column, lower: lower.at[:, column].set(own @ block(column, mean).T),
                jnp.zeros((size, blocks, size), point.dtype).at[:, row].set(own @ own.T),
            )
            return lower, own @ mean

        lower, along = jax.lax.map(block_row, jnp.arange(blocks, dtype=jnp.int32))
        matrix, along = (
            lower.reshape(blocks * size, -1)[:count, :count] / count,
            along.ravel()[:count],
        )
    values, vectors = jnp.linalg.eigh(matrix, UPLO="L", symmetrize_input=False)
    rounding = trees.epsilon(point) * (
        (8 + order**0.5 / 4) * values[-1] + trees.epsilon(point) * 100 * mean @ mean
    )
    real = values > rounding
    components = along @ vectors
    if not by_weights:
        components = divide_or_zero(components, jnp.sqrt(count * jnp.abs(values)), real)
    status = first_status((~trees.all_finite((mean, values)), Status.INVALID_INPUT))
    found = (
        unravel(mean),
        jnp.where(real, values, 0)[::-1],
        components[::-1],
        matrix if whole else None,
    )
    return GradientNoise(*nan_if_failed(status, found), population, status=status)


def _example_noise(network: Network, w: Any, whole: bool) -> GradientNoise:
    masked = MaskedLoss(network, w)
    if masked.draws_its_own:
        raise ValueError("the model draws masks of its own; use evaluation mode, or mask_noise")
    return _noise(masked.unmasked, network.partition(w), masked.examples, masked.examples, whole)


def example_noise(
    loss: Any, weights: Any, data: Any, *, covariance: bool = False, throw: bool = True
) -> GradientNoise:
    """The noise of one random example's gradient of `loss(weights, example)`, exactly.

    With fewer examples than weights it works on their Gram matrix. The fewer may be up to 8,192.

    >>> noise = example_noise(jnp.dot, jnp.ones(2), jnp.array([[1.0, 0.0], [3.0, 0.0]]))
    >>> print(noise.rank, noise.trace, noise.for_batch(4).trace)
    1 1.0 0.25
    """
    if data is None:
        raise ValueError("example_noise needs data, with one row for each example")
    network = Network(loss, data, filter=None)
    return call(_example_noise, network, checked(network, weights), covariance, throw=throw)


def _mask_noise(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    samples: int,
    batch_size: int | None,
    whole: bool,
) -> GradientNoise:
    masked = MaskedLoss(problem.network(w), w, batch_size)
    draws = Sampling(samples, stratify=False).lattices(key, masked)
    return _noise(draws.risk, problem.partition(w), samples, None, whole)


def mask_noise(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w: Any,
    *,
    samples: int = 512,
    batch_size: int | None = None,
    covariance: bool = False,
    throw: bool = True,
) -> GradientNoise:
    """The noise of a step of `dropout_sgd`, from `samples` masks. The rank found is under that.

    Args:
        batch_size: add the noise of mini-batches. By default each mask sees all the examples.

    >>> print(mask_noise(key, problem, w).trace > 0)
    True
    """
    sizes = (
        as_samples(samples),
        None if batch_size is None else as_count("batch_size", batch_size),
    )
    return call(_mask_noise, key, problem, checked(problem, w), *sizes, covariance, throw=throw)
