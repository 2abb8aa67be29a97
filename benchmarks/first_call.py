"""Prints the seconds that a function's first call takes on a new shape, and its answer."""

import json
import sys
import time

import jax
import numpy as np

import jaxdrop as jd

_KEY = jax.random.key(0)
CALLS = {
    "rate": lambda problem, w, w0: jd.sharp_rate(problem, w).value,
    "flow": lambda problem, w, w0: jd.gradient_flow(problem, w0).weights.w2[0, 0],
    "verify": lambda problem, w, w0: jd.verify(_KEY, problem, w0).eigenvalue,
}


def first_call(name: str, width: int) -> tuple[float, float]:
    target = np.random.default_rng(0).normal(size=(10, 64)) / 25
    problem = jd.ShallowLinear(target, width, jd.Dropout(keep_prob=0.7))
    starts = jd.sample_minimizer(_KEY, problem), jd.sample_weights(_KEY, problem, std=0.1)
    jax.block_until_ready(starts)
    start = time.perf_counter()
    answer = float(CALLS[name](problem, *starts))
    return time.perf_counter() - start, answer


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(json.dumps(first_call(sys.argv[1], 20)))
