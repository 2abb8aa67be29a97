"""Both rates on deep, tree, nonlinear and sampled problems."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes

import jaxdrop as jd
from tests.networks import binary_tree, deep, hessian_of, normal, student, tanh_features
from tests.oracles import KEY, planted, shallow


def tree_and_start():
    tree = binary_tree(jd.DropConnect(keep_prob=0.7, rescale=False))
    return tree, jd.sample_tree_weights(KEY, tree)


@pytest.mark.parametrize("case", [deep, tree_and_start, student])
def test_eigenvalue_and_simulation_agree(case):
    problem, w0 = case()
    result = jd.verify(KEY, problem, w0)
    values = np.linalg.eigvalsh(hessian_of(problem, result.weights))
    assert_allclose(result.eigenvalue, values[values > 1e-9][0], rtol=1e-7)
    assert_allclose(result.simulated, result.eigenvalue, rtol=1e-3)
    assert result.agrees


def test_verify_on_an_equinox_model():
    problem, _ = student()
    model = eqx.nn.MLP(2, 1, 3, 1, activation=jnp.tanh, key=KEY)
    network = jd.Network(
        lambda model, example: jnp.sum((model(example[0]) - example[1]) ** 2),
        (problem.x, problem.y),
        filter=jd.Dropout(keep_prob=0.8),
    )
    result = jd.verify(KEY, network, model)
    assert result.agrees
    first, last = result.weights.layers
    limit = (first.weight, first.bias), (last.weight, last.bias)
    assert_allclose(jd.sharp_rate(problem, limit).value, result.eigenvalue, rtol=1e-7)


@pytest.mark.parametrize("depth", [1, 3, 5])
def test_the_rate_of_an_enumerated_path_scales_as_p_to_the_depth(depth):
    def rate(keep_prob):
        filter = jd.DropConnect(keep_prob=keep_prob, rescale=False)
        path = jd.Network(lambda w: (1 - jnp.prod(w)) ** 2, filter=filter)
        return jd.sharp_rate(path, jnp.ones(depth)).value

    keep_probs = jnp.array([0.3, 0.6, 1.0])
    assert_allclose(jax.vmap(rate)(keep_probs), 2 * depth * keep_probs**depth, rtol=1e-10)
    if depth == 3:
        assert_allclose(jax.grad(rate)(0.6), 18 * 0.6**2, rtol=1e-10)


def test_a_trees_limit_and_conserved_quantities():
    tree, w0 = tree_and_start()
    w0 = w0.at[1].multiply(-1)
    limit = jd.gradient_flow(tree, w0, rtol=1e-10).weights
    assert_allclose(jd.conserved_quantities(tree, limit), jd.conserved_quantities(tree, w0), 1e-6)
    assert_allclose(jd.tree_limit(tree, w0).weights, limit, rtol=1e-6)
    exact, enumerated = (jd.normal_spectrum(p, limit) for p in (tree, tree.network(limit)))
    assert_allclose(exact.expanded(), enumerated.expanded(), rtol=1e-10)
    assert exact.zeros == enumerated.zeros == 3
    with pytest.raises(ValueError, match="must be positive"):
        jd.tree_limit(tree, jnp.ones(7))


@pytest.mark.parametrize("seed", range(4))
def test_a_trees_published_bound_holds_and_is_under_the_exact_rate(seed):
    tree = binary_tree(jd.DropConnect(keep_prob=0.5 + 0.1 * seed, rescale=False))
    w0 = jd.sample_tree_weights(jax.random.key(seed), tree, delta=0.45)
    bounds, limit = jd.tree_bounds(tree, w0), jd.tree_limit(tree, w0).weights
    run = jd.gradient_descent(tree, w0, step_size=bounds.step_size, steps=20_000, observe=jd.risk)
    excess = run.observed - jd.risk(tree, limit)
    assert_allclose(excess[0], bounds.excess_risk, rtol=1e-10)
    assert np.all(excess <= bounds.excess_risk * np.exp(-bounds.rate * run.times / 2) + 1e-13)
    assert excess[-1] < excess[0] / 2
    assert bounds.rate / 2 < 2 * jd.sharp_rate(tree, limit).value


def test_sampling_lifts_a_shallow_problems_zeros_and_says_so():
    exact = shallow(planted([0.8, 0.6], 2, 2), 4)
    w = jd.sample_minimizer(KEY, exact)
    fixed = jd.sampled(KEY, exact.network(w), samples=256)
    result = jd.verify(KEY, fixed, w, throw=False)
    assert result.status == jd.Status.LIFTED_BY_SAMPLING
    assert not result.agrees
    lifted = np.linalg.eigvalsh(hessian_of(fixed, result.weights))
    assert lifted[lifted > 1e-9][0] < jd.sharp_rate(exact, w).value / 5
    assert jd.sharp_rate(fixed, w, throw=False).status == jd.Status.LIFTED_BY_SAMPLING
    simulated = jd.simulated_rate(KEY, fixed, w, throw=False)
    assert simulated.status == jd.Status.LIFTED_BY_SAMPLING


def test_a_sampled_rate_is_within_its_stated_error():
    exact = shallow(planted([1.0], 1, 2), 3)
    w = jd.sample_minimizer(KEY, exact)
    for key in jax.random.split(KEY, 2):
        result = jd.verify(key, jd.sampled(key, exact.network(w), samples=4096), w)
        truth = jd.sharp_rate(exact, jd.nearest_minimizer(exact, result.weights).weights).value
        assert abs(result.eigenvalue - truth) < result.rate.error < truth / 5
        assert abs(result.simulated - truth) < result.simulated_error
        assert result.agrees
        assert result.difference > 1e-5  # the two did not share their masks


def test_a_relu_run_ends_on_a_kink():
    problem, w0 = student()
    relu = jd.LinearReadout(
        lambda body, x: jax.nn.relu(body[0] @ x + body[1]), problem.x, problem.y, problem.filter
    )
    result = jd.verify(KEY, relu, w0, throw=False)
    assert result.status == jd.Status.KINK
    assert np.isnan(result.eigenvalue)
    assert result.run.steps < 20_000


def test_a_run_that_escapes_or_has_not_finished():
    x, y = load_diabetes(return_X_y=True)
    x, y = x[:60] / x.std(0), (y[:60] - y.mean()) / y.std()
    problem = jd.LinearReadout(tanh_features, x, y, jd.Dropout(keep_prob=0.8))
    w0 = (0.3 * normal(4, 10), np.zeros(4)), 0.3 * normal(1, 4)
    escaped = jd.verify(KEY, problem, w0, throw=False)
    assert escaped.status == jd.Status.ESCAPED
    assert np.isnan(escaped.eigenvalue)
    assert jd.risk(problem, escaped.weights) < jd.risk(problem, w0)
    assert jd.verify(KEY, problem, w0, max_steps=5, throw=False).status == jd.Status.MAX_STEPS
