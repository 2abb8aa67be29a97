"""The principal axes of the inputs, as the first matrix sees them through its masks."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrop.filters.interface import Moments
from jaxdrop.numerics import linalg, trees
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.linear.layers import Noise


class Axes(NamedTuple):
    """With x the masked inputs, t the outputs and a last 1, and V the `rotation`:

    Attributes:
        variances: the diagonal that `V' E[x x'] V` is. Exactly 0 for an axis without data.
        cross: `E[t x'] V`.
        targets: `E[t t']`.
        constant: the share of the constant 1, in square, that the inputs cannot express.
        resolved: whether the dtype can tell which axes have data.
    """

    rotation: Float[Array, "inputs inputs"]
    variances: Float[Array, " inputs"]
    cross: Float[Array, "targets inputs"]
    targets: Float[Array, "targets targets"]
    constant: Float[Array, ""]
    resolved: Bool[Array, ""]


def can_rotate(masks: list[Moments], depth: int) -> bool:
    """Whether the first layer's masks act through the inputs' second moments alone.

    Masks on its entries do not, unless it is also the last layer.
    """
    on_entries = any(group[0].axis is None for group, _, _ in masks)
    return (depth == 1 or not on_entries) and all(spread.ndim < 2 for _, _, spread in masks)


def principal_axes(
    x: Float[Array, "rows inputs"], targets: Float[Array, "rows targets"], noise: Noise
) -> Axes:
    """The rows may be samples or any rotation of them. The last column of `targets` is the 1."""
    inputs, moments = x.shape[1], targets.T @ targets
    x = x * jnp.broadcast_to(noise.mean, inputs)[None]
    sizes = linalg.column_norms(x)
    spread = (1 + noise.units) * (1 + noise.entries) - 1
    x = jnp.concatenate([x, jnp.diag(jnp.sqrt(spread) * sizes)])
    targets = jnp.pad(targets, ((0, inputs), (0, 0)))

    # The rank is judged in each column's own units, and the variances are found in the data's.
    units = jnp.where(sizes == 0, 1, sizes)
    left, singular, right = jnp.linalg.svd(x / units[None], full_matrices=False)
    level = linalg.tie_tolerance(x) * singular[0]
    kept = singular > level
    roots, rotation = linalg.graded_svd(jnp.where(kept, singular, 0)[:, None] * right * sizes[None])
    unexplained = targets[:, -1] - left @ jnp.where(kept, targets[:, -1] @ left, 0)

    dependent = jnp.sum(kept) < jnp.sum(sizes > 0)
    turn = trees.epsilon(x) * jnp.max(sizes) / jnp.min(sizes, where=sizes > 0, initial=jnp.inf)
    unsure = dependent & ((turn > 1e-3) | (not tolerances(x).tells_zeros))
    return Axes(
        rotation,
        jnp.where(kept, roots**2, 0),
        jnp.where(kept[None], targets.T @ (x @ rotation), 0),
        moments,
        unexplained @ unexplained,
        ~unsure & ~jnp.any(kept & (singular < 1e3 * level)),
    )
