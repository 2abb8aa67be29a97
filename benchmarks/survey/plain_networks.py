"""Plain alternatives for the survey's tanh network, its tree, and its random models."""

from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxdrop as jd
from benchmarks import network_baselines, shallow_baselines
from benchmarks.survey.inputs import Inputs
from benchmarks.survey.plain import Alternatives, Plain, jitted


def outputs(w: Any, x: Any, mask: Any = 1.0) -> Any:
    return (jnp.tanh(x @ w[0].T) * mask) @ w[1].T


def mean_loss(w: Any, data: Any, mask: Any = 1.0) -> Any:
    return jnp.sum((outputs(w, data[0], mask) - data[1]) ** 2) / len(data[0])


def draw(key: Any, keep_prob: Any, *shape: int) -> Any:
    return jax.random.bernoulli(key, keep_prob, shape) / keep_prob


def _every_mask(units: int, keep_prob: Any) -> tuple[Any, Any]:
    bits = (jnp.arange(2**units)[:, None] >> jnp.arange(units)) & 1
    return bits / keep_prob, jnp.where(bits, keep_prob, 1 - keep_prob).prod(axis=1)


def _enumerated(w: Any, data: Any, keep_prob: Any) -> Any:
    masks, chances = _every_mask(len(w[0]), keep_prob)
    return chances @ jax.vmap(partial(mean_loss, w, data))(masks)


def _readout(w: Any, data: Any, keep_prob: Any) -> Any:
    power = jnp.mean(jnp.tanh(data[0] @ w[0].T) ** 2, axis=0)
    return mean_loss(w, data) + (1 / keep_prob - 1) * jnp.sum(w[1] ** 2 @ power)


def _deep(i: Inputs) -> Plain:
    x, y = i.data
    moments = x.T @ x / len(x), x.T @ y / len(x), jnp.sum(y**2) / len(x)
    return Plain(partial(network_baselines.deep_risk, i.weights, moments, i.keep_prob))


def _tree_risk(i: Inputs) -> Any:
    tree, paths = i.tree, i.tree.paths

    def risk(w: Any, x: Any, y: Any) -> Any:
        products, spread = w[paths].prod(axis=1), i.keep_prob ** -paths.shape[1]
        squares = spread * (x @ x) * (products @ products)
        return (jnp.sum(y**2) - 2 * x @ y @ products + squares) / len(x)

    return risk, tree.x, tree.y


def _tree(i: Inputs) -> Plain:
    risk, *data = _tree_risk(i)
    return Plain(jitted(risk, i.tree_start, *data))


def _tree_spectrum(count: int | None, ours: Any, i: Inputs) -> Plain:
    (risk, *data), limit = _tree_risk(i), jd.tree_limit(i.tree, i.tree_start).weights

    def values(*args: Any) -> Any:
        return jnp.linalg.eigvalsh(jax.hessian(risk)(*args))[-len(i.tree.paths) :][:count]

    return Plain(jitted(values, limit, *data), ours)


def _tree_limit(i: Inputs) -> Plain:
    """Descent with a step small enough to end within 1% of the flow's limit."""
    risk, *data = _tree_risk(i)

    def descend(w: Any, *data: Any) -> Any:
        gradient = partial(jax.grad(risk), x=data[0], y=data[1])
        return jax.lax.while_loop(
            lambda pair: pair[1] @ pair[1] > 1e-12,
            lambda pair: (later := pair[0] - 1e-3 * pair[1], gradient(later)),
            (w, gradient(w)),
        )[0]

    return Plain(jitted(descend, i.tree_start, *data), attrgetter("weights"), 1e-2)


def _hessian_times(w: Any, data: Any, mask: Any) -> Any:
    return jax.jvp(lambda v: jax.grad(mean_loss)(v, data, mask), (w,), (w,))[1]


def _monte_carlo(quantity: Any, ours: Any, i: Inputs) -> Plain:
    """Its share is that of the masks that it needs for the standard error of `ours(inputs)`."""

    def estimate(key: Any, w: Any, data: Any, keep_prob: Any) -> Any:
        values = jax.vmap(partial(quantity, w, data))(draw(key, keep_prob, 1009, len(w[0])))
        return jax.tree.map(partial(jnp.mean, axis=0), values), jax.tree.map(
            lambda leaf: jnp.var(leaf, axis=0) / len(leaf), values
        )

    call = jitted(estimate, i.key, i.weights, i.data, i.keep_prob)
    theirs = sum(map(np.sum, jax.tree.leaves(call()[1])))
    own = sum(np.sum(error**2) for error in jax.tree.leaves(ours(i).standard_error))
    return Plain(lambda: call()[0], lambda r: getattr(r, "value", r), 0.1, float(own / theirs))


