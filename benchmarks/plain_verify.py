"""Both rates on digits as a plain script: Tsit5, the slope of its gradient, and `jax.hessian`."""

import json
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

from benchmarks.cases import KEEP_PROB
from benchmarks.shallow_baselines import Pair, dense_spectrum, risk

_WIDTH, _PENALTY = 40, 1 / KEEP_PROB - 1
# By then the eigenvalue is right to 1e-6, though the gradient's slope is still 2% off.
_TIMES = np.array([2700.0, 3000.0])


@jax.jit
def _flow(w0: Pair, target: jax.Array) -> tuple[Pair, jax.Array]:
    def field(t: jax.Array, w: Pair, args: None) -> Pair:
        return jax.tree.map(jnp.negative, jax.grad(risk)(w, target, _PENALTY))

    w1, w2 = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0.0,
        t1=_TIMES[-1],
        dt0=None,
        y0=w0,
        saveat=diffrax.SaveAt(ts=_TIMES),
        stepsize_controller=diffrax.PIDController(rtol=1e-13, atol=1e-15),
        max_steps=None,
        adjoint=diffrax.ForwardMode(),
    ).ys
    first, second = jax.vmap(field, (None, 0, None))(0.0, (w1, w2), None)
    logs = jnp.log((first**2).sum((1, 2)) + (second**2).sum((1, 2))) / 2
    return (w1[-1], w2[-1]), -jnp.diff(logs)[0] / jnp.diff(_TIMES)[0]


def rates(w0: Pair) -> dict[str, float]:
    x, labels = load_digits(return_X_y=True)
    left, values, right = np.linalg.svd(x, full_matrices=False)
    kept = values > 1e-9 * values[0]
    target = np.eye(10)[labels].T @ left[:, kept] @ right[kept]
    target /= np.linalg.norm(target)
    limit, simulated = _flow(w0, target)
    spectrum = np.asarray(dense_spectrum(limit, target, _PENALTY))
    return {"eigenvalue": spectrum[spectrum > 1e-5][0], "simulated": float(simulated)}


if __name__ == "__main__":
    with np.load(sys.argv[1]) as start:
        print(json.dumps(rates((start["w1"], start["w2"]))))
