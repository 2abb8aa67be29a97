"""Both rates in JAX's default dtype: right to 2e-3 of float64's, or a request for float64."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from tests.networks import regression, uniform_layers
from tests.oracles import KEY


def single(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), tree)


def in_float64(problem, w0):
    return jd.sharp_rate(problem, jd.gradient_flow(problem, w0).weights).value


@pytest.mark.usefixtures("optimised")
def test_digits_give_both_rates_from_every_start(digits):
    for keep_prob, std in itertools.product((0.3, 0.7, 0.95), (0.01, 0.1, 0.3)):
        problem = jd.ShallowLinear(digits, 20, jd.Dropout(keep_prob=keep_prob))
        w0 = jd.sample_weights(KEY, problem, std=std)
        with jax.enable_x64(False):
            result = jd.verify(KEY, single(problem), single(w0))
        assert result.agrees
        assert result.linearised
        assert result.simulated.dtype == np.float32
        expected = float(in_float64(problem, w0))
        assert_allclose([result.eigenvalue, result.simulated], expected, rtol=2e-3)


@pytest.mark.usefixtures("optimised")
def test_a_flow_ends_where_the_rate_is_accepted_and_the_simulation_is_right():
    answered = 0
    for seed in range(30):
        generator = np.random.default_rng(seed)
        target = generator.normal(size=(3, 5)) * 10 ** generator.uniform(-3, 3)
        keep_prob = generator.choice([0.2, 0.7, 0.9, 0.99, 1.0])
        problem = jd.ShallowLinear(target, 4, jd.Dropout(keep_prob=keep_prob))
        std = np.linalg.norm(target) ** 0.5 * generator.choice([0.01, 0.2, 1])
        w0 = jd.sample_weights(jax.random.key(seed), problem, std=std)
        run = jd.gradient_flow(single(problem), single(w0))
        rate = jd.sharp_rate(single(problem), run.weights, throw=False)
        simulated = jd.simulated_rate(KEY, single(problem), single(w0), throw=False)
        assert {int(rate.status), int(simulated.status)} <= {0, jd.Status.NEEDS_FLOAT64}
        if simulated.ok:
            answered += 1
            assert_allclose(float(simulated.value), in_float64(problem, w0), rtol=2e-3)
    assert answered >= 24


def test_a_mode_under_the_rounding_is_not_passed_over():
    x, y = regression(4, 2)
    w0 = uniform_layers(4, 3, 2)
    for decay in 0.0, 1e-7:
        problem = jd.DeepLinear(*single((x, y)), jd.Dropout(keep_prob=0.7), weight_decay=decay)
        found = jd.simulated_rate(KEY, problem, single(w0), throw=False)
        if decay:
            assert found.status == jd.Status.NEEDS_FLOAT64
        else:
            expected = in_float64(jd.DeepLinear(x, y, problem.filter), w0)
            assert_allclose(float(found.value), expected, rtol=2e-3)


def test_a_sweep_gets_both_rates():
    target = np.diag(np.float32([0.8, 0.6]))
    table = jd.sweep(target, widths=3, keep_probs=[0.5, 1.0], seeds=1)
    assert table.agrees.all()
