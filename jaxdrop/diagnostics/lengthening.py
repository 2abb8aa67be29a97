"""The chance `P(|g + e| >= |g|)` that noise e lengthens a gradient g."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc, gammaln
from jaxtyping import Array, Float

from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_floats, as_scalar, finite, is_concrete
from jaxdrop.numerics.roots import bisect


def _mean_gaussian_norm(dimension: Any) -> Float[Array, ""]:
    size = jnp.asarray(dimension, float)
    exact = 2**0.5 * jnp.exp(gammaln((size + 1) / 2) - gammaln(size / 2))
    # For many dimensions the two logarithms cancel, and the series is better.
    inverse = 1 / jnp.maximum(size, 1)
    series = 1 - inverse / 4 + inverse**2 / 32 + 5 * inverse**3 / 128 - 21 * inverse**4 / 2048
    return jnp.where(size < 100, exact, jnp.sqrt(size) * series)


def mean_gaussian_norm(dimension: Any) -> Float[Array, ""]:
    """`E |N(0, I)| = sqrt 2 Gamma((N + 1)/2) / Gamma(N/2)`, which is under `sqrt N`.

    >>> print(f"{mean_gaussian_norm(1000):.6f}")
    31.614872
    """
    return call(_mean_gaussian_norm, as_scalar("dimension", dimension, ends="[)"))


def _sphere(gradient_norm: Any, radius: Any, dimension: Any) -> Float[Array, ""]:
    cosine, dimension = (
        jnp.asarray(radius / (2 * gradient_norm), float),
        jnp.asarray(dimension, float),
    )
    within = betainc(0.5, jnp.maximum(dimension - 1, 1) / 2, jnp.minimum(cosine, 1) ** 2)
    return jnp.where(
        (cosine >= 1) | (radius == 0), 1, (1 + jnp.where(dimension > 1, within, 0)) / 2
    )


def sphere_lengthening(gradient_norm: Any, radius: Any, dimension: Any) -> Float[Array, ""]:
    """For noise uniform on a sphere: `1 - I(1 - q^2; (N - 1)/2, 1/2)/2`, with `q = radius/(2 |g|)`.

    >>> print(f"{sphere_lengthening(1, 1, 3):.4f}")
    0.7500
    """
    lengths = (
        as_scalar("gradient_norm", gradient_norm, ends="[)"),
        as_scalar("radius", radius, ends="[)"),
    )
    return call(_sphere, *lengths, as_scalar("dimension", dimension, 1, ends="[)"))


def lengthening(
    components: Array, variances: Array, multiplicities: Array | int = 1
) -> Float[Array, ""]:
    """Invert the moment generating function of `Q = |g + e|^2 - |g|^2` for `P(Q < 0)`.

    On the imaginary axis the integrand oscillates and decays slowly. A ray from its saddle point
    on the negative axis, tilted to the right, does neither.
    """
    signal = jnp.where(variances > 0, components**2, 0)
    unit = jnp.sqrt(jnp.sum(multiplicities * variances**2 + 2 * variances * signal))
    variances, signal = variances / unit, signal / unit

    def logarithm(s: Array) -> Array:
        shrink, squares = s * variances.astype(s.dtype), signal.astype(s.dtype)
        spread = jnp.asarray(multiplicities, s.dtype) * jnp.log1p(-2 * shrink) / 2
        return jnp.sum(2 * s * shrink * squares / (1 - 2 * shrink) - spread) - jnp.log(-s)

    log_saddle = bisect(
        jax.grad(lambda x: logarithm(-jnp.exp(x))), *jnp.array([-8, 30], unit.dtype)
    )
    saddle = jax.lax.stop_gradient(-jnp.exp(log_saddle))
    spacing, complex_type = 1 / 32, np.promote_types(unit.dtype, np.complex64)
    # Near the saddle the integrand is flat, so there the nodes thin out double-exponentially.
    nodes = jnp.arange(-5.5, 14, spacing, dtype=unit.dtype)
    radii, widths = -saddle * jnp.exp(nodes - jnp.exp(-2 - nodes)), 1 + jnp.exp(-2 - nodes)
    steps = radii.astype(complex_type) * complex(0.309017, 0.951057)  # at 72 degrees
    terms = jax.lax.map(
        lambda step: jnp.exp(logarithm(saddle.astype(complex_type) + step)) * step, steps
    )
    shortens = terms.imag @ widths * spacing / jnp.pi
    return jnp.where(
        jnp.sum(signal) > 0, 1 - jnp.clip(shortens, 0, 0.5), jnp.where(unit >= 0, 1, jnp.nan)
    )


def gaussian_lengthening(
    gradient: Any, variances: Any, *, dimension: Any = None
) -> Float[Array, ""]:
    """For normal noise. It is always over 1/2.

    Args:
        gradient: g in the eigenbasis of the noise's covariance; with `dimension`, its norm.
        variances: that covariance's eigenvalues, or one number for all.

    >>> print(f"{gaussian_lengthening(1.0, 1.0, dimension=2):.9f}")
    0.732879804
    """
    gradient = jnp.atleast_1d(finite("gradient", as_floats("gradient", gradient)))
    variances = finite("variances", as_floats("variances", variances)).astype(gradient.dtype)
    if variances.shape not in ((), gradient.shape) or (dimension is not None and gradient.size > 1):
        raise ValueError(
            f"give a variance for each entry of the gradient, or one for all, or else a norm with "
            f"its dimension; the shapes are {gradient.shape} and {variances.shape}"
        )
    if is_concrete(variances) and np.min(np.asarray(variances)) < 0:
        raise ValueError("variances must not be negative")
    count = jnp.asarray(
        1 if dimension is None else as_scalar("dimension", dimension, 1, ends="[)"), gradient.dtype
    )
    return call(lengthening, gradient, jnp.broadcast_to(variances, gradient.shape), count)
