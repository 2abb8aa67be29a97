"""The cases of the report on a device. Their data are seeded, and `large` on an accelerator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdrop as jd
from benchmarks import networks, raw, raw_baselines
from benchmarks import shallow_baselines as baselines
from benchmarks.cases import KEEP_PROB, Case, Job
from benchmarks.lanczos import ACCURACY, lanczos_job, rate_job
from jaxdrop.rates.runs import Run


def _target(outputs: int, inputs: int, dtype: str) -> jax.Array:
    """Its singular values fall by a factor of about three, as those of a classifier's do."""
    target = np.random.default_rng(0).normal(size=(outputs, inputs))
    target *= np.linspace(1, 0.3, outputs)[:, None]
    return jnp.asarray(target / np.linalg.norm(target), dtype)


def _shallow(target: jax.Array, width: int, keep_prob: Any = KEEP_PROB) -> jd.ShallowLinear:
    return jd.ShallowLinear(target, width, jd.Dropout(keep_prob=keep_prob))


def rate(dtype: str, large: bool) -> Job:
    outputs, inputs, width = (500, 16384, 1024) if large else (100, 1024, 400)
    problem = _shallow(_target(outputs, inputs, dtype), width)
    w = jd.sample_minimizer(jax.random.key(0), problem, scale_std=0.2)
    return rate_job(problem, w)


def many_rates(dtype: str, large: bool) -> Job:
    """Each at its own keep probability and minimizer."""
    outputs, inputs, width = (10, 784, 40) if large else (10, 64, 20)
    target, keep_probs = _target(outputs, inputs, dtype), jnp.linspace(0.5, 0.9, 1024, dtype=dtype)
    keep_probs = jax.random.permutation(jax.random.key(1), keep_probs)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None, 0))
    def minimizers(key: jax.Array, target: jax.Array, keep_prob: jax.Array) -> Any:
        return tuple(jd.sample_minimizer(key, _shallow(target, width, keep_prob), scale_std=0.5))

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None, 0))
    def rates(w: Any, target: jax.Array, keep_prob: jax.Array) -> jax.Array:
        return jd.sharp_rate(_shallow(target, width, keep_prob), w).value

    w = minimizers(jax.random.split(jax.random.key(0), len(keep_probs)), target, keep_probs)
    size = f"{width * (inputs + outputs):,} weights each"
    return lanczos_job(
        lambda: rates(w, target, keep_probs), lambda: w, target, 1 / keep_probs - 1, size
    )


def flow(dtype: str, large: bool) -> Job:
    outputs, inputs, width = (100, 32768, 512) if large else (10, 784, 40)
    problem, t1 = _shallow(_target(outputs, inputs, dtype), width), 100.0
    w0 = jd.sample_weights(jax.random.key(1), problem, std=2 / inputs**0.5)
    accuracy = ACCURACY[dtype]
    constants = jnp.array([1 / KEEP_PROB - 1, t1, accuracy / 10], dtype)
    return Job(
        lambda: jd.gradient_flow(problem, w0, t1=t1).weights,
        functools.partial(baselines.tsit5_flow, tuple(w0), problem.target, *constants),
        accuracy,
        claim=(f"{width * (inputs + outputs):,} weights", True),
    )


def raw_verify(dtype: str, large: bool) -> Job:
    """Correlated features with an offset. The baseline is in float64, and is told when to stop."""
    samples, widths = 2**21 if large else 2**16, (64, 20, 10)
    keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.normal(keys[0], (samples, 64)) * jnp.geomspace(1, 0.1, 64)[None]
    x = x @ jax.random.orthogonal(keys[1], 64) + 0.1
    y = x @ jax.random.normal(keys[2], (64, 10)) / 4 + jax.random.normal(keys[3], (samples, 10))
    w0 = raw.start(*widths)
    given = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), (x, y, w0))

    @functools.cache
    def plain() -> Callable[..., float]:
        return raw_baselines.stiff_rate(w0, 0.0, "LSODA", 1e-4, 20 / raw.rates(*given, 0.0)[0])

    return Job(
        lambda: raw.rates(*given, 0.0),
        lambda: np.full(2, plain()(x, y, w0)),
        2e-3,
        claim=(f"{samples:,} samples, 1,510 weights", True),
    )


def monte_carlo(dtype: str, large: bool) -> Job:
    """Dropout on a random ReLU network, at equal standard error."""
    (hidden, batch), generator = (4096, 512) if large else (256, 128), np.random.default_rng(0)
    w = networks.random_layers(generator, hidden, dtype)
    data = generator.normal(size=(batch, 784)).astype(dtype), generator.integers(10, size=batch)
    given = networks.Trained(data, {("dropout", KEEP_PROB): w})
    return networks.equal_error("dropout", KEEP_PROB, batch, given, chunks=(1024 if large else 1,))


def sweep(dtype: str, large: bool) -> Job:
    """The baseline is Tsit5 and then Lanczos, under `vmap`: one rate where jaxdrop gets both."""
    target, width, seeds = _target(10, 784, dtype), 20, 32 if large else 2
    keep_probs = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85]
    runs = [
        Run(width, p, "dropout", True, "near", 1e-3, s) for p in keep_probs for s in range(seeds)
    ]
    penalties = jnp.array([1 / run.keep_prob - 1 for run in runs], dtype)
    flows = jax.jit(jax.vmap(baselines.tsit5_flow, (0, None, 0, 0, None)))

    def ours() -> np.ndarray:
        table = jd.sweep(target, widths=width, keep_probs=keep_probs, seeds=seeds, starts="near")
        return np.where(table.agrees, table.eigenvalue, np.nan)

    @functools.cache
    def told() -> Any:
        starts = [tuple(run.draw(run.problem(target))[0]) for run in runs]
        w0 = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts)
        return (
            w0,
            target,
            penalties,
            jnp.nan_to_num(jnp.asarray(10 / ours(), dtype)),
            jnp.asarray(1e-5, dtype),
        )

    size = f"{len(runs)} runs of 15,880 weights"
    return lanczos_job(ours, lambda: flows(*told()), target, penalties, size)


def _precisely(job: Callable[[str, bool], Job], dtype: str, large: bool) -> Job:
    # A GPU's default is TF32, which would not be the dtype that jaxdrop works in.
    jax.config.update("jax_default_matmul_precision", "highest")
    return job(dtype, large)


_JOBS = {
    "rate": rate,
    "flow": flow,
    "1024-rates": many_rates,
    "monte-carlo": monte_carlo,
    "raw-verify": raw_verify,
    "sweep": sweep,
}
# The most important first.
CASES = {
    f"{name}-{dtype}": Case(str, functools.partial(_precisely, job, dtype), least_ratio=2)
    for dtype in ACCURACY
    for name, job in _JOBS.items()
}
