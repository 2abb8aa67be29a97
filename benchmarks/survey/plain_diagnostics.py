"""Plain alternatives for the diagnostics."""

from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.special
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, eigsh

from benchmarks.survey.inputs import Inputs, loss
from benchmarks.survey.plain import Alternatives, Plain, jitted
from benchmarks.survey.plain_networks import descended, draw, mean_loss, outputs


def _top_five(ours: Any, points: int, i: Inputs) -> Plain:
    """At one of the `points` of the job."""
    point, unravel = ravel_pytree(i.weights)

    @jax.jit
    def product(point: Any, data: Any, vector: Any) -> Any:
        return jax.jvp(jax.grad(lambda v: mean_loss(unravel(v), data)), (point,), (vector,))[1]

    def times(vector: np.ndarray) -> np.ndarray:
        return np.asarray(product(point, i.data, vector))

    hessian = LinearOperator((len(point),) * 2, times, dtype=float)
    return Plain(lambda: eigsh(hessian, 5, which="LA", tol=1e-6)[0][::-1], ours, share=1 / points)


def _transport(w: Any, data: Any, step_size: Any) -> tuple[Any, Any, Any]:
    def end_of(w: Any) -> Any:
        return jax.lax.scan(lambda w, _: (descended(w, step_size, data), None), w, length=53)[0]

    end, moved = jax.jvp(end_of, (w,), (w,))
    bent = jax.jvp(lambda v: jax.grad(mean_loss)(v, data), (end,), (moved,))[1]
    hessian = jax.jvp(jax.grad(lambda v: mean_loss(end_of(v), data)), (w,), (w,))[1]
    return moved, jax.vjp(end_of, w)[1](bent)[0], hessian


def _variances(gradients: Any) -> Any:
    rows = jax.vmap(lambda gradient: ravel_pytree(gradient)[0])(gradients)
    rows -= rows.mean(axis=0)
    gram = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows
    return jnp.linalg.eigh(gram / len(rows))[0][::-1]


def _example_noise(w: Any, data: Any) -> Any:
    return _variances(jax.vmap(jax.grad(loss), (None, 0))(w, data))


def _mask_noise(key: Any, w: Any, data: Any, keep_prob: Any) -> Any:
    masks = draw(key, keep_prob, 307, len(w[0]))
    return _variances(jax.vmap(partial(jax.grad(mean_loss), w, data))(masks))


def _imhof(gradient: np.ndarray, variances: np.ndarray) -> float:
    """Imhof's (1961) integral for a quadratic form in normal variables."""
    kept = variances > 0
    variances, signal = variances[kept], gradient[kept] ** 2

    def integrand(u: float) -> float:
        scaled = 1 + (variances * u) ** 2
        angle = np.sum(np.arctan(variances * u) + signal * u * (1 / scaled - 1)) / 2
        log_radius = np.sum(np.log(scaled) / 4 + signal * variances * u**2 / scaled / 2)
        return np.sin(angle) * np.exp(-log_radius) / u

    return 0.5 + scipy.integrate.quad(integrand, 0, np.inf, limit=500)[0] / np.pi


def _beta_natural(means: np.ndarray) -> np.ndarray:
    """Newton's method on all pairs at once, from the usual guess."""
    digamma, trigamma = scipy.special.digamma, partial(scipy.special.polygamma, 1)
    shapes = 0.5 + np.exp(means) / (2 * (1 - np.exp(means).sum(axis=1, keepdims=True)))
    for _ in range(50):
        total = shapes.sum(axis=1, keepdims=True)
        if np.abs(misfit := digamma(shapes) - digamma(total) - means).max() < 1e-13:
            break
        hessians = trigamma(shapes)[:, None] * np.eye(2) - trigamma(total)[:, None]
        shapes = shapes - np.linalg.solve(hessians, misfit[..., None])[..., 0]
    return shapes - 1


def _capacity(w: Any, x: Any) -> Any:
    logits, slopes = jax.jvp(lambda v: outputs(v, x), (w,), (w,))
    chances = jax.nn.softmax(logits)
    return jnp.mean(jnp.sum(chances * slopes**2, 1) - jnp.sum(chances * slopes, 1) ** 2)


def _flatness(points: Any) -> Any:
    squares = jnp.linalg.svdvals(points - points.mean(axis=0)) ** 2
    return squares[-1] / squares.sum()


def _first_values(result: Any) -> Any:
    return result.values[0]


ALTERNATIVES: Alternatives = {
    "top_eigenvalues": partial(_top_five, attrgetter("values"), 1),
    "top_eigenvalues_along": partial(_top_five, _first_values, 2),
    "spectrum_trace": partial(_top_five, _first_values, 3),
    "transport": lambda i: Plain(
        jitted(_transport, i.weights, i.data, i.step_size),
        attrgetter("moved", "pulled_back", "hessian"),
    ),
    "example_noise": lambda i: Plain(
        jitted(_example_noise, i.weights, i.data), attrgetter("variances")
    ),
    "mask_noise": lambda i: Plain(
        jitted(_mask_noise, i.key, i.weights, i.data, i.keep_prob), attrgetter("variances"), 0.3
    ),
    "GradientNoise.lengthening": lambda i: Plain(
        partial(_imhof, *jax.device_get((i.noise.components, i.noise.variances)))
    ),
    "gaussian_lengthening": lambda i: Plain(partial(_imhof, *jax.device_get(i.gradient_and_noise))),
    "fisher_rao_capacity": lambda i: Plain(jitted(_capacity, i.weights, i.data[0])),
    "Beta.natural": lambda i: Plain(partial(_beta_natural, np.asarray(i.beta_mean))),
    "flatness": lambda i: Plain(jitted(_flatness, i.table[1])),
}
