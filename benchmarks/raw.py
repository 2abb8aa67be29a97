"""Raw features with biases, in float64, from weights drawn as PyTorch draws them."""

import functools
import itertools
import json
import os
import resource
import subprocess
import sys
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_digits, load_wine

import jaxdrop as jd
from benchmarks import raw_baselines as baselines
from benchmarks.cases import KEEP_PROB, Case, Claim, Job, best_seconds
from jaxdrop.data import load

_FILTER = jd.Dropout(keep_prob=KEEP_PROB)
_DECAY, _WIDTH = 1e-4, 40
_RATE_GOAL, _MOST_GIGABYTES = 100, 2.0


def start(*widths: int) -> Any:
    generator = np.random.default_rng(0)
    return tuple(
        (generator.uniform(-1, 1, (out, inputs)) / inputs**0.5, np.zeros(out))
        for inputs, out in itertools.pairwise(widths)
    )


def _digits(_: str) -> tuple[np.ndarray, np.ndarray]:
    x, labels = load_digits(return_X_y=True)
    return x / 16, np.eye(10)[labels]


def _wine(_: str) -> tuple[np.ndarray, np.ndarray]:
    x, labels = load_wine(return_X_y=True)
    return (x - x.mean(0)) / x.std(0), np.eye(3)[labels]


def rates(x: np.ndarray, y: np.ndarray, w0: Any, decay: float) -> np.ndarray:
    result = jd.verify(jax.random.key(0), jd.DeepLinear(x, y, _FILTER, weight_decay=decay), w0)
    return np.array([result.eigenvalue, result.simulated])


def verify(widths: tuple[int, ...], decay: float, t1: float, data: Any) -> Job:
    """The baseline is told how long the flow takes, and gets one rate where jaxdrop gets both."""
    w0 = start(*widths)
    plain = baselines.stiff_rate(w0, decay, "LSODA", 1e-4, t1)
    return Job(lambda: rates(*data, w0, decay), lambda: np.full(2, plain(*data, w0)), 1e-3)


def tenfold_samples(data: Any) -> Job:
    """What ten times the samples may cost: the job on a tenth of them, and one QR of them all."""
    many, w0 = [np.tile(part, (10, 1)) for part in data], start(64, 20, 10)

    def allowance() -> np.ndarray:
        np.linalg.qr(np.hstack(many), mode="r")
        return rates(*data, w0, 0.0)

    return Job(lambda: rates(*many, w0, 0.0), allowance, 1e-3)


def command(folder: str) -> Job:
    """Against the command on whitened data. Neither side keeps its compilations."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}

    def run(*options: str) -> tuple[float, float]:
        words = [sys.executable, "-m", "jaxdrop", "verify", folder, "--json", *options]
        report = json.loads(subprocess.check_output([*words, f"--width={_WIDTH}"], env=environment))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return report["difference"], peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)

    def memory(ours: tuple[float, float]) -> Claim:
        return f"the command peaks at {ours[1]:.2f} GB", ours[1] < _MOST_GIGABYTES

    raw = functools.partial(run, "--inputs=raw", "--bias", f"--weight-decay={_DECAY}")
    return Job(raw, run, 1e-3, lambda ours, theirs: max(ours[0], theirs[0]), memory)


def _fashion_limit(folder: str) -> Any:
    data = load(folder)
    x, y = data.x / data.full_scale, data.y
    problem = jd.DeepLinear(x, y, _FILTER, weight_decay=_DECAY).without_samples()
    limit = jd.gradient_flow(problem, start(x.shape[1], _WIDTH, y.shape[1])).weights
    return jax.device_get((problem, limit, baselines.second_moments(x, y)))


def rate(given: Any) -> Job:
    """Lanczos is stopped as soon as it is within 0.1% of the rate, or has taken the goal's time."""
    problem, limit, moments = jax.device_put(given)

    def ours() -> Any:
        return jd.sharp_rate(problem, limit).value

    def against_lanczos(value: Any) -> Claim:
        own = best_seconds(ours)
        least, products, seconds = baselines.lanczos_towards(
            1.001 * float(value), limit, moments, _DECAY, _RATE_GOAL * own
        )
        text = f"Lanczos is {least / value - 1:.1%} above it after {products:,} products"
        return f"{text}, {seconds / own:.0f}x the time", seconds >= _RATE_GOAL * own

    return Job(ours, None, 0.0, claim=against_lanczos)


_with = functools.partial
CASES = {
    "raw-digits": Case(_digits, _with(verify, (64, 20, 10), 0.0, 2e6), 10, slow=True),
    "raw-depth-3": Case(_wine, _with(verify, (13, 8, 8, 3), 1e-3, 1e8), 10),
    "raw-depth-4": Case(_wine, _with(verify, (13, 8, 8, 8, 3), 1e-3, 6e8), 10),
    "raw-tenfold-samples": Case(_digits, tenfold_samples, 1),
    "raw-command": Case(str, command, 0.1, slow=True),
    "raw-rate": Case(_fashion_limit, rate, None, slow=True),
}