_risk = partial(_monte_carlo, mean_loss, lambda i: jd.estimate_risk(i.key, i.network, i.weights))


def _flow(t1: float, rtol: float, i: Inputs) -> Plain:
    """At an `rtol` that is about as accurate as our flow."""

    def end(w: Any, data: Any, t1: Any) -> Any:
        return shallow_baselines.last(shallow_baselines.tsit5(mean_loss, w, (data,), t1, rtol))

    return Plain(jitted(end, i.weights, i.data, t1), attrgetter("weights"), 100 * rtol)


def descended(w: Any, step_size: Any, *loss_args: Any) -> Any:
    return jax.tree.map(lambda a, b: a - step_size * b, w, jax.grad(mean_loss)(w, *loss_args))


def _descent(w: Any, data: Any, step_size: Any) -> Any:
    return jax.lax.fori_loop(0, 1009, lambda _, w: descended(w, step_size, data), w)


def _sgd(key: Any, w: Any, data: Any, keep_prob: Any, step_size: Any) -> Any:
    def step(w: Any, key: Any) -> tuple[Any, None]:
        batch_key, mask_key = jax.random.split(key)
        rows = jax.random.randint(batch_key, (7,), 0, len(data[0]))
        batch, mask = (data[0][rows], data[1][rows]), draw(mask_key, keep_prob, len(w[0]))
        return descended(w, step_size, batch, mask), None

    return jax.lax.scan(step, w, jax.random.split(key, 1009))[0]


def _jackknife(times: np.ndarray, curves: np.ndarray) -> float:
    mean, guess = curves.mean(axis=0), (1.0, 1.0, 1.0)
    fits = [
        scipy.optimize.curve_fit(lambda t, a, b, c: a * np.exp(-b * t) + c, times, curve, guess)[0]
        for curve in (mean, *(mean + (mean - curves) / (len(curves) - 1)))
    ]
    return fits[0][1]


def _moments(w: Any, x: Any, keep_prob: Any) -> tuple[Any, Any]:
    masks, chances = _every_mask(len(w[0]), keep_prob)
    mean = chances @ (values := outputs(w, x, masks))
    return mean, chances @ (values - mean) ** 2


def _audit(w: Any, inputs: Any, keep_prob: Any) -> tuple[Any, Any]:
    means, variances = jax.vmap(_moments, (None, 0, None))(w, inputs, keep_prob)
    return means, variances.sum(axis=1)


def _blow_up(key: Any, w: Any, x: Any, keep_prob: Any) -> Any:
    subsets, _ = _every_mask(len(w[0]), 1.0)
    coefficients = jnp.where(subsets, 1 / keep_prob, 1 - 1 / keep_prob).prod(axis=1)
    masks = subsets * jax.random.bernoulli(key, keep_prob, (7, *subsets.shape))
    return jnp.mean(coefficients @ outputs(w, x, masks), axis=0)


def _blow_up_moments(w: Any, x: Any, keep_prob: Any) -> tuple[Any, Any]:
    """Each subset's first two moments, by a pass over the table for each block."""
    subsets, _ = _every_mask(len(w[0]), 1.0)
    coefficients = jnp.where(subsets, 1 / keep_prob, 1 - 1 / keep_prob).prod(axis=1)
    table = jnp.stack([values := outputs(w, x, subsets), values**2], axis=1)
    mix = jnp.array([[1, 0], [1 - keep_prob, keep_prob]])
    for block in range(len(w[0])):
        table = (mix @ table.reshape(-1, 2, table[: 2**block].size)).reshape(table.shape)
    return coefficients @ table[:, 0], coefficients**2 @ (table[:, 1] - table[:, 0] ** 2) / 7


def _copies_needed(w: Any, inputs: Any, keep_prob: Any, tolerance: Any) -> Any:
    variances = jax.vmap(_blow_up_moments, (None, 0, None))(w, inputs, keep_prob)[1]
    return jnp.ceil(7 * variances.sum(axis=1).max() / (0.1 * tolerance**2))


