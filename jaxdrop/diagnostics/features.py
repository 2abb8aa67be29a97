"""The geometry of a network's outputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxdrop.diagnostics.families import AbstractFamily, as_family
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_callable, as_floats, finite, is_concrete
from jaxdrop.numerics.linalg import divide_or_zero, sqrt_or_zero
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)


class FeatureCurve(Result):
    """The output `c(t)` as one hidden unit moves by t, with its velocity v and acceleration a.

    Attributes:
        curvatures: `sqrt(|v|^2 |a|^2 - (v.a)^2) / |v|^3`, and 0 where the curve stands still.
        length: the integral of `|v|`.
        fisher_length: that of `sqrt(v' Hess Psi v)`, if a family was given.
        kinks: in how many steps between the times v jumps, as it does for a ReLU network.
    """

    points: Float[Array, "times outputs"]
    velocities: Float[Array, "times outputs"]
    accelerations: Float[Array, "times outputs"]
    curvatures: Float[Array, " times"]
    length: Float[Array, ""]
    fisher_length: Float[Array, ""] | None
    kinks: Int32[Array, ""]


def _feature_curve(
    rest: Any, activations: Array, unit: Any, times: Array, family: AbstractFamily | None
) -> FeatureCurve:
    times = times.astype(activations.dtype)
    axis = (
        (jnp.arange(activations.size, dtype=jnp.int32) == unit)
        .reshape(activations.shape)
        .astype(times.dtype)
    )

    def derivatives(time: Array) -> tuple[Array, Array, Array]:
        def moving(time: Array) -> tuple[Array, Array]:
            return jax.jvp(
                lambda t: rest(activations + t * axis).ravel(), (time,), (jnp.ones_like(time),)
            )

        (point, velocity), (_, acceleration) = jax.jvp(moving, (time,), (jnp.ones_like(time),))
        return point, velocity, acceleration

    points, velocities, accelerations = jax.vmap(derivatives)(times)
    speeds = jnp.linalg.norm(velocities, axis=1, keepdims=True)
    heading = divide_or_zero(velocities, speeds, speeds > 0)
    across = accelerations - jnp.sum(accelerations * heading, axis=1, keepdims=True) * heading
    curvatures = divide_or_zero(
        jnp.linalg.norm(across, axis=1), speeds[:, 0] ** 2, speeds[:, 0] > 0
    )

    # Gauss-Legendre on each step.
    half = jnp.diff(times)[:, None] / 2
    nodes = times[:-1, None] + half * jnp.asarray(1 + _NODES, times.dtype)[None]
    inside = jax.vmap(jax.vmap(derivatives))(nodes)
    weights = (half * jnp.asarray(_WEIGHTS, times.dtype)[None]).astype(points.dtype)

    def length(squared_speeds: Array) -> Array:
        return jnp.sum(jnp.abs(weights) * sqrt_or_zero(squared_speeds))

    fisher = None
    if family is not None:
        fisher = length(
            jnp.sum(inside[1] * jax.vmap(jax.vmap(family.fisher_times))(*inside[:2]), axis=-1)
        )
    # A kink is a change of velocity that the acceleration does not account for.
    jumps = jnp.diff(velocities, axis=0) - jnp.einsum("sn,sno->so", weights, inside[2])
    smooth = jnp.sum(jnp.abs(weights) * jnp.linalg.norm(inside[2], axis=-1), axis=1)
    allowed = smooth / 4 + trees.epsilon(points) ** 0.75 * jnp.max(speeds)
    kinks = jnp.sum(jnp.linalg.norm(jumps, axis=1) > allowed, dtype=jnp.int32)
    found = (
        points,
        velocities,
        accelerations,
        curvatures,
        length(jnp.sum(inside[1] ** 2, -1)),
        fisher,
    )
    status = first_status((~(trees.all_finite(found) & axis.any()), Status.INVALID_INPUT))
    return FeatureCurve(*nan_if_failed(status, found), kinks, status=status)


def feature_curve(
    rest: Any, activations: Any, unit: Any, *, times: Any, family: Any = None, throw: bool = True
) -> FeatureCurve:
    """The curve `c(t) = rest(activations + t e_unit)`: what one hidden unit does to the output.

    Args:
        rest: the remaining layers, as a function of one layer's activations.
        times: where to evaluate. Lengths are integrated between them.
        family: the exponential family whose natural parameters the outputs are.

    >>> circle = lambda z: jnp.stack([jnp.cos(z[0]), jnp.sin(z[0])])
    >>> curve = feature_curve(circle, jnp.zeros(1), 0, times=jnp.linspace(0, 2, 5))
    >>> print(f"{curve.length:.3f} {curve.curvatures[2]:.3f}")
    2.000 1.000
    """
    activations = finite("activations", as_floats("activations", activations))
    if is_concrete(unit) and np.asarray(unit).tolist() not in range(activations.size):
        raise ValueError(f"unit must be an index under {activations.size}, not {unit}")
    times, family = finite("times", as_floats("times", times, ndim=1)), family and as_family(family)
    return call(
        _feature_curve,
        as_callable("rest", rest),
        activations,
        jnp.asarray(unit).astype(jnp.int32),
        times,
        family,
        throw=throw,
    )


def _flatness(outputs: Float[Array, "n k"]) -> Float[Array, ""]:
    squares = jnp.linalg.svdvals(outputs - jnp.mean(outputs, axis=0, keepdims=True)) ** 2
    return divide_or_zero(squares[-1], jnp.sum(squares), jnp.sum(squares) != 0)


def flatness(outputs: Any) -> Float[Array, ""]:
    """The smallest eigenvalue's share of the covariance of `outputs`, in rows. 0 is flat.

    >>> print(f"{flatness([[0.0, 1.0], [1.0, 0.0], [0.3, 0.7]]):.6f}")
    0.000000
    """
    return call(_flatness, finite("outputs", as_floats("outputs", outputs, ndim=2)))
