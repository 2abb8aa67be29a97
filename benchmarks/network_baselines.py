"""Dropout on a classifier as a careful user would write it. Nothing here imports jaxdrop."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

Layers = dict[str, Array]


def _hidden(w: Layers, x: Array) -> Array:
    return jax.nn.relu(x @ w["first"] + w["first_bias"])


def _top_loss(w: Layers, hidden: Array, labels: Array) -> Array:
    logits = hidden @ w["last"] + w["last_bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def loss(w: Layers, batch: tuple[Array, Array]) -> Array:
    return _top_loss(w, _hidden(w, batch[0]), batch[1])


def _masked(key: Array, array: Array, keep_prob: float, shape: tuple[int, ...]) -> Array:
    return jnp.where(jax.random.bernoulli(key, jnp.float32(keep_prob), shape), array / keep_prob, 0)


def drop_weights(w: Layers, batch: tuple[Array, Array], keep_prob: float) -> Callable:
    def sample(key: Array) -> Array:
        pairs = zip(("first", "last"), jax.random.split(key), strict=True)
        return loss(w | {n: _masked(k, w[n], keep_prob, w[n].shape) for n, k in pairs}, batch)

    return sample


def drop_activations(w: Layers, batch: tuple[Array, Array], keep_prob: float) -> Callable:
    hidden = _hidden(w, batch[0])
    return lambda key: _top_loss(w, _masked(key, hidden, keep_prob, hidden[:1].shape), batch[1])


def drop_rows(w: Layers, batch: tuple[Array, Array], keep_prob: float) -> Callable:
    hidden, last = _hidden(w, batch[0]), w["last"]
    return lambda key: _top_loss(
        w | {"last": _masked(key, last, keep_prob, last[:, :1].shape)}, hidden, batch[1]
    )


@functools.partial(jax.jit, static_argnames=("way", "chunk", "keep_prob", "samples"))
def losses(
    key: Array,
    w: Layers,
    batch: tuple[Array, Array],
    *,
    way: Callable,
    chunk: int | None,
    keep_prob: float,
    samples: int,
) -> Array:
    with jax.default_matmul_precision("highest"):
        sample, keys = way(w, batch, keep_prob), jax.random.split(key, samples)
        if chunk is None:
            return jax.vmap(sample)(keys)
        return jax.lax.map(sample, keys, batch_size=chunk if chunk > 1 else None)


@functools.partial(jax.jit, static_argnames=("keep_prob", "batch_size", "steps"))
def dropconnect_sgd(
    key: Array,
    w: Layers,
    data: tuple[Array, Array],
    step_size: float,
    *,
    keep_prob: float,
    batch_size: int,
    steps: int,
) -> Layers:
    def step(w: Layers, key: Array) -> tuple[Layers, None]:
        batch_key, mask_key = jax.random.split(key)
        rows = jax.random.randint(batch_key, (batch_size,), 0, len(data[0]), jnp.int32)
        batch = data[0][rows], data[1][rows]
        gradient = jax.grad(lambda w: drop_weights(w, batch, keep_prob)(mask_key))(w)
        return jax.tree.map(lambda a, b: a - step_size * b, w, gradient), None

    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(step, w, jax.random.split(key, steps))[0]


@jax.jit
def deep_risk(w: tuple[Array, ...], moments: tuple[Array, Array, Array], keep_prob: float) -> Array:
    """The DropConnect risk by the recursion on second moments, given those of the data."""
    second, cross, power = moments
    for matrix in w:
        noise = (1 - keep_prob) / keep_prob * matrix**2 @ jnp.diagonal(second)
        second, cross = matrix @ second @ matrix.T + jnp.diag(noise), matrix @ cross
    return power - 2 * jnp.trace(cross) + jnp.trace(second)


def subset_coefficients(keep_probs: np.ndarray) -> np.ndarray:
    factors = np.stack([1 - 1 / keep_probs, 1 / keep_probs], axis=1)
    return functools.reduce(lambda low, pair: np.outer(pair, low).ravel(), factors)


def law_coefficients(law: Array) -> np.ndarray:
    def transform(table: np.ndarray, combine: np.ufunc) -> np.ndarray:
        for block in range(len(table).bit_length() - 1):
            halves = table.reshape(-1, 2, 2**block)
            combine(halves[:, 0], halves[:, 1], out=halves[:, 0])
        return table

    return transform(1 / transform(np.array(law), np.add), np.subtract)
