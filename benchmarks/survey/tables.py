"""One call for each public function, and for each public method that computes."""

from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxdrop as jd
from benchmarks.survey import plain_diagnostics, plain_networks, plain_shallow
from benchmarks.survey.inputs import Inputs, features, loss, predict
from benchmarks.survey.plain import Alternatives
from jaxdrop import approximation as ap
from jaxdrop import diagnostics as dg
from jaxdrop.diagnostics.families import Bernoulli, Beta, Categorical, Poisson, UnitGaussian

Calls = dict[str, Callable[[Any], partial]]


class Table(NamedTuple):
    """Entries for the survey.

    Attributes:
        modules: every function in their `__all__` must have an entry.
        calls: from the inputs to a call. A key is a function's name, then any words on the case.
        alternatives: the plain ways to the same answers, by the same keys.
        eager_only: the keys of the calls that cannot run under `jit`.
        inputs: makes the inputs from a size and a seed.
    """

    modules: tuple[ModuleType, ...]
    calls: Calls
    alternatives: Alternatives
    eager_only: Collection[str] = ()
    inputs: Callable[[str, int], Any] = Inputs


def each(arguments: Callable[[Inputs], tuple], *functions: Any, **options: Any) -> Calls:
    """Entries for functions or methods that take the same arguments."""
    return {
        function.__qualname__: lambda i, f=function: partial(f, *arguments(i), **options)
        for function in functions
    }


def _methods(name: str, arguments: Callable[[Inputs], tuple], *methods: str) -> Calls:
    """Entries for methods of the first argument, under the `name` of its class."""

    def entry(method: str, inputs: Inputs) -> partial:
        given = arguments(inputs)
        return partial(getattr(type(given[0]), method), *given)

    return {f"{name}.{method}": partial(entry, method) for method in methods}


class _Opaque(jd.AbstractProblem):
    """A problem's risk without its closed forms."""

    problem: jd.AbstractProblem

    def risk(self, w: Any) -> Any:
        return self.problem.risk(w)


def _hessian_times(geometry: jd.Geometry, change: jd.Weights) -> jd.Weights:
    return geometry.normal_hessian().mv(change)


def _limod_step(step_size: float, gradient: Any) -> Any:
    optimizer = dg.limod(step_size)
    return optimizer.update(gradient, optimizer.init(gradient))


@jax.jit
def _flow_slope(problem: Any, w0: jd.Weights, t1: float) -> jd.Weights:
    return jax.grad(lambda w: jnp.sum(jd.gradient_flow(problem, w, t1=t1).weights.w2 ** 2))(w0)


def _tree_limit(i: Inputs) -> Any:
    return jd.tree_limit(i.tree, i.tree_start).weights


_SHALLOW: Calls = {
    **each(lambda i: i.table, jd.whiten),
    **each(lambda i: (i.whitening, i.problem, i.start), jd.unwhiten),
    **each(
        lambda i: (jd.unwhiten(i.whitening, i.problem, i.start), i.table[0]), jd.Predictor.__call__
    ),
    **each(lambda i: (i.problem,), jd.minimum_risk, jd.explicit_rate),
    **each(lambda i: (i.key, i.problem), jd.sample_minimizer, jd.rate_spread),
    **each(lambda i: (i.key, i.problem), jd.best_keep_prob, samples=1),
    "sample_weights": lambda i: partial(jd.sample_weights, i.key, i.problem, std=i.number),
    **each(lambda i: (i.start,), jd.balance, jd.imbalance),
    **each(
        lambda i: (i.problem, i.minimizer),
        *(jd.risk, jd.sharp_rate, jd.slowest_mode, jd.normal_spectrum),
        *(jd.geometry, jd.slowdown, jd.descent_rate),
    ),
    **each(
        lambda i: (i.geometry, i.start), jd.Geometry.project_tangent, jd.Geometry.project_normal
    ),
    "sharp_rate of any risk": lambda i: partial(jd.sharp_rate, _Opaque(i.problem), i.minimizer),
    "Geometry.normal_hessian": lambda i: partial(_hessian_times, i.geometry, i.start),
    **each(
        lambda i: (i.problem, i.start),
        *(jd.nearest_minimizer, jd.distance_to_minimizers, jd.gradient_flow),
    ),
    "gradient_flow to t1": lambda i: partial(
        jd.gradient_flow, i.problem, i.start, t1=30 * i.number
    ),
    "gradient_flow under grad": lambda i: partial(_flow_slope, i.problem, i.start, 10 * i.number),
    "gradient_descent": lambda i: partial(
        jd.gradient_descent, i.problem, i.start, step_size=i.step_size, steps=1009
    ),
    **each(lambda i: (i.key, i.problem, i.start), jd.simulated_rate, jd.verify),
    **each(lambda i: (i.run,), jd.window_fit),
    **each(lambda i: (i.key, i.problem, i.minimizer), jd.stable_step),
    "time_to": lambda i: partial(jd.time_to, i.problem, i.start, excess=1e-6 * i.number),
    "balancing_rate": lambda i: partial(
        jd.balancing_rate, i.problem, i.minimizer, step_size=i.step_size, samples=307
    ),
    "noise_floor": lambda i: partial(
        jd.noise_floor, i.key, i.problem, i.minimizer, step_size=i.step_size, samples=307
    ),
}

