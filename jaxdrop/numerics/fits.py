"""Curve fits."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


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
