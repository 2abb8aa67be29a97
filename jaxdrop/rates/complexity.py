"""What Senén Cerdà (2023), chapter 2, gives for stochastic training on any network."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.filters.bernoulli import probability
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed


class SampleComplexity(Result):
    """Bounds on the least `E |grad D|^2` over a run. One whose condition fails is infinite.

    Attributes:
        constant_step: (2.20), with the best constant step. It needs `p > 2 M l / (N S^2 T)`.
        decaying_step: (2.21), with the steps `1 / (l sqrt t)`. It needs `T >= 4`.
    """

    constant_step: Float[Array, ""]
    decaying_step: Float[Array, ""]


def _sample_complexity(keep_prob: Any, *constants: Any) -> SampleComplexity:
    given = jnp.stack([jnp.asarray(x, float) for x in constants])
    steps, weights, loss, gradient, smoothness, radius = given
    keep_prob, reach = probability(keep_prob, given.dtype), smoothness * radius
    from_masks = gradient**2 + 1.5 * weights**2 * (reach**2 + 2 * reach)
    variance = weights * keep_prob * (gradient**2 + (1 - keep_prob) * from_masks)
    constant = 4 * jnp.sqrt(variance * loss * smoothness / steps)
    decaying = 4 * (loss * smoothness**2 + variance * jnp.log(steps)) / jnp.sqrt(steps)
    long_enough = keep_prob > 2 * loss * smoothness / (weights * gradient**2 * steps)
    bounds = jnp.where(long_enough, constant, jnp.inf), jnp.where(steps >= 4, decaying, jnp.inf)
    status = first_status((~(jnp.all(given > 0) & (keep_prob > 0)), Status.INVALID_INPUT))
    return SampleComplexity(*nan_if_failed(status, bounds), status=status)


def sample_complexity(
    *,
    keep_prob: ArrayLike,
    steps: ArrayLike,
    weights: ArrayLike,
    loss_bound: ArrayLike,
    gradient_bound: ArrayLike,
    smoothness: ArrayLike,
    radius: ArrayLike,
) -> SampleComplexity:
    """How small SGD with masks of zeros and ones must make the gradient in T `steps`.

        4 sqrt(p Q M l N / T)   and   (4 M l^2 + 4 N p Q log T) / sqrt T,
        Q = S^2 + (1 - p) (S^2 + 1.5 N^2 (l^2 R^2 + 2 l R))

    Args:
        weights: their number N.
        loss_bound, gradient_bound, smoothness: M, S and the gradient's Lipschitz constant l.
        radius: R, a bound on the weights' norm.

    >>> bounds = jd.sample_complexity(keep_prob=1, steps=1600, weights=1, loss_bound=1,
    ...                               gradient_bound=1, smoothness=1, radius=1)
    >>> print(f"{bounds.constant_step:.2f}")
    0.10
    """
    constants = {
        "steps": steps,
        "weights": weights,
        "loss_bound": loss_bound,
        "gradient_bound": gradient_bound,
        "smoothness": smoothness,
        "radius": radius,
    }
    keep_prob = as_scalar("keep_prob", keep_prob, 0, 1, "(]")
    return call(_sample_complexity, keep_prob, *(as_scalar(*pair) for pair in constants.items()))


def _edge_update_probability(keep_prob: Any, width: int, layers: int) -> Float[Array, " matrices"]:
    keep_prob = probability(keep_prob, float)
    alive = -jnp.expm1(width * jnp.log1p(-keep_prob))
    outer = keep_prob * alive ** (layers - 1)
    return jnp.full(layers + 1, keep_prob**2 * alive ** (layers - 2)).at[::layers].set(outer)


def edge_update_probability(
    *, keep_prob: ArrayLike, width: int, hidden_layers: int
) -> Float[Array, " matrices"]:
    """For each matrix, the chance that a step of unit dropout updates a given one of its edges.

    With K hidden layers and `r = 1 - (1 - p)^width`, it is `p r^(K-1)` in the first and the last
    and `p^2 r^(K-2)` between. This is exact without biases, if the activation of zero is zero.

    >>> print(jd.edge_update_probability(keep_prob=0.5, width=1, hidden_layers=3))
    [0.125 0.125 0.125 0.125]
    """
    keep_prob = as_scalar("keep_prob", keep_prob, 0, 1, "(]")
    sizes = as_count("width", width), as_count("hidden_layers", hidden_layers)
    return call(_edge_update_probability, keep_prob, *sizes)
