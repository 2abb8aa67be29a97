"""A rate against jitted Lanczos that is told when to stop, which no user's could be."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jaxdrop as jd
from benchmarks import shallow_baselines as baselines
from benchmarks.cases import Job

ACCURACY = {"float64": 1e-4, "float32": 2e-3}
_LANCZOS_STEPS, _MOST_LANCZOS_STEPS = 25, 20_000


def lanczos_job(
    ours: Callable[[], Any],
    limits: Callable[[], Any],
    target: jax.Array,
    penalties: Any,
    size: str,
) -> Job:
    """Lanczos at each of the stacked `limits`, for only as many steps as turn out to be needed."""
    accuracy = ACCURACY[target.dtype.name]
    extend = jax.jit(jax.vmap(baselines.lanczos_steps, (0, 0, None, 0, None)), static_argnums=4)
    start = jax.jit(jax.vmap(baselines.lanczos_start, (0, None, 0)))

    def pieces() -> Any:
        w = limits()
        state = start(w, target, penalties)
        while True:
            state, bands = extend(state, w, target, penalties, _LANCZOS_STEPS)
            yield bands

    def gap(rates: Any, found: list[Any]) -> float:
        """At the median lane. Values under half the rate are zeros that rounding brought back."""
        bands, gaps = np.concatenate(found, axis=2, dtype=float), []
        for rate, (diagonal, beside) in list(zip(np.ravel(rates), bands, strict=True))[:32]:
            values = scipy.linalg.eigvalsh_tridiagonal(diagonal, beside[:-1])
            gaps.append(abs(np.min(values, where=values > rate / 2, initial=np.inf) / rate - 1))
        return float(np.nanmedian(gaps))

    @functools.cache
    def needed() -> int:
        rates, found = np.asarray(ours()), []
        for bands in itertools.islice(pieces(), _MOST_LANCZOS_STEPS // _LANCZOS_STEPS):
            found.append(np.asarray(bands))
            if gap(rates, found) <= accuracy:
                break
        return len(found)

    def claim(rates: Any) -> tuple[str, bool]:
        refused = int(np.isnan(rates).sum())
        text = f"{size}; {needed() * _LANCZOS_STEPS:,} products" + f"; {refused} refused" * (
            refused > 0
        )
        return text, not refused or target.dtype == jnp.float32

    return Job(ours, lambda: list(itertools.islice(pieces(), needed())), accuracy, gap, claim)


def rate_job(problem: jd.ShallowLinear, w: jd.Weights) -> Job:
    limits = w.w1[None], w.w2[None]
    return lanczos_job(
        lambda: jd.sharp_rate(problem, w).value,
        lambda: limits,
        problem.target,
        jnp.full(1, 1 / problem.filter.keep_prob - 1, w.w1.dtype),
        f"{w.w1.size + w.w2.size:,} weights",
    )
