"""Both rates on digits as a plain script: Tsit5, the slope of its gradient, and `jax.hessian`."""

import json
import sys

import numpy as np
from sklearn.datasets import load_digits

from benchmarks.cases import KEEP_PROB
from benchmarks.shallow_baselines import Pair, dense_spectrum, tsit5_rate

_WIDTH, _PENALTY = 40, 1 / KEEP_PROB - 1
# By then the eigenvalue is right to 1e-6, though the gradient's slope is still 2% off.
_TIMES = np.array([2700.0, 3000.0])


def rates(w0: Pair) -> dict[str, float]:
    x, labels = load_digits(return_X_y=True)
    left, values, right = np.linalg.svd(x, full_matrices=False)
    kept = values > 1e-9 * values[0]
    target = np.eye(10)[labels].T @ left[:, kept] @ right[kept]
    target /= np.linalg.norm(target)
    limit, simulated = tsit5_rate(w0, target, _PENALTY, _TIMES)
    spectrum = np.asarray(dense_spectrum(limit, target, _PENALTY))
    return {"eigenvalue": spectrum[spectrum > 1e-5][0], "simulated": float(simulated)}


if __name__ == "__main__":
    with np.load(sys.argv[1]) as start:
        print(json.dumps(rates((start["w1"], start["w2"]))))
