import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxdrop as jd
from tests.oracles import KEY, flat, plain_gradient, plain_risk, planted, shallow, small


@pytest.mark.parametrize("rescale", [True, False])
@pytest.mark.parametrize("law", [jd.Dropout, jd.DropConnect])
@pytest.mark.parametrize("keep_prob", [0.01, 0.7, 1.0])
def test_risk_is_the_sum_over_all_masks(law, rescale, keep_prob):
    generator = np.random.default_rng(0)
    target, w1, w2 = (generator.normal(size=shape) for shape in ((2, 3), (2, 3), (2, 2)))
    divisor, total = keep_prob if rescale else 1, 0
    for bits in itertools.product([0, 1], repeat=2 if law is jd.Dropout else 10):
        mask = np.array(bits) / divisor
        if law is jd.Dropout:
            product = (w2 * mask) @ w1
        else:
            product = (w2 * mask[:4].reshape(2, 2)) @ (w1 * mask[4:].reshape(2, 3))
        chance = keep_prob ** sum(bits) * (1 - keep_prob) ** (len(bits) - sum(bits))
        total += chance * np.sum((target - product) ** 2)
    problem = jd.ShallowLinear(target, 2, law(keep_prob=keep_prob, rescale=rescale))
    np.testing.assert_allclose(jd.risk(problem, (w1, w2)), total, rtol=1e-12)


@pytest.mark.parametrize("keep_prob", [0.05, 0.5, 0.95, 1.0])
@pytest.mark.parametrize("rescale", [True, False])
def test_minimizers_reach_the_minimum_that_scipy_finds(keep_prob, rescale):
    problem = shallow(small().target, 4, keep_prob, rescale=rescale)
    start, unravel = ravel_pytree(jd.sample_weights(KEY, problem, std=0.3))
    objective = jax.jit(jax.value_and_grad(lambda v: plain_risk(problem, unravel(v))))
    found = scipy.optimize.minimize(objective, start, jac=True, tol=1e-12)
    np.testing.assert_allclose(jd.minimum_risk(problem), found.fun, atol=1e-9)
    for scale_std in 0.0, 1.0:
        w = jd.sample_minimizer(KEY, problem, scale_std=scale_std)
        np.testing.assert_allclose(jd.risk(problem, w), found.fun, atol=1e-9)
        assert np.abs(flat(plain_gradient(problem, w))).max() < 1e-13
        assert (np.abs(jd.imbalance(w)).max() < 1e-13) == (scale_std == 0)


def test_keys_give_different_minimizers():
    first, second = (jd.sample_minimizer(jax.random.key(seed), small()) for seed in (0, 1))
    assert np.linalg.norm(flat(first) - flat(second)) > 0.1


def test_balance_keeps_the_risk_even_with_a_dead_unit():
    problem = small()
    w = jd.sample_weights(KEY, problem, std=1.0)
    w = w._replace(w1=w.w1.at[0].set(0))
    balanced = jd.balance(w)
    np.testing.assert_allclose(jd.imbalance(balanced), 0, atol=1e-14)
    np.testing.assert_allclose(jd.risk(problem, balanced), jd.risk(problem, w), rtol=1e-14)


def test_explicit_rate_has_its_published_forms():
    penalty = 0.3 / 0.7
    one_output = shallow(planted([2.0], 1, 5), 6)
    np.testing.assert_allclose(jd.explicit_rate(one_output), 2 * penalty * 2 / (6 + penalty))
    narrow = shallow(planted([0.9, 0.8, 0.5], 3, 9), 2)
    np.testing.assert_allclose(jd.explicit_rate(narrow), 2 * (0.8 - 0.5))
    threshold = penalty * 1.3 / (4 + 2 * penalty)
    np.testing.assert_allclose(jd.explicit_rate(small()), 2 * (threshold - 0.1))


def _with_nan():
    w = jd.sample_minimizer(KEY, small())
    return w._replace(w2=w.w2.at[1, 2].set(jnp.nan))


def _weights():
    return jd.sample_minimizer(KEY, small())


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: jd.Dropout(keep_prob=0), r"keep_prob must be in \(0, 1\]"),
        (lambda: jd.Dropout(keep_prob=1.2), "keep_prob"),
        (lambda: jd.DropConnect(keep_prob=np.nan), "keep_prob"),
        (lambda: jd.Dropout(keep_prob=np.ones(2)), "scalar"),
        (lambda: shallow(np.eye(2), 0), "width must be at least 1"),
        (lambda: shallow(np.eye(2), 2.5), "whole number"),
        (lambda: shallow(np.ones(3), 2), "2 dimensions"),
        (lambda: shallow(np.zeros((2, 2)), 2), "target is zero"),
        (lambda: shallow([[1, np.nan]], 2), r"target has a NaN .* \(0, 1\)"),
        (lambda: shallow(np.eye(2) * 1j, 2), "real numbers"),
        (lambda: jd.ShallowLinear(np.eye(2), 2, 0.7), "filter must be"),
        (lambda: jd.risk(small(), _weights()[::-1]), "w1 .* and then w2"),
        (lambda: jd.risk(small(), (np.ones((4, 8)), np.ones((3, 4)))), r"shape \(4, 9\)"),
        (lambda: jd.risk(small(), np.ones(3)), "pair"),
        (lambda: jd.sharp_rate(small(), _with_nan()), r"w2 has a NaN .* \(1, 2\)"),
        (lambda: jd.gradient_flow(small(), _weights(), t1=-1.0), "t1"),
        (lambda: jd.gradient_flow(small(), _weights(), solver="tsit5"), "solver"),
        (lambda: jd.gradient_descent(small(), _weights(), steps=5), "step_size or optimizer"),
        (lambda: jd.gradient_descent(small(), _weights(), steps=5, step_size=0), "step_size"),
        (lambda: jd.best_keep_prob(KEY, small(), bounds=(0.9, 0.1)), "low < high"),
        (lambda: jd.whiten(np.ones((5, 2)), np.ones((4, 1))), "5 of them and y has 4"),
        (lambda: jd.whiten(np.ones((5, 2)), np.arange(5)), "one_hot"),
    ],
)
def test_bad_input_names_its_cause(action, cause):
    with pytest.raises(ValueError, match=cause):
        action()
