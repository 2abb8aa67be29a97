"""Real dropout SGD on a linear network with biases. Nothing here imports jaxdrop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

RUNS = 32


class Setting(NamedTuple):
    x: Any
    y: Any
    keep_prob: float
    decay: float = 0.0


def loss(w: Any, key: Array, given: Setting, batch_size: int | None, per_example: bool) -> Array:
    x, y, keys = given.x, given.y, jax.random.split(key, len(w))
    if batch_size:
        rows = jax.random.randint(keys[0], (batch_size,), 0, len(x))
        x, y = x[rows], y[rows]
    for depth, (matrix, bias) in enumerate(w):
        if depth:
            shape = x.shape if per_example else x[:1].shape
            kept = jax.random.bernoulli(keys[depth], given.keep_prob, shape)
            x = jnp.where(kept, x / given.keep_prob, 0)
        x = x @ matrix.T + (0 if bias is None else bias[None])
    return jnp.sum((x - y) ** 2) / len(x) + given.decay * sum(jnp.sum(m**2) for m, _ in w)


@functools.partial(jax.jit, static_argnames=("batch_size", "per_example", "steps", "observe"))
def train(
    w0: Any,
    given: Setting,
    step_size: float,
    *,
    batch_size: int | None,
    steps: int,
    per_example: bool = False,
    observe: Callable[[Any], Any] | None = None,
) -> tuple[Any, Any]:
    """The ends of the runs, and what was observed at 100 even times in each."""

    def step(w: Any, key: Array) -> tuple[Any, None]:
        gradient = jax.grad(loss)(w, key, given, batch_size, per_example)
        return jax.tree.map(lambda a, g: a - step_size * g, w, gradient), None

    def stretch(w: Any, key: Array) -> tuple[Any, Any]:
        w = jax.lax.scan(step, w, jax.random.split(key, steps // 100))[0]
        return w, observe and observe(w)

    keys = jax.random.split(jax.random.key(1), (RUNS, 100))
    return jax.vmap(lambda keys: jax.lax.scan(stretch, w0, keys))(keys)


def diverged(w: Any, given: Setting, step_size: float, batch_size: int | None) -> int:
    """How many of the runs do, within 4,000 steps."""
    ends, _ = train(w, given, float(step_size), batch_size=batch_size, steps=4000)
    return int(jnp.sum(~(jnp.abs(ends[0][0]).max(axis=(1, 2)) < 1e6)))


def limit_by_bisection(w: Any, given: Setting, batch_size: int | None, high: float) -> float:
    """The step at which half of the runs diverge, to 4%, if it is within a factor 100 of `high`."""
    low = high / 100
    for _ in range(6):
        middle = (low * high) ** 0.5
        unstable = 2 * diverged(w, given, middle, batch_size) >= RUNS
        low, high = (low, middle) if unstable else (middle, high)
    return (low * high) ** 0.5
