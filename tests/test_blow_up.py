"""The coefficients that cancel dropout's bias, the blow-up, and the audit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.approximation import (
    BlowUp,
    DropoutModel,
    Perceptron,
    UnitBlowUp,
    audit,
    copies_needed,
    law_coefficients,
    realisations,
    subset_coefficients,
)
from tests.networks import coins, normal
from tests.oracles import KEY

HALF = jd.DropConnect(keep_prob=0.5, rescale=False)
W, B, C = jnp.array([[1, -2, 0.5], [0.5, 1, -1], [1, 2, -1.5]])
TARGET, V = 0.639198448, 30.66443465


def logistic_net(w, x):
    return C @ jax.nn.sigmoid(w * x + B)


MODEL = DropoutModel(logistic_net, W, HALF)
UNITS = Perceptron([(W[:, None], B), C[None]], jax.nn.sigmoid)


def independent_law(keep_probs):
    return np.array([chance for _, chance in coins(keep_probs[::-1])])


def test_the_identity_holds_for_any_function_and_the_routes_agree():
    generator, masks = np.random.default_rng(0), np.arange(32)
    psi, keep_probs = generator.normal(size=32), generator.uniform(0.4, 0.9, 5)
    laws = generator.dirichlet(np.full(32, 9.0), 32) / 2 + (masks == 31) / 2
    product = independent_law(keep_probs)
    for coefficients, law in [
        (subset_coefficients(keep_probs), [product] * 32),
        (law_coefficients(laws[0]), [laws[0]] * 32),
        (law_coefficients(laws), laws),
    ]:
        mean = sum(a * law[u] @ psi[u & masks] for u, a in enumerate(np.asarray(coefficients)))
        assert_allclose(mean, psi[-1], atol=1e-12)
    independent = subset_coefficients(keep_probs)
    assert_allclose(law_coefficients(product), independent, rtol=1e-10)
    assert_allclose(law_coefficients(np.tile(laws[0], (32, 1))), law_coefficients(laws[0]), 1e-8)
    assert_allclose([independent.sum(), abs(independent).sum()], [1, np.prod(2 / keep_probs - 1)])
    assert_allclose(law_coefficients([0.1, 0.2, 0.3, 0.4]), [17 / 42, -5 / 6, -15 / 14, 5 / 2])
    batch = jax.jit(jax.vmap(subset_coefficients))(np.stack([keep_probs, -keep_probs]))
    assert_allclose(batch[0], independent)
    assert np.isnan(batch[1]).all()


def test_the_reference_values():
    assert_allclose(audit(KEY, MODEL, [1.2]).mean, 1.160181402, rtol=1e-9)
    full = audit(KEY, BlowUp(MODEL), [1.2])
    assert_allclose([full.mean, full.variance], [[TARGET], [V]], rtol=1e-9)
    assert_allclose(BlowUp(MODEL).replaced(1.2), 0.624583182, rtol=1e-9)
    assert full.squared_bias < 1e-26
    sampled = BlowUp(MODEL, sample_subsets=True)
    assert_allclose(sampled.moments(1.2), [TARGET, 1495.286751], rtol=1e-9)
    assert_allclose(sampled.amplification(1.2), 27)
    assert_allclose(UnitBlowUp(UNITS, keep_prob=0.5).moments(1.2), [[TARGET], [1.226577386]], 1e-9)
    assert copies_needed(BlowUp(MODEL, copies=7), [1.2], tolerance=0.1, failure_prob=0.1) == 30665


@pytest.mark.parametrize(
    ("model", "variance"),
    [
        *((BlowUp(MODEL, copies=copies), V) for copies in (1, 16, 256)),
        (BlowUp(MODEL, copies=16, sample_subsets=True), 1495.286751),
        (UnitBlowUp(UNITS, keep_prob=0.5, copies=16), 1.226577386),
    ],
)
def test_draws_have_those_moments(model, variance):
    draws = realisations(KEY, model, [1.2, 1.2], count=4000).reshape(4000, 2)
    assert_allclose(draws[:, 0], draws[:, 1], atol=1e-12)
    assert abs(draws.mean() - TARGET) < 4 * np.sqrt(variance / model.copies / 4000)
    assert_allclose(model.copies * draws.var(), variance, rtol=0.1)


def test_blocks_follow_the_filter_of_a_model():
    network = eqx.nn.MLP(2, 2, 4, 2, activation=jnp.tanh, key=KEY)
    filter = jd.Mixture(
        jd.DropBlock(keep_prob=[0.5, 0.8], size=2, sites="layers.1"),
        jd.Dropout(keep_prob=0.7, sites="layers.2"),
    )
    model, inputs = DropoutModel(lambda model, x: model(x), network, filter), 3 * normal(3, 2)
    assert audit(KEY, model, inputs).squared_bias.min() > 1e-8
    assert audit(KEY, BlowUp(model), inputs).squared_bias.max() < 1e-26


def test_the_audit_by_enumeration_and_by_sampling():
    inputs, targets = np.array([-1.0, 1.2]), np.array([0.3, 2.0])
    errors = [
        (chance, np.array([logistic_net(W * m, x) for x in inputs]) - targets)
        for m, chance in coins([0.5] * 3, False)
    ]
    exact = audit(KEY, MODEL, inputs, targets=targets)
    assert_allclose(exact.mean_squared_error, sum(p * e**2 for p, e in errors), rtol=1e-12)
    assert_allclose(exact.squared_bias, sum(p * e for p, e in errors) ** 2, rtol=1e-12)
    halved = np.array([logistic_net(W / 2, x) for x in inputs])
    assert_allclose(exact.replacement_error, abs(halved - targets), rtol=1e-12)
    assert not exact.standard_error.any()

    own = jd.Custom(lambda key, w, x: jax.random.bernoulli(key, 0.5, (3,)), mean=lambda w, x: 0.5)
    sampled = jax.jit(lambda model: audit(KEY, model, inputs, targets=targets))(
        DropoutModel(logistic_net, W, own)
    )
    assert np.all(abs(sampled.mean - exact.mean) < 4 * sampled.standard_error)
    assert_allclose(sampled.variance, exact.variance, rtol=0.1)
    assert_allclose(sampled.replacement_error, exact.replacement_error, rtol=1e-12)


def test_a_linear_model_has_no_replacement_error_under_cutout():
    for size in (2, 3):
        model, images = DropoutModel(jnp.vdot, normal(4, 5), jd.Cutout(size=size)), normal(2, 4, 5)
        found = audit(KEY, model, images)
        assert_allclose(found.replacement_error**2, found.squared_bias, rtol=1e-10)


def test_unbiased_yet_wrong_under_replacement():
    model = BlowUp(DropoutModel(lambda w, x: w[0] * jax.nn.relu(w[1] * x - 1), jnp.ones(2), HALF))
    inputs, target = jnp.array([1.5, 2, 3]), np.array([0.5, 1, 2])
    found = audit(KEY, model, inputs)
    assert_allclose([found.mean, found.variance], [target, 3 * target**2], rtol=1e-12)
    assert_allclose(jax.vmap(model.replaced)(inputs), [0, 0, 1], atol=1e-12)


def test_a_shared_input_mask_defeats_approximation():
    """Without rescaling the net is the mean of the target given what it sees, so none is better."""
    corners, c = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]), jnp.array([1.0, 2.0])

    def error(gain):
        model = DropoutModel(jnp.dot, gain * c, jd.DropConnect(keep_prob=0.8, rescale=False))
        return audit(KEY, model, corners, targets=corners @ c).mean_squared_error.mean()

    assert_allclose(error(1.0), 1, rtol=1e-12)
    assert min(error(0.9), error(1.25)) > 1


def test_the_norm_needs_the_sum_of_the_coefficients_not_their_largest():
    """The thesis's (4.48) bounds this by 2."""
    mean, variance = BlowUp(DropoutModel(lambda w, x: 2 * w - 1, 1.0, HALF)).moments(0.0)
    assert_allclose(mean**2 + variance, 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: subset_coefficients([0.5] * 21), "2,097,152 subsets"),
        (lambda: subset_coefficients([0.5, 0]), "keep_prob must be in"),
        (lambda: law_coefficients([0.5, 0.5, 0, 0]), "all ones never occurs"),
        (lambda: law_coefficients([0.5, 0.6]), "add up to 1"),
        (lambda: law_coefficients([0.2, 0.3, 0.5]), "must have the shape"),
        (lambda: BlowUp(DropoutModel(jnp.vdot, jnp.ones(99), HALF))(KEY, jnp.ones(99)), r"2\^99"),
        (lambda: BlowUp(MODEL, copies=2**28)(KEY, 1.0), "2,147,483,648 evaluations"),
        (
            lambda: BlowUp(DropoutModel(logistic_net, W, jd.Gaussian(keep_prob=0.5)))(KEY, 1.0),
            "coins",
        ),
        (lambda: UnitBlowUp(Perceptron([W[None]], [jnp.tanh]), keep_prob=0.5), "one hidden layer"),
        (lambda: audit(KEY, MODEL, [1.0, 2.0], targets=[1.0]), "shaped like the outputs"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
