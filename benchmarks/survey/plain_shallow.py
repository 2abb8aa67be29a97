"""Plain alternatives for the shallow problem."""

from functools import partial
from operator import attrgetter
from typing import Any

import diffrax
import jax
import jax.numpy as jnp

import jaxdrop as jd
from benchmarks import shallow_baselines as baselines
from benchmarks.survey.inputs import Inputs
from benchmarks.survey.plain import Alternatives, Plain, jitted

_value, _weights = attrgetter("value"), attrgetter("weights")


def _given(i: Inputs, w: jd.Weights) -> tuple[Any, ...]:
    return tuple(w), i.problem.target, 1 / i.keep_prob - 1


def _whiten(x: Any, y: Any) -> Any:
    """By an SVD, since `eigh(x' x)` loses half the digits and cannot tell the rank."""
    left, values, right = jnp.linalg.svd(x, full_matrices=False)
    inverse = jnp.where(values > 1e-12 * values[0], 1 / values, 0)
    target = (y.T @ left * (inverse > 0)) @ right
    return target / jnp.linalg.norm(target), (right.T * inverse) @ right


def _shrinkage(target: Any, penalty: Any, width: Any) -> tuple[Any, Any, Any]:
    singular = jnp.linalg.svdvals(target)
    counts = jnp.arange(1, len(singular) + 1)
    thresholds = penalty * jnp.cumsum(singular) / (width + counts * penalty)
    rank = jnp.sum(singular > thresholds)
    return singular, thresholds[rank - 1], rank


def _minimum_risk(target: Any, penalty: Any, width: Any) -> Any:
    singular, threshold, _ = _shrinkage(target, penalty, width)
    shrunk = jnp.maximum(singular - threshold, 0)
    return jnp.sum((singular - shrunk) ** 2) + threshold * shrunk.sum()


def _explicit_rate(target: Any, penalty: Any, width: Any) -> Any:
    singular, threshold, rank = _shrinkage(target, penalty, width)
    return 2 * (threshold - jnp.append(singular, 0)[rank])


def _closed_form(function: Any, i: Inputs) -> Plain:
    return Plain(jitted(function, i.problem.target, 1 / i.keep_prob - 1, i.problem.width))


def _normal_like(key: Any, w: Any, std: Any) -> Any:
    keys = jax.random.split(key)
    return [std * jax.random.normal(own, leaf.shape) for own, leaf in zip(keys, w, strict=True)]


def _balance(w1: Any, w2: Any) -> Any:
    scale = (jnp.sum(w2**2, 0) / jnp.sum(w1**2, 1)) ** 0.25
    return w1 * scale[:, None], w2 / scale


def _lanczos(ours: Any, rates: int, i: Inputs) -> Plain:
    """One of the `rates` that the job needs, without the cost of finding its minimizer."""
    return Plain(partial(baselines.lanczos_rate, *_given(i, i.minimizer)), ours, share=1 / rates)


def _dense(ours: Any, i: Inputs) -> Plain | None:
    call = partial(baselines.dense_spectrum, *_given(i, i.minimizer))
    return None if i.large else Plain(call, ours)


def _with_zeros(spectrum: jd.Spectrum) -> Any:
    return jnp.pad(spectrum.expanded(), (int(spectrum.zeros), 0))


def _tsit5(i: Inputs, ours: Any = None, t1: float | None = None) -> Plain:
    """By default to where our flow has converged."""
    t1 = t1 or float(jd.gradient_flow(i.problem, i.start).times[-1])
    return Plain(partial(baselines.tsit5_flow, *_given(i, i.start), t1, 1e-7), ours, 1e-5)


def _flow_slope(w0: Any, target: Any, penalty: Any, t1: Any) -> Any:
    """Right to 2e-8, where ours is right to 5e-9."""

    def outcome(w0: Any) -> Any:
        adjoint = diffrax.RecursiveCheckpointAdjoint()
        given = baselines.risk, w0, (target, penalty), t1, 1e-9
        return jnp.sum(baselines.tsit5(*given, adjoint=adjoint, max_steps=4096)[1] ** 2)

    return jax.grad(outcome)(w0)


def _simulated(ours: Any, i: Inputs) -> Plain:
    """A slope just before rounding sets in. It is far rougher than our rate."""
    times = jd.gradient_flow(i.problem, i.start).times[-1] * jnp.array([0.5, 0.6])
    return Plain(lambda: baselines.tsit5_rate(*_given(i, i.start), times)[1], ours, 0.3)


def _slope(times: Any, norms: Any) -> Any:
    return -jnp.polyfit(times, jnp.log(norms), 1, w=1.0 * (times >= 0.9 * times[-1]))[0]


def _predict(i: Inputs) -> Plain:
    predictor = jd.unwhiten(i.whitening, i.problem, i.start)
    given = *predictor.weights, predictor.bias, i.table[0]
    return Plain(jitted(lambda w1, w2, bias, x: x @ (w2 @ w1).T + bias, *given))


ALTERNATIVES: Alternatives = {
    "whiten": lambda i: Plain(jitted(_whiten, *i.table), attrgetter("target", "transform")),
    "unwhiten": lambda i: Plain(
        jitted(
            lambda w1, w2, transform, scale: (w1 @ transform, scale * w2),
            *(*i.start, i.whitening.transform, i.whitening.scale),
        ),
        _weights,
    ),
    "Predictor.__call__": _predict,
    "minimum_risk": partial(_closed_form, _minimum_risk),
    "explicit_rate": partial(_closed_form, _explicit_rate),
    "sample_minimizer": _tsit5,
    "sample_weights": lambda i: Plain(jitted(_normal_like, i.key, i.start, i.number), None),
    "balance": lambda i: Plain(jitted(_balance, *i.start)),
    "imbalance": lambda i: Plain(
        jitted(lambda a, b: jnp.sum(b**2, 0) - jnp.sum(a**2, 1), *i.start)
    ),
    "risk": lambda i: Plain(jitted(baselines.risk, *_given(i, i.minimizer))),
    "sharp_rate": partial(_lanczos, _value, 1),
    "sharp_rate of any risk": partial(_lanczos, _value, 1),
    "slowest_mode": partial(_lanczos, _value, 1),
    "descent_rate": partial(_lanczos, attrgetter("smallest"), 1),
    "slowdown": partial(_lanczos, attrgetter("rate"), 2),
    "rate_spread": partial(_lanczos, None, 32),
    "best_keep_prob": partial(_lanczos, None, 129),
    "normal_spectrum": partial(_dense, _with_zeros),
    "geometry": partial(_dense, None),
    "gradient_flow": partial(_tsit5, ours=_weights),
    "gradient_flow to t1": lambda i: _tsit5(i, _weights, 30 * i.number),
    "gradient_flow under grad": lambda i: Plain(
        jitted(_flow_slope, *_given(i, i.start), 10 * i.number), accuracy=1e-7
    ),
    "simulated_rate": partial(_simulated, _value),
    "verify": partial(_simulated, attrgetter("simulated")),
    "gradient_descent": lambda i: Plain(
        partial(baselines.descent(1009), *_given(i, i.start), i.step_size), _weights
    ),
    "window_fit": lambda i: Plain(jitted(_slope, i.run.times, i.run.gradient_norms), _value, 1e-2),
}
