"""How noise balances the hidden units, which the gradient flow leaves as they start.

Multiply a unit's outgoing weights u by `e^t`, and divide its incoming ones v by it. No draw's loss
changes, but its gradients are divided and multiplied in turn. A step adds
`step^2 (|gradient in u|^2 - |gradient in v|^2)` to the imbalance `|u|^2 - |v|^2`, so t moves to
where the two have equal means. A penalty on the weights pulls on t as well.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.numerics import models, trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_scalar
from jaxdrop.numerics.derivatives import without_derivative
from jaxdrop.numerics.linalg import divide_or_zero
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed, worst_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.coordinates import Span
from jaxdrop.problems.interface import AbstractProblem, checked
from jaxdrop.problems.masked import MaskedLoss, as_batch_size
from jaxdrop.problems.sampling import DEFAULT_SAMPLES, Sampling, as_sampling
from jaxdrop.training.second_moments import TOP_TOLERANCE, is_sloped

# Each pass halves a unit's distance from its balance, in two layers; in more, it takes longer.
_PASSES = 100


class Balancing(Result):
    """The share `value` of its distance from balance that a hidden unit loses in each step.

    Attributes:
        error: the standard error of `value`, which is the mean over the units.
        rates: each unit's own, first layer first.
        weights: the weights rescaled to where a long run settles. Their rate is that run's.
    """

    value: Float[Array, ""]
    error: Float[Array, ""]
    rates: Float[Array, " units"]
    weights: Any


class _Units:
    """The hidden units of layers that feed one another, first layer first."""

    def __init__(self, masked: MaskedLoss, state: Any) -> None:
        self.layers = masked.layout.layers()
        self.state = state
        self.sizes = [masked.layout.size((after,)) for _, after in self.layers]

    def sums(self, tree: Any) -> Float[Array, "2 units"]:
        """Of the entries that enter each unit, and of those that leave it."""
        leaves = {leaf.name: leaf.value for leaf in models.leaves(tree)}

        def along(site: Any) -> Array:
            moved = jnp.moveaxis(leaves[site.leaf], site.axis, 0)
            return moved.reshape(len(moved), -1).sum(axis=1)

        sides = [jnp.stack([sum(map(along, into)), along(out)]) for into, out in self.layers]
        return jnp.concatenate(sides, axis=1)

    def exponents(self, log_scales: Float[Array, " units"]) -> Any:
        """The logarithm of the factor on each weight."""
        pieces = jnp.split(log_scales, list(itertools.accumulate(self.sizes))[:-1])

        def of(leaf: models.Leaf) -> Array:
            total = jnp.zeros_like(leaf.value)
            for (into, out), piece in zip(self.layers, pieces, strict=True):
                for site in (site for site in (*into, out) if site.leaf == leaf.name):
                    shape = [-1 if axis == site.axis else 1 for axis in range(total.ndim)]
                    total += (1 if site is out else -1) * piece.reshape(shape)
            return total

        return models.map_leaves(of, self.state)

    def rescaled(self, tree: Any, log_scales: Array, power: int = 1) -> Any:
        return jax.tree.map(lambda x, e: x * jnp.exp(power * e), tree, self.exponents(log_scales))


def _balancing_rate(
    problem: AbstractProblem,
    w: Any,
    step_size: Any,
    batch_size: int | None,
    sampling: Sampling,
) -> Balancing:
    problem, w = without_derivative((problem, w), "a balancing rate has no derivative")
    network, (coordinates, state) = problem.network(w), problem.coordinates(w, Span.ALL)
    masked = MaskedLoss(network.for_batches(batch_size), w, batch_size)
    units, step = _Units(masked, state), jnp.asarray(step_size, trees.dtype_of(w))

    def squares(loss: Callable[[Any], Array], state: Any) -> Any:
        each = jax.tree.map(jnp.square, jax.grad(loss)(state))
        return each, units.sums(each).sum(axis=0)

    noise = sampling.estimate(jax.random.key(0), masked, w, squares)
    # Without noise the draws show only what is left of the mean gradient, which moves nothing.
    left = 4 * optax.tree.norm(coordinates.gradient(state)) ** 2
    left += (tolerances(state).gradient * coordinates.units(state)[1]) ** 2
    noisy = optax.tree.scale(
        (optax.tree.sum(noise.value[0]) > left).astype(step.dtype), noise.value[0]
    )
    weighty = jax.tree.map(jnp.square, state)
    # Twice each weight's share of the penalty, if that is a sum of squares.
    slopes = jax.grad(lambda state: masked.penalty(coordinates.expand(state)) + 0 * step)(state)
    pulling = jax.tree.map(jnp.multiply, slopes, state)

    def forces(log_scales: Array) -> Float[Array, "2 units"]:
        """What a step adds to each unit's imbalance, and what it takes away."""
        pushed = step**2 * units.sums(units.rescaled(noisy, log_scales, -2))
        pulled = 2 * step * units.sums(units.rescaled(pulling, log_scales, 2))
        return pushed[::-1] + pulled

    def settle(_: Array, log_scales: Array) -> Array:
        growing, shrinking = forces(log_scales)
        # Half of the way to each unit's own balance, since its neighbours move too.
        ratio = jnp.where((growing > 0) & (shrinking > 0), growing / shrinking, 1)
        return log_scales + jnp.log(ratio) / 8

    log_scales = jax.lax.fori_loop(0, _PASSES, settle, jnp.zeros_like(noise.value[1]))
    sizes = units.sums(units.rescaled(weighty, log_scales, 2)).sum(axis=0)
    rates = divide_or_zero(forces(log_scales).sum(axis=0), sizes, sizes > 0)
    shares = divide_or_zero(noise.error[1], noise.value[1], noise.value[1] > 0)

    def unpenalised(state: Any) -> Array:
        return masked.unmasked(coordinates.expand(state), jnp.int32(0))

    probe = units.rescaled(state, trees.generic_like(log_scales) / 4)
    before, after = unpenalised(state), unpenalised(probe)
    own = first_status(
        (~(step > 0), Status.INVALID_INPUT),
        (is_sloped(coordinates, state), Status.NOT_A_MINIMIZER),
        (step * coordinates.top_curvature(state, TOP_TOLERANCE).value >= 2, Status.UNSTABLE_STEP),
        (
            jnp.abs(after - before) > trees.epsilon(step) ** 0.5 * (1 + before),
            Status.NOT_A_SYMMETRY,
        ),
    )
    status = worst_status(noise.status, own)
    figures = jnp.mean(rates), jnp.mean(rates * shares), rates, units.rescaled(state, log_scales)
    value, error, rates, settled = nan_if_failed(status, figures)
    return Balancing(value, error, rates, coordinates.expand(settled), status=status)


def balancing_rate(
    problem: AbstractProblem,
    w: Any,
    *,
    step_size: ArrayLike,
    batch_size: int | None = None,
    samples: int = DEFAULT_SAMPLES,
    throw: bool = True,
) -> Balancing:
    """How fast `dropout_sgd` balances the hidden units of the minimizer `w`, for each step.

    The flow keeps each unit's imbalance, so its rate describes a run for about `1 / value` steps.
    After that the rate is the one at `.weights`. The activations must be linear or like ReLU,
    and the step well under `stable_step`.

    Args:
        samples: how many masks and batches give the gradient's mean square. They are a fixed set,
            which serves as a rule of quadrature.

    >>> print(jd.balancing_rate(problem, w, step_size=0.02).value < 1e-3)
    True
    """
    w, step_size = checked(problem, w), as_scalar("step_size", step_size)
    settings = step_size, as_batch_size(batch_size), as_sampling(samples, None, None, False)
    return call(_balancing_rate, problem, w, *settings, throw=throw)