def _realisations(key: Any, w: Any, inputs: Any, keep_prob: Any) -> Any:
    return outputs(w, inputs, draw(key, keep_prob, 307, 1, len(w[0])))


def _dropout_tree(i: Inputs) -> Plain:
    shape = i.pick(7, 71), *i.weights[1].shape

    def tree(key: Any, w: Any, x: Any, keep_prob: Any) -> Any:
        return jnp.mean((w[1] * draw(key, keep_prob, *shape)) @ jnp.tanh(w[0] @ x), axis=0)

    return Plain(jitted(tree, i.key, i.weights, i.x, i.keep_prob), None)


NETWORKS: Alternatives = {
    "risk of a Network": lambda i: Plain(jitted(_enumerated, i.few_units, i.data, i.keep_prob)),
    "risk of a DeepLinear": _deep,
    "risk of a LinearReadout": lambda i: Plain(jitted(_readout, i.weights, i.data, i.keep_prob)),
    "risk of a Tree": _tree,
    "risk of a Sampled": _risk,
    "estimate_risk": _risk,
    "estimate_gradient": partial(
        _monte_carlo,
        jax.grad(mean_loss),
        lambda i: jd.estimate_gradient(i.key, i.network, i.weights, samples=1009),
    ),
    "estimate_hvp": partial(
        _monte_carlo,
        _hessian_times,
        lambda i: jd.estimate_hvp(i.key, i.network, i.weights, i.weights, samples=1009),
    ),
    "sample_masks": lambda i: Plain(
        jitted(lambda key, p: draw(key, p, i.units[1]), i.key, i.keep_prob), None
    ),
    "gradient_flow of a Network": lambda i: _flow(60 * i.number, 1e-5, i),
    "gradient_flow of a Network, briefly": lambda i: _flow(2 * i.number, 1e-6, i),
    "gradient_descent of a Network": lambda i: Plain(
        jitted(_descent, i.weights, i.data, i.step_size), attrgetter("weights")
    ),
    "dropout_sgd": lambda i: Plain(
        jitted(_sgd, i.key, i.weights, i.data, i.keep_prob, i.step_size), None
    ),
    "fit_rate": lambda i: Plain(
        partial(_jackknife, *jax.device_get(i.curves)), attrgetter("value"), 1e-5
    ),
    "tree_limit": _tree_limit,
    "general_spectrum": partial(_tree_spectrum, None, jd.Spectrum.expanded),
    "sharp_rate of a Tree": partial(_tree_spectrum, 1, lambda rate: rate.value[None]),
}

APPROXIMATION: Alternatives = {
    "Perceptron.__call__": lambda i: Plain(jitted(outputs, i.weights, i.x)),
    "DropoutModel.target": lambda i: Plain(jitted(outputs, i.few_units, i.x)),
    "DropoutModel.__call__": lambda i: Plain(
        jitted(
            lambda key, w, x, p: outputs(w, x, draw(key, p, len(w[0]))),
            *(i.key, i.few_units, i.x, i.keep_prob),
        ),
        None,
    ),
    "DropoutModel.moments": lambda i: Plain(jitted(_moments, i.few_units, i.x, i.keep_prob)),
    "BlowUp.__call__": lambda i: Plain(
        jitted(_blow_up, i.key, i.few_units, i.x, i.keep_prob), None
    ),
    "BlowUp.moments": lambda i: Plain(jitted(_blow_up_moments, i.few_units, i.x, i.keep_prob)),
    "DropoutTree.__call__": _dropout_tree,
    "audit": lambda i: Plain(
        jitted(_audit, i.few_units, i.grid, i.keep_prob), attrgetter("mean", "variance")
    ),
    "realisations": lambda i: Plain(
        jitted(_realisations, i.key, i.few_units, i.grid, i.keep_prob), None
    ),
    "copies_needed": lambda i: Plain(
        jitted(_copies_needed, i.few_units, i.grid, i.keep_prob, i.number)
    ),
    "subset_coefficients": lambda i: Plain(
        partial(network_baselines.subset_coefficients, np.asarray(i.keep_probs))
    ),
    "law_coefficients": lambda i: Plain(partial(network_baselines.law_coefficients, i.law)),
}
