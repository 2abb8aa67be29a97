"""The rate of noisy curves, with a confidence interval over independent runs."""

__lazy_modules__ = ["scipy.special"]

import math
from typing import Any

import jax
import jax.numpy as jnp
import scipy.special
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_floats, as_scalar, finite
from jaxdrop.numerics.fits import fit_decay, fit_decay_to_floor
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed


class RateFit(Result):
    """The fit `amplitude exp(-value (t - times[0])) + floor` to the mean of the runs.

    Attributes:
        standard_error: of `value`, by the jackknife over runs; infinite for a single run.
        interval: the confidence interval of `value`.
    """

    value: Float[Array, ""]
    standard_error: Float[Array, ""]
    interval: Float[Array, " 2"]
    amplitude: Float[Array, ""]
    floor: Float[Array, ""]

    @property
    def error(self) -> Float[Array, "*batch"]:
        """The standard error, under the name that every result has for its error."""
        return self.standard_error


def _fit_rate(
    times: Array, curves: Float[Array, "runs n"], floor: Any, confidence: float
) -> RateFit:
    times = jnp.atleast_2d(times)[0]
    runs, times = len(curves), (times - times[0]).astype(curves.dtype)

    def fit(curve: Array) -> tuple[Array, Array, Array]:
        if floor is None:
            return fit_decay_to_floor(times, curve)
        level = jnp.asarray(floor, curve.dtype)
        # Past its first touch of the floor, a curve's logarithm is noise.
        rate, _, log_amplitude = fit_decay(times, curve - level, jnp.cumsum(curve <= level) == 0)
        return rate, jnp.exp(log_amplitude), level

    # A run's points are correlated, so only the spread between runs gives an honest error.
    mean = jnp.mean(curves, axis=0, keepdims=True)
    without_one = mean + (mean - curves) / max(runs - 1, 1)
    rates, amplitudes, floors = jax.vmap(fit)(jnp.concatenate([mean, without_one]))
    error = jnp.sqrt((runs - 1) * jnp.var(rates[1:])) + (math.inf if runs == 1 else 0)
    reach = float(scipy.special.stdtrit(max(runs - 1, 1), (1 + confidence) / 2)) * error
    status = first_status(
        (~jnp.isfinite(jnp.sum(curves) + jnp.sum(times)), Status.INVALID_INPUT),
        (~jnp.isfinite(jnp.sum(rates)), Status.NO_DECAY),
    )
    interval = jnp.stack([rates[0] - reach, rates[0] + reach])
    found = rates[0], error, interval, amplitudes[0], floors[0]
    return RateFit(*nan_if_failed(status, found), status=status)


def fit_rate(
    times: Any,
    curves: Any,
    *,
    floor: ArrayLike | None = None,
    confidence: float = 0.95,
    throw: bool = True,
) -> RateFit:
    """Fit `a exp(-beta t) + c` to the mean of `curves`, `(runs, records)`, such as losses.

    An excess risk falls at twice the rate of `sharp_rate`.

    Args:
        times: `(records,)`, or the same in a row for each run.
        floor: c, if it is known. The fit is then the slope of `log(mean - c)`.
        confidence: the level of the interval.

    >>> times = jnp.linspace(0, 10, 50)
    >>> noise = 0.01 * jax.random.normal(key, (8, 50))
    >>> print(f"{jd.fit_rate(times, 2 + jnp.exp(-0.5 * times[None]) + noise).value:.1f}")
    0.5
    """
    times, curves = finite("times", as_floats("times", times)), as_floats("curves", curves)
    curves = finite("curves", jnp.atleast_2d(curves))
    if curves.ndim != 2 or times.shape not in (curves.shape, curves.shape[1:]):
        raise ValueError(
            f"curves must be (runs, records) and times (records,), not {curves.shape} and "
            f"{times.shape}"
        )
    if curves.shape[1] < (least := 3 if floor is None else 2):
        raise ValueError(f"this fit needs at least {least} records, not {curves.shape[1]}")
    floor = None if floor is None else as_scalar("floor", floor, -math.inf)
    confidence = float(as_scalar("confidence", confidence, 0, 1))
    return call(_fit_rate, times, curves, floor, confidence, throw=throw)
