"""A unit for each weight, so that no judgement depends on the units of a column of the data.

With `scales` s, a displacement v has the length `|s v|` and a gradient g the length `|g / s|`.
The Hessian becomes `H / (s s')`, whose rows have lengths near 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrop.numerics import trees
from jaxdrop.problems.curvature.products import Operator, Vector, hessian_times

_PROBES = 4
# Each pass halves the decades by which a row is off, so these cover any finite Hessian.
_MOST_PASSES = 12
# A scale only has to be right to about a decade.
_BALANCED = 16
# In units of epsilon: a move that rounding could have made, yet that changes every digit's fate.
_JITTER = 64
# Up to this spread one scale serves all weights, which spares the eigensolvers most of their work.
_UNIFORM_SPREAD = 1e3
_POWER_STEPS = 6


class Scaling(NamedTuple):
    """The `scales`, and the weights that are `idle`: no product has a part along them."""

    scales: Vector
    idle: Bool[Array, " n"]


def spread(scales: Vector) -> Float[Array, ""]:
    """The ratio of the largest curvature of a single weight to the smallest."""
    return (jnp.max(scales) / jnp.min(scales)) ** 2


def _is_origin(point: Vector) -> Bool[Array, ""]:
    return jnp.linalg.norm(point) <= trees.epsilon(point) ** 0.5


def scaled_length(scales: Vector, point: Vector) -> Float[Array, ""]:
    """`|scales point|`. The origin has no length of its own, so there it is that of a unit move."""
    return jnp.where(_is_origin(point), jnp.min(scales), 0) + jnp.linalg.norm(scales * point)


def filled(scales: Vector, idle: Bool[Array, " n"]) -> Vector:
    """`scales`, with the least of the others for the weights that have none."""
    return jnp.where(
        idle, jnp.where(idle.all(), 1, jnp.min(scales, where=~idle, initial=jnp.inf)), scales
    )


def equilibrate(gradient: Operator, point: Vector) -> Scaling:
    """Ruiz's iteration, with the rows' lengths estimated from a few products.

    No row is scaled up further than its own rounding error allows, or a weight that hardly
    matters would turn noise into an eigenvalue.
    """
    generic, jitter = trees.generic_like(point), _JITTER * trees.epsilon(point)
    probes = trees.generic_rows(generic, _PROBES)

    # A typical scaled weight. It is not taken from the scales, or they would feed their own floor.
    weights = jnp.where(_is_origin(point), 1, point) * generic
    typical = jnp.sqrt(jnp.mean(jnp.abs(weights * hessian_times(gradient, point, weights))))

    def row_lengths(scales: Vector) -> Vector:
        step = jitter * typical * generic / scales

        def images(nearby: Vector) -> Float[Array, "probes n"]:
            return jax.vmap(lambda v: hessian_times(gradient, nearby, v / scales) / scales)(probes)

        # Beside the point and the lesser of two changes, since the jump at a kink is no rounding.
        offsets = jnp.outer(jnp.arange(1, 4, dtype=point.dtype), step)
        found = jax.lax.map(images, point[None] + offsets)
        changes = jnp.max(jnp.abs(jnp.diff(found, axis=0)), axis=1)
        return jnp.maximum(jnp.max(jnp.abs(found[0]), axis=0), jnp.min(changes, axis=0) / jitter)

    def unbalanced(carry: tuple[Vector, Vector, Array]) -> Bool[Array, ""]:
        _, lengths, passes = carry
        off = (lengths > _BALANCED) | ((lengths > 0) & (lengths < 1 / _BALANCED))
        return off.any() & (passes < _MOST_PASSES)

    def balance(carry: tuple[Vector, Vector, Array]) -> tuple[Vector, Vector, Array]:
        scales, _, passes = carry
        lengths = row_lengths(scales)
        return filled(scales * jnp.sqrt(lengths), lengths == 0), lengths, passes + 1

    start = jnp.ones_like(point), jnp.full_like(point, jnp.inf), jnp.int32(0)
    scales, lengths, _ = jax.lax.while_loop(unbalanced, balance, start)
    return Scaling(scales, lengths == 0)


def normalised(gradient: Operator, point: Vector, scales: Vector) -> Vector:
    """`scales`, in one unit if they are close, and such that the Hessian's norm is about 1."""
    scales = jnp.where(spread(scales) <= _UNIFORM_SPREAD, jnp.max(scales), scales)

    def power(_: Array, vector: Vector) -> Vector:
        return hessian_times(gradient, point, vector / jnp.linalg.norm(vector) / scales) / scales

    norm = jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, power, trees.generic_like(point)))
    return scales * jnp.where(norm > 0, jnp.sqrt(norm), 1)
