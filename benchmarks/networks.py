"""Monte Carlo and SGD on a trained 784-256-10 network in float32, and the exact deep risk."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdrop as jd
from benchmarks import network_baselines as baselines
from benchmarks.cases import KEEP_PROB, Case, Job, best_seconds
from jaxdrop.data import load

_WAYS = {
    "dropout": (baselines.drop_activations, baselines.drop_rows),
    "dropconnect": (baselines.drop_weights,),
}


class Trained(NamedTuple):
    data: tuple[np.ndarray, np.ndarray]
    weights: dict[tuple[str, float], dict[str, np.ndarray]]


def _filter(name: str, keep_prob: float) -> Any:
    if name == "dropout":
        return jd.Dropout(keep_prob=keep_prob, sites={"last": 0})
    return jd.DropConnect(keep_prob=keep_prob)


def random_layers(generator: np.random.Generator, hidden: int, dtype: str) -> dict[str, np.ndarray]:
    return {
        "first": (generator.normal(size=(784, hidden)) / 28).astype(dtype),
        "first_bias": np.zeros(hidden, dtype),
        "last": (generator.normal(size=(hidden, 10)) / hidden**0.5).astype(dtype),
        "last_bias": np.zeros(10, dtype),
    }


def trained(folder: str) -> Trained:
    """Four epochs of SGD under each filter."""
    images = load(folder)
    data = np.float32(images.x / 255), np.int32(images.y.argmax(axis=1))
    start = random_layers(np.random.default_rng(0), 256, "float32")

    def train(name: str, keep_prob: float) -> dict[str, np.ndarray]:
        problem = jd.Network(baselines.loss, data, filter=_filter(name, keep_prob))
        options = {"step_size": 0.1, "steps": 2000, "batch_size": 128}
        return jax.device_get(jd.dropout_sgd(jax.random.key(0), problem, start, **options).weights)

    return Trained(
        data, {pair: train(*pair) for pair in itertools.product(_WAYS, (0.5, KEEP_PROB))}
    )


def _on_batch(name: str, keep_prob: float, size: int, given: Trained) -> tuple[jd.Network, Any]:
    batch = tuple(part[:size] for part in given.data)
    problem = jd.Network(baselines.loss, batch, filter=_filter(name, keep_prob))
    return problem, jax.device_put(given.weights[name, keep_prob])


def equal_error(
    name: str, keep_prob: float, batch_size: int, given: Trained, chunks: Any = (None, 1)
) -> Job:
    """The baseline draws as many masks as it needs for the standard error of our default call.

    It takes the fastest of the `chunks`: how many masks to vectorise, or `None` for all.
    """
    problem, w = _on_batch(name, keep_prob, batch_size, given)
    keys = jax.random.split(jax.random.key(1), 6)
    # Measured on a copy of the loss, so that the call that is timed still has to compile.
    twin = jd.Network(lambda *a: baselines.loss(*a), problem.data, filter=problem.filter)
    variance = np.mean([jd.estimate_risk(key, twin, w).standard_error ** 2 for key in keys[1:]])

    draw = functools.partial(baselines.losses, keys[0], w, problem.data, keep_prob=keep_prob)
    ways = [
        functools.partial(draw, way=way, chunk=chunk)
        for way, chunk in itertools.product(_WAYS[name], chunks)
    ]
    pilot = 8192 if name == "dropout" else 256
    fastest = min(ways, key=lambda way: best_seconds(lambda: way(samples=pilot)))
    samples = int(np.var(np.asarray(fastest(samples=8 * pilot))) / variance)
    return Job(
        lambda: jd.estimate_risk(keys[0], problem, w).value,
        lambda: fastest(samples=samples).mean(),
        accuracy=4 * float(2 * variance) ** 0.5,
        gap=lambda ours, theirs: float(abs(ours - theirs)),
        claim=(f"{samples:,} masks, {fastest.keywords['chunk'] or 'all'} at a time", True),
    )


def sgd(batch_size: int, given: Trained) -> Job:
    problem, w = _on_batch("dropconnect", KEEP_PROB, len(given.data[0]), given)
    key, sizes = jax.random.key(1), {"batch_size": batch_size, "steps": 1000}

    def gap(ours: Any, theirs: Any) -> float:
        ends = [float(baselines.loss(end, problem.data)) for end in (ours, theirs)]
        return abs(ends[0] / ends[1] - 1)

    return Job(
        lambda: jd.dropout_sgd(key, problem, w, step_size=0.01, **sizes).weights,
        lambda: baselines.dropconnect_sgd(key, w, problem.data, 0.01, keep_prob=KEEP_PROB, **sizes),
        accuracy=0.03,
        gap=gap,
    )


def million_samples(given: Trained) -> Job:
    """Not a race: a million samples in one call, beside a hundred calls with ten thousand."""
    problem, w = _on_batch("dropout", KEEP_PROB, 32, given)
    keys = jax.random.split(jax.random.key(1), 100)

    def megabytes(samples: int) -> float:
        kernel = jax.jit(lambda *args: jd.estimate_risk(*args, samples=samples))
        return (
            kernel.lower(keys[0], problem, w).compile().memory_analysis().temp_size_in_bytes / 1e6
        )

    few, many = megabytes(10**4), megabytes(10**6)
    return Job(
        lambda: jd.estimate_risk(keys[0], problem, w, samples=10**6).value,
        lambda: np.mean([jd.estimate_risk(key, problem, w, samples=10**4).value for key in keys]),
        accuracy=1e-3,
        claim=(f"{many:.2f} MB of scratch against {few:.2f} MB", many <= 1.01 * few),
    )


def regression(folder: str) -> tuple[np.ndarray, np.ndarray]:
    return tuple(np.random.default_rng(0).normal(size=(2, 2000, 256)))


def deep_risk(data: tuple[np.ndarray, np.ndarray]) -> Job:
    """Depth 8 against the plain recursion, and what further layers cost."""
    x, y = data
    problem = jd.DeepLinear(x, y, jd.DropConnect(keep_prob=KEEP_PROB))
    w = tuple(jnp.asarray(np.random.default_rng(1).normal(size=(32, 256, 256)) / 20))
    moments = jax.device_put((x.T @ x / len(x), x.T @ y / len(x), np.sum(y**2) / len(x)))
    times = {depth: best_seconds(lambda d=depth: jd.risk(problem, w[:d])) for depth in (4, 16, 32)}
    each = {depth: 1e3 * seconds / depth for depth, seconds in times.items()}
    text = ", ".join(f"{time:.2f} at depth {depth}" for depth, time in each.items())
    return Job(
        lambda: jd.risk(problem, w[:8]),
        lambda: baselines.deep_risk(w[:8], moments, KEEP_PROB),
        accuracy=1e-12,
        claim=(f"ms a layer: {text}", each[32] <= 1.5 * each[4]),
    )


CASES = {
    **{
        f"{name}-{keep_prob}-batch-{size}": Case(
            trained, functools.partial(equal_error, name, keep_prob, size), goal, slow=slow
        )
        for name, goal, slow in (("dropout", 5, False), ("dropconnect", 3, True))
        for keep_prob in (KEEP_PROB, 0.5)
        for size in (32, 128)
    },
    **{f"sgd-batch-{size}": Case(trained, functools.partial(sgd, size), 1.2) for size in (32, 128)},
    "million-samples": Case(trained, million_samples, None, slow=True),
    "deep-risk": Case(regression, deep_risk, None),
}
