"""Dropout on raw data without jaxdrop: the risk from second moments, and SciPy's stiff solvers."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.linalg
from jax.flatten_util import ravel_pytree

from benchmarks.cases import KEEP_PROB
from benchmarks.shallow_baselines import three_term_steps

PENALTY = (1 - KEEP_PROB) / KEEP_PROB


def second_moments(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the inputs with a last 1, and of the outputs with those."""
    xp = x.__array_namespace__()
    inputs = xp.column_stack([x, xp.ones(len(x))])
    return inputs.T @ inputs / len(x), y.T @ inputs / len(x)


def risk(w: Any, moments: Any, decay: float) -> jax.Array:
    """Up to a constant. Each layer has a bias, and each hidden unit is dropped."""
    second, cross = moments
    for matrix, bias in w[:-1]:
        layer = jnp.block([[matrix, bias[:, None]], [jnp.zeros_like(matrix[:1]), jnp.ones((1, 1))]])
        second, cross = layer @ second @ layer.T, cross @ layer.T
        second += jnp.diag(PENALTY * jnp.diagonal(second).at[-1].set(0))
    last = jnp.column_stack(w[-1])
    penalty = sum(jnp.sum(matrix**2) for matrix, _ in w)
    return jnp.vdot(last @ second - 2 * cross, last) + decay * penalty


def stiff_rate(
    like: Any, decay: float, method: str, rtol: float, t1: float
) -> Callable[[np.ndarray, np.ndarray, Any], float]:
    """A function of the data and the start: the flow to `t1`, then the Hessian's eigenvalues."""
    unravel = ravel_pytree(like)[1]

    def loss(vector: jax.Array, moments: Any) -> jax.Array:
        return risk(unravel(vector), moments, decay)

    gradient, hessian = jax.jit(jax.grad(loss)), jax.jit(jax.hessian(loss))

    def rate(x: np.ndarray, y: np.ndarray, w0: Any) -> float:
        moments = jax.device_put(second_moments(x, y))
        limit = scipy.integrate.solve_ivp(
            lambda t, vector: -np.asarray(gradient(vector, moments)),
            (0, t1),
            ravel_pytree(w0)[0],
            method,
            t_eval=[t1],
            jac=lambda t, vector: -np.asarray(hessian(vector, moments)),
            rtol=rtol,
            atol=rtol / 100,
        ).y[:, -1]
        values = np.linalg.eigvalsh(hessian(limit, moments))
        return values[values > 1e-10][0]

    return rate


def lanczos_towards(
    goal: float, w: Any, moments: Any, decay: float, most_seconds: float
) -> tuple[float, int, float]:
    """The least Ritz value once it is under `goal` or time is up, the products, and the seconds."""
    point, unravel = ravel_pytree(w)

    @jax.jit
    def extend(carry: Any, moments: Any) -> Any:
        times = jax.linearize(jax.grad(lambda v: risk(unravel(v), moments, decay)), point)[1]
        return three_term_steps(times, carry, 1000)

    start = np.random.default_rng(0).normal(size=len(point))
    carry = 0 * point, start / np.linalg.norm(start), np.float64(0)
    extend.lower(carry, moments).compile()
    bands, least, seconds = np.empty((2, 0)), np.inf, 0.0
    while least > goal and seconds < most_seconds:
        began = time.perf_counter()
        carry, more = jax.block_until_ready(extend(carry, moments))
        seconds, bands = seconds + time.perf_counter() - began, np.hstack([bands, more])
        (least,) = scipy.linalg.eigvalsh_tridiagonal(bands[0], bands[1, :-1], "i", (0, 0))
    return least, bands.shape[1], seconds
