"""Curve fits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrop.numerics.roots import bisect


def fit_decay(
    times: Float[Array, " n"], values: Float[Array, " n"], used: Bool[Array, " n"]
) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, ""]]:
    """Fit `a exp(-rate t)` to the used points, by least squares on the logarithm.

    Returns the rate, its standard error and `log a`.
    """
    count = jnp.sum(used).astype(times.dtype)
    logs = jnp.log(jnp.where(used, values, 1))
    mean_time, mean_log = jnp.mean(times, where=used), jnp.mean(logs, where=used)
    times, logs = jnp.where(used, times - mean_time, 0), jnp.where(used, logs - mean_log, 0)
    rate = -(times @ logs) / (times @ times)
    variance = jnp.sum((logs + rate * times) ** 2) / jnp.maximum(count - 2, 1)
    return rate, jnp.sqrt(variance / (times @ times)), mean_log + rate * mean_time


def fit_decay_to_floor(
    times: Float[Array, " n"], values: Float[Array, " n"]
) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, ""]]:
    """Fit `a exp(-rate t) + c` by least squares. Returns the rate, a and c.

    For each rate, a and c are linear. A grid finds the best valley, which needs no first guess,
    and bisection its bottom. The rate is NaN if the records cannot resolve it.
    """

    def solved(log_rate: Array) -> tuple[Array, tuple[Array, Array]]:
        shape = jnp.expm1(-jnp.exp(log_rate) * times)
        centred, deviations = shape - jnp.mean(shape), values - jnp.mean(values)
        amplitude = (centred @ deviations) / (centred @ centred)
        floor = jnp.mean(values) - amplitude * (jnp.mean(shape) + 1)
        return jnp.sum((deviations - amplitude * centred) ** 2), (amplitude, floor)

    first = jnp.min(times, where=times > 0, initial=jnp.inf)
    grid = jnp.linspace(jnp.log(1e-2 / jnp.max(times)), jnp.log(8 / first), 64)
    best = jnp.argmin(jax.lax.map(solved, grid)[0])
    log_rate = bisect(jax.grad(lambda x: solved(x)[0]), grid[best - 1], grid[best + 1])
    inside = (best > 0) & (best < len(grid) - 1)
    return jnp.where(inside, jnp.exp(log_rate), jnp.nan), *solved(log_rate)[1]
