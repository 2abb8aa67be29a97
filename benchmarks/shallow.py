"""The shallow problem in float64, on Fashion-MNIST or on a seeded random target."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxdrop as jd
from benchmarks import shallow_baselines as baselines
from benchmarks import stiff_baselines
from benchmarks.cases import KEEP_PROB, Case, Job
from benchmarks.lanczos import rate_job
from jaxdrop.data import load, load_digits

PENALTY = (1 - KEEP_PROB) / KEEP_PROB


def whitened(folder: str) -> np.ndarray:
    data = load(folder)
    return np.asarray(jd.whiten(data.x, data.y).target)


def _random_target(shape: tuple[int, int], folder: str) -> np.ndarray:
    target = np.random.default_rng(0).normal(size=shape)
    return target / np.linalg.norm(target)


def _case(
    job: Callable[[jd.ShallowLinear], Job],
    width: int,
    least_ratio: float | None,
    shape: tuple[int, int] | None = None,
    **limits: Any,
) -> Case:
    return Case(
        whitened if shape is None else functools.partial(_random_target, shape),
        lambda target: job(jd.ShallowLinear(target, width, jd.Dropout(keep_prob=KEEP_PROB))),
        least_ratio,
        **limits,
    )


def _minimizer(problem: jd.ShallowLinear, scale_std: float = 0.0) -> jd.Weights:
    return jd.sample_minimizer(jax.random.key(0), problem, scale_std=scale_std)


def _near_start(problem: jd.ShallowLinear) -> jd.Weights:
    return jd.sample_weights(jax.random.key(1), problem, std=1e-3, around=_minimizer(problem))


def _gaussian_start(problem: jd.ShallowLinear) -> jd.Weights:
    return jd.sample_weights(jax.random.key(1), problem, std=0.1)


def rate(scale_std: float, problem: jd.ShallowLinear) -> Job:
    return rate_job(problem, _minimizer(problem, scale_std))


def rate_at_limit(problem: jd.ShallowLinear) -> Job:
    return rate_job(problem, jd.gradient_flow(problem, _gaussian_start(problem)).weights)


def confirmation(scale_std: float, problem: jd.ShallowLinear) -> Job:
    """Not a race: the simulated rate stands as the baseline, to check the value at full size."""
    w = _minimizer(problem, scale_std)
    return Job(
        lambda: jd.sharp_rate(problem, w).value,
        lambda: jd.simulated_rate(jax.random.key(2), problem, w).value,
        accuracy=1e-3,
    )


def spectrum(scale_std: float, problem: jd.ShallowLinear) -> Job:
    w = _minimizer(problem, scale_std)

    def gap(ours: np.ndarray, theirs: np.ndarray) -> float:
        return float(np.max(np.abs(np.pad(ours, (len(theirs) - len(ours), 0)) - theirs)))

    return Job(
        lambda: jd.normal_spectrum(problem, w).expanded(),
        lambda: baselines.dense_spectrum(tuple(w), problem.target, PENALTY),
        accuracy=1e-9,
        gap=gap,
    )


def flow(start: Callable, t1: float, accuracy: float, problem: jd.ShallowLinear) -> Job:
    # Tsit5 is held back by stability, not accuracy: a looser rtol saves it no steps.
    w0 = start(problem)
    return Job(
        lambda: jd.gradient_flow(problem, w0, t1=t1).weights,
        lambda: baselines.tsit5_flow(tuple(w0), problem.target, PENALTY, t1, accuracy / 10),
        accuracy,
    )


def stiff_flow(_: str) -> Job:
    """On digits, where a dense Hessian is small enough for SciPy. The fastest solver counts."""
    data, t1, accuracy = load_digits(), 6000.0, 1e-5
    target = jd.whiten(data.x, data.y).target
    problem = jd.ShallowLinear(target, 20, jd.Dropout(keep_prob=KEEP_PROB))
    given = tuple(w0 := _gaussian_start(problem)), target, PENALTY
    solvers = {
        **{name: stiff_baselines.scipy_flow(name, *given) for name in ("LSODA", "BDF")},
        "Kvaerno5": functools.partial(stiff_baselines.kvaerno_flow, *given),
        "Tsit5": functools.partial(baselines.tsit5_flow, *given),
    }

    def seconds(solve: Callable[[float, float], Any]) -> float:
        jax.block_until_ready(solve(1e-3, accuracy))  # to compile
        return timeit.timeit(lambda: jax.block_until_ready(solve(t1, accuracy)), number=1)

    times = {name: seconds(solve) for name, solve in solvers.items()}
    return Job(
        lambda: jd.gradient_flow(problem, w0, t1=t1).weights,
        functools.partial(solvers[min(times, key=times.get)], t1, accuracy),
        accuracy,
        claim=(", ".join(f"{name} {time:.2f} s" for name, time in times.items()), True),
    )


def tiny_flow(problem: jd.ShallowLinear) -> Job:
    w0 = _gaussian_start(problem)
    return Job(
        lambda: jd.gradient_flow(problem, w0, t1=100.0).weights,
        lambda: baselines.lsoda_flow(tuple(w0), problem.target, PENALTY, 100.0),
        accuracy=1e-4,
    )


def descent(problem: jd.ShallowLinear) -> Job:
    w0, steps = _near_start(problem), 20_000
    plain = baselines.descent(steps)
    return Job(
        lambda: jd.gradient_descent(problem, w0, step_size=0.01, steps=steps).weights,
        lambda: plain(tuple(w0), problem.target, PENALTY, 0.01),
        accuracy=1e-10,
    )


def input_size(problem: jd.ShallowLinear) -> Job:
    """What ten times the inputs may cost: the rate with a tenth of them, and the larger SVD."""
    left, singular, right = np.linalg.svd(problem.target, full_matrices=False)
    inputs = problem.target.shape[1] // 10
    short = np.linalg.qr(right[:, :inputs].T)[0].T
    small = jd.ShallowLinear((left * singular) @ short, problem.width, problem.filter)
    w, small_w = _minimizer(problem, 0.5), _minimizer(small, 0.5)
    svd = jax.jit(functools.partial(jax.numpy.linalg.svd, full_matrices=False))

    def allowance() -> Any:
        jax.block_until_ready(svd(problem.target))
        return jd.sharp_rate(small, small_w).value

    return Job(lambda: jd.sharp_rate(problem, w).value, allowance, accuracy=1e-9)


_with = functools.partial
_LARGE = {"width": 400, "shape": (100, 1024), "max_gigabytes": 2.0, "slow": True}

CASES = {
    "rate-balanced": _case(_with(rate, 0.0), 40, 100),
    "rate-unbalanced": _case(_with(rate, 0.5), 40, 20),
    "rate-gaussian-limit": _case(rate_at_limit, 40, 20, slow=True),
    "flow-near": _case(_with(flow, _near_start, 500.0, 1e-6), 40, 10),
    "flow-stiff": Case(str, stiff_flow, 10, slow=True),
    "descent": _case(descent, 40, 15),
    "spectrum-balanced": _case(_with(spectrum, 0.0), 40, 300, shape=(10, 64)),
    "spectrum-unbalanced": _case(_with(spectrum, 0.5), 40, 30, shape=(10, 64)),
    "large-balanced": _case(_with(rate, 0.0), least_ratio=20, **_LARGE),
    "large-unbalanced": _case(_with(rate, 0.5), least_ratio=20, **_LARGE),
    "large-balanced-simulated": _case(_with(confirmation, 0.0), least_ratio=None, **_LARGE),
    "large-unbalanced-simulated": _case(_with(confirmation, 0.5), least_ratio=None, **_LARGE),
    "tenfold-inputs": _case(input_size, 400, 1, shape=(100, 10240)),
    "tiny-flow": _case(tiny_flow, 3, None, shape=(2, 3)),
}