_NETWORKS: Calls = {
    "risk of a Network": lambda i: partial(jd.risk, i.network, i.few_units),
    "risk of a DeepLinear": lambda i: partial(
        jd.risk, jd.DeepLinear(*i.data, i.dropconnect), i.weights
    ),
    "risk of a LinearReadout": lambda i: partial(
        jd.risk, jd.LinearReadout(features, *i.data, i.dropout), i.weights
    ),
    "risk of a Tree": lambda i: partial(jd.risk, i.tree, i.tree_start),
    "risk of a Sampled": lambda i: partial(jd.risk, jd.sampled(i.key, i.network), i.weights),
    **each(lambda i: (i.key, i.network), jd.sampled),
    **each(lambda i: (i.key, i.network, i.weights), jd.sample_masks, jd.estimate_risk),
    **each(lambda i: (i.key, i.network, i.weights), jd.estimate_gradient, samples=1009),
    **each(lambda i: (i.key, i.network, i.weights, i.weights), jd.estimate_hvp, samples=1009),
    "gradient_flow of a Network": lambda i: partial(
        jd.gradient_flow, i.plain, i.weights, t1=60 * i.number
    ),
    "gradient_flow of a Network, briefly": lambda i: partial(
        jd.gradient_flow, i.plain, i.weights, t1=2 * i.number, records=2
    ),
    "gradient_descent of a Network": lambda i: partial(
        jd.gradient_descent, i.plain, i.weights, step_size=i.step_size, steps=1009
    ),
    "dropout_sgd": lambda i: partial(
        jd.dropout_sgd, i.key, i.network, i.weights, step_size=i.step_size, steps=1009, batch_size=7
    ),
    **each(lambda i: i.curves, jd.fit_rate),
    **each(lambda i: (i.pick((2, 3), (19, 23, 29)),), jd.regular_tree),
    **each(lambda i: (i.key, i.tree), jd.sample_tree_weights),
    **each(
        lambda i: (i.tree, i.tree_start), jd.conserved_quantities, jd.tree_limit, jd.tree_bounds
    ),
    **each(lambda i: (i.tree, _tree_limit(i)), jd.general_spectrum, matrix_free=False),
    "sharp_rate of a Tree": lambda i: partial(jd.sharp_rate, i.tree, _tree_limit(i)),
    "sample_complexity": lambda i: partial(
        jd.sample_complexity,
        keep_prob=i.keep_prob,
        steps=1009,
        weights=i.pick(53, 5003),
        **dict.fromkeys(("loss_bound", "gradient_bound", "smoothness", "radius"), i.number),
    ),
    "edge_update_probability": lambda i: partial(
        jd.edge_update_probability, keep_prob=i.keep_prob, width=13, hidden_layers=i.pick(3, 31)
    ),
}


def _random_model(name: str, *methods: str) -> Calls:
    return {
        **_methods(name, lambda i: (i.random_model(name), i.key, i.x), "__call__"),
        **_methods(name, lambda i: (i.random_model(name), i.x), "replaced", "target", *methods),
    }


_APPROXIMATION: Calls = {
    **_random_model("DropoutModel", "moments"),
    **_random_model("BlowUp", "moments", "amplification"),
    **_random_model("UnitBlowUp", "moments"),
    **_random_model("DropoutTree"),
    **each(lambda i: (i.random_model("DropoutTree"), i.key), ap.DropoutTree.masks),
    **each(lambda i: (i.perceptron, i.x), ap.Perceptron.__call__),
    **each(lambda i: (i.first_layer, i.weights[0], i.x), ap.FirstLayer.replaced),
    **each(lambda i: (i.first_layer, i.weights[0], i.dropout, i.x), ap.FirstLayer.moments),
    **each(lambda i: (i.key, i.model, i.grid), ap.audit),
    **each(lambda i: (i.key, i.model, i.grid), ap.realisations, count=307),
    "copies_needed": lambda i: partial(
        ap.copies_needed, i.random_model("BlowUp"), i.grid, tolerance=i.number, failure_prob=0.1
    ),
    **each(lambda i: (i.keep_probs,), ap.subset_coefficients),
    **each(lambda i: (i.law,), ap.law_coefficients),
    "accurate_tree": lambda i: partial(
        ap.accurate_tree, i.key, i.perceptron, i.grid, filter=i.dropout, tolerance=i.number**-6
    ),
}

