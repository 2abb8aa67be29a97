"""The subset coefficients, and diagnostics of a 784-128-10 tanh network (101,770 weights)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse.linalg
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

import jaxdrop as jd
from benchmarks import network_baselines
from benchmarks.cases import KEEP_PROB, Case, Job, best_seconds
from jaxdrop import approximation, diagnostics
from jaxdrop.data import load

_EXAMPLES, _CHECKPOINTS, _STRIDE, _STEP_SIZE = 2000, 21, 10, 0.05
Data = tuple[np.ndarray, np.ndarray]


def images(folder: str) -> Data:
    data = load(folder)
    return np.float32(data.x[:_EXAMPLES] / 255), np.int32(data.y[:_EXAMPLES].argmax(axis=1))


def _loss(w: Any, batch: Any) -> Array:
    logits = jnp.tanh(batch[0] @ w[0] + w[1]) @ w[2] + w[3]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def _start() -> list[Array]:
    normal = np.random.default_rng(0).normal
    w = normal(size=(784, 128)) / 28, np.zeros(128), normal(size=(128, 10)) / 11, np.zeros(10)
    return [jnp.asarray(part, jnp.float32) for part in w]


def top_five(data: Data) -> Job:
    """`eigsh` is warm-started too, and gets the loosest tolerance that is as accurate as ours."""
    data, unravel = jax.device_put(data), ravel_pytree(_start())[1]
    loss = jax.tree_util.Partial(_loss, batch=data)
    run = {"step_size": _STEP_SIZE, "steps": _STRIDE * (_CHECKPOINTS - 1), "records": _CHECKPOINTS}
    problem = jd.Network(_loss, data, filter=None)
    checkpoints = jd.gradient_descent(problem, _start(), observe=lambda _, w: w, **run).observed
    points = list(jax.vmap(lambda w: ravel_pytree(w)[0])(checkpoints))

    @jax.jit
    def product(point: Array, vector: Array, data: Any) -> Array:
        with jax.default_matmul_precision("highest"):
            return jax.jvp(jax.grad(lambda v: _loss(unravel(v), data)), (point,), (vector,))[1]

    def baseline(tolerance: float) -> np.ndarray:
        found, start = [], np.random.default_rng(0).normal(size=len(points[0])).astype(np.float32)
        for point in points:
            operator = scipy.sparse.linalg.LinearOperator(
                (len(point),) * 2,
                lambda v, at=point: np.asarray(product(at, v, data)),
                dtype=np.float32,
            )
            values, vectors = scipy.sparse.linalg.eigsh(
                operator, 5, which="LA", v0=start, tol=tolerance
            )
            found, start = [*found, values[::-1]], vectors.sum(axis=1)
        return np.array(found)

    def gap(ours: Any, theirs: Any) -> float:
        return float(np.max(np.abs(np.asarray(ours) / theirs - 1)))

    exact, accuracy = baseline(1e-6), 1e-4
    tolerance = next(
        t for t in (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 1e-6) if gap(baseline(t), exact) <= accuracy
    )
    return Job(
        lambda: diagnostics.top_eigenvalues_along(loss, checkpoints).values,
        lambda: baseline(tolerance),
        accuracy,
        lambda ours, theirs: gap(ours, exact),
        (f"eigsh with tol={tolerance:g}", True),
    )


def all_diagnostics(data: Data) -> Job:
    """For its memory: a trace, and both noises. The baseline holds every example's gradient."""
    data = jax.device_put(data)
    loss = jax.tree_util.Partial(_loss, batch=data)
    w = diagnostics.spectrum_trace(
        loss, _start(), step_size=_STEP_SIZE, steps=100, records=6
    ).weights
    problem = jd.Network(_loss, data, filter=jd.DropConnect(keep_prob=KEEP_PROB))
    jax.block_until_ready(diagnostics.mask_noise(jax.random.key(0), problem, w, batch_size=128))

    @jax.jit
    def baseline(w: Any, data: Any) -> Array:
        with jax.default_matmul_precision("highest"):
            rows = jax.vmap(lambda example: ravel_pytree(jax.grad(_loss)(w, example))[0])(data)
            rows -= rows.mean(axis=0)
            return jnp.linalg.eigh(rows @ rows.T / len(rows))[0][::-1]

    return Job(
        lambda: diagnostics.example_noise(_loss, w, data).variances, lambda: baseline(w, data), 1e-4
    )


def _keep_probs(folder: str) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.5, 0.95, 20)


def _growth(function: Any, inputs: dict[int, Any]) -> tuple[str, bool]:
    each = {r: 1e9 * best_seconds(lambda x=x: function(x)) / (r * 2**r) for r, x in inputs.items()}
    text = ", ".join(f"{time:.2f} at r = {r}" for r, time in each.items())
    return f"ns for each of r 2^r: {text}", each[20] <= 2 * each[16]


def independent(keep_probs: np.ndarray) -> Job:
    return Job(
        lambda: approximation.subset_coefficients(keep_probs),
        lambda: network_baselines.subset_coefficients(keep_probs),
        accuracy=1e-12,
        claim=_growth(approximation.subset_coefficients, {r: keep_probs[:r] for r in (16, 18, 20)}),
    )


def dependent(keep_probs: np.ndarray) -> Job:
    laws = {r: np.random.default_rng(0).dirichlet(np.ones(2**r)) / 2 for r in (16, 18, 20)}
    laws = {r: jax.device_put(law + (np.arange(2**r) == 2**r - 1) / 2) for r, law in laws.items()}

    return Job(
        lambda: approximation.law_coefficients(laws[20]),
        lambda: network_baselines.law_coefficients(laws[20]),
        accuracy=1e-9,
        claim=_growth(approximation.law_coefficients, laws),
    )


CASES = {
    "top-five": Case(images, top_five, 2, max_gigabytes=2.0, slow=True),
    "diagnostics": Case(images, all_diagnostics, None, max_gigabytes=2.0, slow=True),
    "coefficients": Case(_keep_probs, independent, None),
    "coefficients-dependent": Case(_keep_probs, dependent, None),
}
