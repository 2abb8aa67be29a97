"""The instability that a few examples cause on their own, as a rare feature does.

Random draws may miss such an example, and its direction may be among the slow modes that the second
moments leave out. So all examples are looked at. For a direction v and `k = v'Kv` of one draw,
`E[k^2] / E[k]` is a lower bound on rho. With `E|k|` below, it stays small along the minimizers,
where the mean is small only because signs cancel.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.numerics import chunks
from jaxdrop.numerics.linalg import divide_or_zero
from jaxdrop.problems.curvature.products import Operator, Vector, hessian_times

# The most curved examples that are followed, and the directions and masks that judge one.
_EXAMPLES, _PROBES, _MASKS = 4, 8, 4
# Modes down to this share of the stiffest are magnified in full, by this many conjugate gradients.
_SHIFT, _SOLVER_STEPS, _POWER_STEPS = 2e-3, 30, 3
_EXAMPLES_AT_ONCE = 2048


def outliers_rho(
    key: PRNGKeyArray,
    loss: Callable[[Array, Array, Array], Array],
    examples: int,
    batch_size: int,
    point: Vector,
    times: Operator,
    largest: Float[Array, ""],
) -> Float[Array, ""]:
    """`loss(point, key, index)` is one example's under one mask, and `times` the mean Hessian."""
    probe_key, mask_key = jax.random.split(key)
    masks = jax.random.split(mask_key, _MASKS)

    def curvatures(mask: Array, direction: Vector) -> Float[Array, " examples"]:
        def of(index: Array) -> Array:
            def slope(x: Vector) -> Array:
                return jax.jvp(lambda x: loss(x, mask, index), (x,), (direction,))[1]

            return jax.jvp(slope, (point,), (direction,))[1]

        return chunks.map_over(of, jnp.arange(examples, dtype=jnp.int32), _EXAMPLES_AT_ONCE)

    def on_probe(key: Array) -> Array:
        own, mask = jax.random.split(key)
        return curvatures(mask, jax.random.normal(own, point.shape, point.dtype))

    traces = jnp.abs(jax.lax.map(on_probe, jax.random.split(probe_key, _PROBES))).sum(axis=0)

    def quotient(index: Array) -> Float[Array, ""]:
        own = jax.grad(lambda x: jax.vmap(loss, (None, 0, None))(x, masks, index).sum())

        def magnified(_: Array, vector: Vector) -> Vector:
            """Towards where this example is the most curved against the mean of all."""
            image = hessian_times(own, point, vector)
            vector = cg(lambda v: times(v) / largest + _SHIFT * v, image, maxiter=_SOLVER_STEPS)[0]
            return divide_or_zero(vector, length := jnp.linalg.norm(vector), length > 0)

        start = jax.random.normal(probe_key, point.shape, point.dtype)
        direction = jax.lax.fori_loop(0, _POWER_STEPS, magnified, start)
        each = jax.lax.map(lambda mask: curvatures(mask, direction), masks)
        shared = jnp.mean(jnp.mean(each, axis=1) ** 2)
        square, size = shared + (jnp.mean(each**2) - shared) / batch_size, jnp.mean(jnp.abs(each))
        return divide_or_zero(square, size, size > 0)

    return jnp.max(jax.lax.map(quotient, jax.lax.top_k(traces, min(_EXAMPLES, examples))[1]))
