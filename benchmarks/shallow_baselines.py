"""What a careful user would write without jaxdrop. Nothing here imports it."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.linalg
from jaxtyping import Array, Float

Pair = tuple[Array, Array]


def risk(w: Pair, target: Array, penalty: float) -> Float[Array, ""]:
    w1, w2 = w
    return jnp.sum((target - w2 @ w1) ** 2) + penalty * jnp.sum(w1**2, 1) @ jnp.sum(w2**2, 0)


def _unflatten(vector: Array, like: Pair) -> Pair:
    first, second = jnp.split(vector, [like[0].size])
    return first.reshape(like[0].shape), second.reshape(like[1].shape)


@jax.jit
def _hessian_times(vector: Array, w: Pair, target: Array, penalty: float) -> Array:
    gradient = jax.grad(lambda w: risk(w, target, penalty))
    image = jax.jvp(gradient, (w,), (_unflatten(vector, w),))[1]
    return jnp.concatenate([image[0].ravel(), image[1].ravel()])


def lanczos_rate(w: Pair, target: Array, penalty: float, max_steps: int = 1500) -> float:
    """The smallest non-zero eigenvalue, or NaN if it has not converged in `max_steps`.

    Lanczos with full reorthogonalisation, started in the Hessian's range. The basis grows in
    NumPy, since a jitted loop would orthogonalise against all its empty rows too. A residual
    of 1e-4 gives the value to about 1e-7; zeros that rounding brings back are passed over.
    """
    size = w[0].size + w[1].size
    basis, diagonal, beside = np.empty((max_steps + 1, size)), [], [0.0]
    start = np.asarray(
        _hessian_times(np.random.default_rng(0).normal(size=size), w, target, penalty)
    )
    basis[0] = start / np.linalg.norm(start)
    for step in range(max_steps):
        image = np.array(_hessian_times(basis[step], w, target, penalty))
        diagonal.append(image @ basis[step])
        image -= diagonal[-1] * basis[step] + beside[-1] * basis[max(step - 1, 0)]
        image -= (basis[: step + 1] @ image) @ basis[: step + 1]
        beside.append(np.linalg.norm(image))
        basis[step + 1] = image / beside[-1]
        if step % 10 == 9:
            values, vectors = scipy.linalg.eigh_tridiagonal(
                diagonal, beside[1:-1], select="i", select_range=(0, 9)
            )
            first = np.argmax(values > 1e-7 * max(diagonal))
            if beside[-1] * abs(vectors[-1, first]) <= 1e-4 * values[first]:
                return float(values[first])
    return np.nan


def lanczos_start(w: Pair, target: Array, penalty: Array) -> tuple[Array, Array, Array]:
    """In the Hessian's range."""
    random = jax.random.normal(jax.random.key(0), (w[0].size + w[1].size,), target.dtype)
    vector = _hessian_times(random, w, target, penalty)
    return 0 * vector, vector / jnp.linalg.norm(vector), 0 * penalty


def lanczos_steps(state: Any, w: Pair, target: Array, penalty: Array, steps: int) -> Any:
    return three_term_steps(lambda v: _hessian_times(v, w, target, penalty), state, steps)


def three_term_steps(times: Callable[[Array], Array], state: Any, steps: int) -> Any:
    """Lanczos with no reorthogonalisation, which an extreme value does not need, and its bands."""

    def step(state: Any, _: None) -> Any:
        before, vector, beside = state
        image = times(vector) - beside * before
        diagonal = image @ vector
        image -= diagonal * vector
        beside = jnp.linalg.norm(image)
        return (vector, image / beside, beside), jnp.stack([diagonal, beside])

    state, bands = jax.lax.scan(step, state, length=steps)
    return state, bands.T


@jax.jit
def dense_spectrum(w: Pair, target: Array, penalty: float) -> Array:
    flat = jnp.concatenate([w[0].ravel(), w[1].ravel()])
    return jnp.linalg.eigvalsh(jax.hessian(lambda v: risk(_unflatten(v, w), target, penalty))(flat))


def tsit5(
    risk: Callable[..., Array], w0: Any, args: tuple, end: Any, rtol: Any, **options: Any
) -> Any:
    """The flow on `risk(w, *args)`. By default a plain while loop, with no checkpoints."""

    def field(t: Array, w: Any, _: None) -> Any:
        return jax.tree.map(jnp.negative, jax.grad(risk)(w, *args))

    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=jnp.zeros_like(end),
        t1=end,
        dt0=None,
        y0=w0,
        stepsize_controller=diffrax.PIDController(rtol=rtol, atol=rtol / 100),
        **{"max_steps": None, "adjoint": diffrax.ForwardMode()} | options,
    ).ys


def last(stacked: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[-1], stacked)


@jax.jit
def tsit5_flow(w0: Pair, target: Array, penalty: float, t1: float, rtol: float) -> Pair:
    return last(tsit5(risk, w0, (target, penalty), t1, rtol))


@jax.jit
def tsit5_rate(w0: Pair, target: Array, penalty: float, times: Array) -> tuple[Pair, Array]:
    """The flow's end, and the slope of its log gradient norm between two times."""
    w1, w2 = tsit5(risk, w0, (target, penalty), times[-1], 1e-13, saveat=diffrax.SaveAt(ts=times))
    first, second = jax.vmap(jax.grad(risk), (0, None, None))((w1, w2), target, penalty)
    logs = jnp.log((first**2).sum((1, 2)) + (second**2).sum((1, 2))) / 2
    return (w1[-1], w2[-1]), -jnp.diff(logs)[0] / jnp.diff(times)[0]


def descent(steps: int) -> Callable[[Pair, Array, float, float], Pair]:
    @jax.jit
    def run(w0: Pair, target: Array, penalty: float, step_size: float) -> Pair:
        def step(_: Array, w: Pair) -> Pair:
            gradient = jax.grad(risk)(w, target, penalty)
            return jax.tree.map(lambda a, g: a - step_size * g, w, gradient)

        return jax.lax.fori_loop(0, steps, step, w0)

    return run


def lsoda_flow(w0: Pair, target: Array, penalty: float, t1: float) -> Pair:
    """SciPy's LSODA on a NumPy gradient: nothing to compile."""
    goal = np.asarray(target)

    def split(vector: np.ndarray) -> Pair:
        return vector[: w0[0].size].reshape(w0[0].shape), vector[w0[0].size :].reshape(w0[1].shape)

    def field(t: float, vector: np.ndarray) -> np.ndarray:
        w1, w2 = split(vector)
        misfit = w2 @ w1 - goal
        first = w2.T @ misfit + penalty * w1 * np.sum(w2**2, 0)[:, None]
        second = misfit @ w1.T + penalty * w2 * np.sum(w1**2, 1)
        return -2 * np.concatenate([first.ravel(), second.ravel()])

    start = np.concatenate([np.ravel(w0[0]), np.ravel(w0[1])])
    solution = scipy.integrate.solve_ivp(field, (0, t1), start, "LSODA", rtol=1e-6, atol=1e-8)
    return split(solution.y[:, -1])
