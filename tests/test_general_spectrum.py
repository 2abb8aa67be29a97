"""The spectrum from the gradient alone: right where there is a rate, and else a status."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from tests.networks import Planted, hessian_of, layers, normal
from tests.oracles import KEY, flat, planted, shallow, small


class Formula(jd.AbstractProblem):
    formula: object = eqx.field(static=True)

    def risk(self, w):
        return self.formula(w)


def status_of(problem, w):
    return jd.Status(jd.sharp_rate(problem, w, throw=False).status)


@pytest.mark.parametrize(("keep_prob", "scale_std"), [(0.7, 0.0), (0.4, 0.7), (0.95, 0.3)])
def test_it_equals_the_shallow_closed_forms(keep_prob, scale_std):
    problem = small(keep_prob)
    w = jd.sample_minimizer(KEY, problem, scale_std=scale_std)
    exact = jd.normal_spectrum(problem, w)
    nearby = jd.sample_weights(KEY, problem, std=1e-8, around=w)
    for point, rtol in ((w, 1e-10), (nearby, 1e-5)):
        dense = jd.general_spectrum(problem, point)
        assert_allclose(dense.expanded(), exact.expanded(), rtol=rtol)
        assert (dense.zeros, dense.zeros_error) == (exact.zeros, 0)
        assert dense.gap > 1e8
        assert dense.residuals.max() < 1e-13
    free = jd.general_spectrum(problem, w, matrix_free=True)
    assert_allclose(free.values[0], exact.values[0], rtol=1e-9)
    assert np.abs(free.expanded()[:, None] - exact.expanded()[None]).min(axis=1).max() < 1e-9
    assert (free.zeros, free.zeros_error) == (exact.zeros, 0)


def test_many_zeros_are_estimated_and_hide_no_rate():
    problem = shallow(planted([0.7, 0.5, 0.4, 0.3], 4, 60), 40)
    w = jd.sample_minimizer(KEY, problem, scale_std=0.3)
    exact, free = jd.normal_spectrum(problem, w), jd.general_spectrum(problem, w)
    assert len(free.values) == 6
    assert_allclose(free.values[0], exact.values[0], rtol=1e-9)
    assert 0 < abs(free.zeros_error) < 0.05 * int(exact.zeros)
    assert abs(int(free.zeros) - int(exact.zeros)) < 4 * free.zeros_error


def test_a_lone_small_eigenvalue_among_zeros_is_found():
    values = jnp.concatenate([jnp.zeros(900), jnp.array([1e-5]), jnp.linspace(0.1, 1, 1599)])
    mode = jd.slowest_mode(Planted(values), jnp.ones(2500))
    assert_allclose(mode.value, 1e-5, rtol=1e-7)
    assert_allclose(Planted(values).risk(1 + mode.direction), 1e-5 / 2, rtol=1e-7)
    assert (
        status_of(Planted(values.at[900].set(-1e-4)), jnp.ones(2500)) == jd.Status.NOT_A_MINIMIZER
    )
    assert status_of(Planted(values.at[900].set(1e-12)), jnp.ones(2500)) > jd.Status.EXTRA_ZEROS


def test_known_symmetries_are_shifted_and_false_ones_refused():
    problem = small()
    w = jd.sample_minimizer(KEY, problem, scale_std=0.5)
    units, exact = jnp.eye(4), jd.normal_spectrum(problem, w)
    scalings = jd.Weights(units[:, :, None] * w.w1[None], -units[:, None] * w.w2[None])
    free = jd.general_spectrum(problem, w, matrix_free=True, symmetries=scalings)
    assert_allclose(free.values[0], exact.values[0], rtol=1e-9)
    assert free.zeros == exact.zeros
    with pytest.raises(jd.StatusError, match="given as a symmetry"):
        jd.general_spectrum(
            problem, w, matrix_free=True, symmetries=scalings._replace(w2=-scalings.w2)
        )
    with pytest.raises(ValueError, match="leading axis"):
        jd.general_spectrum(problem, w, symmetries=w)


@pytest.mark.parametrize(
    ("formula", "w", "rate", "zeros"),
    [
        (lambda w: (w @ w - 1) ** 2, [1.0, 1e-9], 8, 1),
        (lambda w: w[0] ** 2 + 3 * w[1] ** 2, [0.0, 0.0], 2, 0),
        (lambda w: (jax.nn.relu(w[0]) - 1) ** 2 + jax.nn.relu(w[1]), [1.0, -1.0], 2, 1),
    ],
)
def test_simple_risks(formula, w, rate, zeros):
    spectrum = jd.normal_spectrum(Formula(formula), jnp.array(w))
    assert_allclose(spectrum.values[0], rate, rtol=1e-12)
    assert spectrum.zeros == zeros


def test_weight_decay_lifts_the_zeros_to_a_true_slow_rate():
    x = normal(20, 3)
    problem = jd.DeepLinear(x, x @ normal(3, 2), jd.Dropout(keep_prob=0.7), weight_decay=1e-3)
    w = jd.gradient_flow(problem, layers(3, 3, 2)).weights
    spectrum, mode = jd.normal_spectrum(problem, w), jd.slowest_mode(problem, w)
    assert spectrum.distance < 1e-6
    gradient = jax.jit(jax.grad(problem.risk))
    for _ in range(3):
        vector, unravel = jax.flatten_util.ravel_pytree(w)
        w = unravel(vector - np.linalg.solve(hessian_of(problem, w), flat(gradient(w))))
    values = np.linalg.eigvalsh(hessian_of(problem, w))
    assert_allclose(spectrum.expanded(), values, rtol=1e-5)
    assert spectrum.values[0] < 1e-5
    image = hessian_of(problem, w) @ flat(mode.direction)
    assert_allclose(image, mode.value * flat(mode.direction), atol=1e-7)
