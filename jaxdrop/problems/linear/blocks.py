"""The Hessian of a linear network in the weights after its first matrix, in closed form.

Let z be the activations at some depth, and t the outputs with a last 1. The risk is
`z'Mz - 2 z'Nt` plus terms without z. The *form* `[M, -N]` depends on the later weights alone, and
the *moments* `E[z (z, t)']` on the earlier ones. A block between two layers is therefore the
derivative of the form times the moments. Autodiff takes five times as long, as it cannot know that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrop.problems.linear.layers import Noise, parts

Targets = Float[Array, "targets targets"]


class Blocks(NamedTuple):
    """The form at some depth, its derivative in each later weight, and the Hessian in those."""

    form: Float[Array, "f columns"]
    changes: Float[Array, "later f columns"]
    hessian: Float[Array, "later later"]

    def extended(self, before: Any, changes: Array, own: Array, cross: Array) -> "Blocks":
        """With more weights in front. The linear map `before` takes a form back past them."""
        return Blocks(
            before(self.form),
            jnp.concatenate([changes, jax.vmap(before)(self.changes)]),
            jnp.block([[own, cross.T], [cross, self.hessian]]),
        )


class _Bias(NamedTuple):
    bias: Float[Array, " f"]

    def moments_after(self, moments: Array, targets: Targets) -> Array:
        shifted = jnp.concatenate([moments[:, -1] + self.bias * targets[-1, -1], targets[-1]])
        shifts = jnp.pad(self.bias, (0, len(targets)))
        return moments + jnp.outer(self.bias, shifted) + jnp.outer(moments[:, -1], shifts)

    def blocks_before(self, after: Blocks, moments: Array, targets: Targets) -> Blocks:
        width, columns = moments.shape
        m, last = after.form[:, :width], jnp.eye(columns, dtype=moments.dtype)[-1]
        means = jnp.concatenate([moments[:, -1] + self.bias * targets[-1, -1], targets[-1]])
        return after.extended(
            lambda form: form + jnp.outer(form[:, :width] @ self.bias, last),
            m[:, :, None] * last[None, None],
            2 * targets[-1, -1] * m,
            2 * after.changes @ means,
        )


class _Matrix(NamedTuple):
    matrix: Float[Array, "out inputs"]
    noise: Noise
    decay: Float[Array, ""]

    def _masks(self, columns: int) -> tuple[Float[Array, " inputs"], Array]:
        """Their mean on each input, and the factor that their spread puts on moments and forms."""
        inputs = self.matrix.shape[1]
        spread = jnp.pad(self.noise.covariance(inputs), ((0, 0), (0, columns - inputs)))
        return jnp.broadcast_to(self.noise.mean, inputs), 1 + spread

    def moments_after(self, moments: Array, targets: Targets) -> Array:
        mean, factor = self._masks(moments.shape[1])
        matrix, moments = self.matrix * mean[None], moments * factor
        second, cross = jnp.split(matrix @ moments, [len(mean)], axis=1)
        noise = self.noise.entries * (matrix**2 @ jnp.diagonal(moments))
        return jnp.concatenate([second @ matrix.T + jnp.diag(noise), cross], axis=1)

    def blocks_before(self, after: Blocks, moments: Array, targets: Targets) -> Blocks:
        (out, inputs), entries = self.matrix.shape, self.noise.entries
        mean, factor = self._masks(moments.shape[1])
        matrix, axes = self.matrix * mean[None], jnp.eye(inputs, factor.shape[1], dtype=mean.dtype)
        second, cross = jnp.split(moments * factor * mean[:, None], [inputs], axis=1)
        m, powers = after.form[:, :out], jnp.diagonal(second) * mean

        def on_inputs(form: Array) -> Array:
            return jnp.concatenate([form[:, :out] @ matrix, form[:, out:]], axis=1)

        def before(form: Array) -> Array:
            noise = entries * (jnp.diagonal(form) @ matrix**2)
            return (matrix.T @ on_inputs(form) + noise[:, None] * axes) * factor

        # The entry (i, j) changes row j and column j of the form.
        pulled, noisy = on_inputs(after.form), entries * jnp.diagonal(m)[:, None]
        row = pulled[:, None] + (2 * noisy * matrix)[:, :, None] * axes[None]
        changes = row[:, :, None] * axes[None, :, :inputs, None]
        changes += pulled[:, None, :inputs, None] * axes[None, :, None]
        changes *= mean[None, :, None, None] * factor[None, None]

        own = jnp.kron(m, second * mean[None]) + jnp.diag(
            (noisy * powers[None]).ravel() + self.decay
        )
        between = after.changes @ jnp.concatenate([matrix @ second.T, cross.T])
        diagonals = jnp.diagonal(after.changes, axis1=1, axis2=2)
        between += entries * diagonals[:, :, None] * (self.matrix * powers[None])[None]
        return after.extended(
            before,
            changes.reshape(out * inputs, *moments.shape),
            2 * own,
            2 * between.reshape(len(between), out * inputs),
        )


def blocks_after_first(
    w: Sequence[Any],
    noises: Sequence[Noise],
    decay: Array,
    moments: Float[Array, "f columns"],
    targets: Targets,
) -> Blocks:
    """`moments` are those just after the first matrix, and `noises` those of the later layers."""
    maps: list[_Bias | _Matrix] = []
    for (matrix, bias), noise in zip(map(parts, w), [None, *noises], strict=True):
        maps += [] if noise is None else [_Matrix(matrix, noise, decay)]
        maps += [] if bias is None else [_Bias(bias)]
    seen = [moments]
    for each in maps:
        seen.append(each.moments_after(seen[-1], targets))

    identity = jnp.eye(len(targets) - 1, len(targets), dtype=moments.dtype)
    form = jnp.concatenate([identity[:, :-1], -identity], axis=1)
    blocks = Blocks(form, form[None][:0], form[:0, :0])
    for each, moments in reversed(list(zip(maps, seen[:-1], strict=True))):
        blocks = each.blocks_before(blocks, moments, targets)
    return blocks