_DIAGNOSTICS: Calls = {
    **each(lambda i: (i.plain, i.weights), dg.top_eigenvalues),
    "top_eigenvalues_along": lambda i: partial(
        dg.top_eigenvalues_along,
        i.plain,
        jax.tree.map(lambda w: jnp.stack([w, 1.1 * w]), i.weights),
    ),
    "eigenvalue_drift": lambda i: partial(
        dg.eigenvalue_drift,
        *(i.plain, i.weights, dg.top_eigenvalues(i.plain, i.weights, count=1)),
        step_size=i.step_size,
    ),
    "spectrum_trace": lambda i: partial(
        dg.spectrum_trace, i.plain, i.weights, step_size=i.step_size, steps=100, records=3
    ),
    "transport": lambda i: partial(
        dg.transport, i.plain, i.weights, i.weights, step_size=i.step_size, steps=53
    ),
    "printed_prediction": lambda i: partial(
        dg.printed_prediction, i.means(), step_size=i.step_size, steps=13
    ),
    **each(lambda i: (loss, i.weights, i.data), dg.example_noise),
    **each(lambda i: (i.key, i.network, i.weights), dg.mask_noise, samples=307),
    **_methods(
        "GradientNoise", lambda i: (i.noise,), "squared_norm_bounds", "norm_bounds", "lengthening"
    ),
    **_methods("GradientNoise", lambda i: (i.noise, i.step_size), "norm_limit"),
    **_methods("GradientNoise", lambda i: (i.noise, int(8 * i.number)), "for_batch"),
    **each(lambda i: i.gradient_and_noise, dg.gaussian_lengthening),
    **each(lambda i: (i.number, 1.0, i.pick(13, 13007)), dg.sphere_lengthening),
    **each(lambda i: (i.pick(8, 8000) * i.number,), dg.mean_gaussian_norm),
    "bregman_loss": lambda i: partial(
        lambda example_loss, *given: example_loss(*given),
        *(dg.bregman_loss(Categorical(), predict), i.weights, (i.x, jnp.eye(i.units[2])[0])),
    ),
    **each(lambda i: (Bernoulli(), i.means(), i.means()), dg.fit_and_regulariser),
    **each(lambda i: (Bernoulli(), i.means()), dg.cumulant_gaps),
    "accuracy_normal_split": lambda i: partial(
        dg.accuracy_normal_split, Poisson(), i.means(), i.means(), normals=i.means()
    ),
    **each(
        lambda i: (Categorical(), i.weights, i.data[0]), dg.fisher_rao_capacity, predict=predict
    ),
    **_methods(
        "Bernoulli",
        lambda i: (Bernoulli(), i.means()),
        *("log_partition", "conjugate", "mean", "natural"),
    ),
    **_methods("Beta", lambda i: (Beta(), i.beta_mean), "natural"),
    **_methods("Beta", lambda i: (Beta(), i.beta_mean, i.beta_mean[::-1]), "divergence"),
    "limod": lambda i: partial(_limod_step, i.step_size, i.weights),
    **each(lambda i: (UnitGaussian(), i.number, i.pick(3, 307)), dg.variance_prior),
    "feature_curve": lambda i: partial(
        dg.feature_curve,
        *(jax.tree_util.Partial(predict, i.weights), i.x, int(i.number > 1.5)),
        times=jnp.linspace(-2, 2, i.pick(31, 307)),
    ),
    **each(lambda i: (i.table[1],), dg.flatness),
}

TABLES = [
    Table(
        (jd,),
        _SHALLOW | _NETWORKS,
        plain_shallow.ALTERNATIVES | plain_networks.NETWORKS,
        eager_only={"regular_tree"},
    ),
    Table((ap,), _APPROXIMATION, plain_networks.APPROXIMATION, eager_only={"accurate_tree"}),
    Table((dg,), _DIAGNOSTICS, plain_diagnostics.ALTERNATIVES),
]
