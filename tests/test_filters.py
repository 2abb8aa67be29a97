"""Where masks go, in plain pytrees and in Equinox models, and what laws they follow."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from tests.networks import (
    expectation,
    layers,
    normal,
    regression,
    tanh_network,
    tanh_weights,
    within_errors,
)
from tests.oracles import KEY

X, Y = regression(3, 3, 5)
SQUARE = layers(3, 3, 3, 3, biases=True, scale=1.5)


def activation_dropout(mask):
    hidden = X
    for (matrix, bias), kept in zip(SQUARE[:2], (mask[:3], mask[3:]), strict=True):
        hidden = kept / (1 + np.exp(-hidden @ matrix.T - bias))
    return np.sum((hidden @ SQUARE[2][0].T + SQUARE[2][1] - Y) ** 2) / len(X)


def model_loss(model, example):
    return jnp.sum((model(example[0]) - example[1]) ** 2)


def keyed_loss(model, example, key):
    return jnp.sum((model(example[0], key) - example[1]) ** 2)


def equinox_layer(matrix, bias):
    layer = eqx.nn.Linear(3, 3, key=KEY)
    return eqx.tree_at(lambda x: (x.weight, x.bias), layer, (jnp.array(matrix), jnp.array(bias)))


# The order of the attributes is not the order of the layers.
class EquinoxModel(eqx.Module):
    a: eqx.nn.Linear
    b: eqx.nn.Linear
    c: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, rate=0.0):
        self.b, self.c, self.a = (equinox_layer(*layer) for layer in SQUARE)
        self.dropout = eqx.nn.Dropout(rate)

    def __call__(self, x, key=None):
        keys = [None] * 2 if key is None else jax.random.split(key)
        for layer, key in zip((self.b, self.c), keys, strict=True):
            x = self.dropout(jax.nn.sigmoid(layer(x)), key=key)
        return self.a(x)


def plain_loss(w, example):
    x, y = example
    for matrix, bias in w[:2]:
        x = jax.nn.sigmoid(matrix @ x + bias)
    return jnp.sum((w[2][0] @ x + w[2][1] - y) ** 2)


def assert_drops_the_activations(loss, make, sites):
    problem = jd.Network(loss, (X, Y), filter=jd.Dropout(keep_prob=0.6, sites=sites))
    expected = expectation(activation_dropout, [0.6] * 6)
    assert_allclose(jd.risk(problem, make()), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("loss", "make", "sites"),
    [(model_loss, EquinoxModel, None), (plain_loss, lambda: SQUARE, {"1.0": 1, "2.0": -1})],
)
def test_unit_dropout_is_dropout_of_the_activations(loss, make, sites):
    assert_drops_the_activations(loss, make, sites)


def test_a_model_with_its_own_dropout_layers():
    assert_trains_with_its_own_layers(keyed_loss, EquinoxModel)


def assert_trains_with_its_own_layers(loss, make):
    model, problem = make(rate=0.4), jd.Network(loss, (X, Y), filter=None)
    estimate = jd.estimate_risk(KEY, problem, model)
    assert within_errors(estimate, expectation(activation_dropout, [0.6] * 6))
    assert estimate.standard_error < 0.02 * estimate.value
    assert_allclose(jd.risk(problem, model), expectation(activation_dropout, [0.6] * 6), rtol=1e-12)
    trained = jd.dropout_sgd(KEY, problem, model, step_size=0.02, steps=300).weights
    assert type(trained) is make
    assert jd.estimate_risk(KEY, problem, trained).value < 0.6 * estimate.value


def test_dropout_drops_a_convolutions_channels():
    model = [eqx.nn.Conv2d(2, 2, 2, key=key) for key in jax.random.split(KEY)]
    assert_drops_channels(model, (2, 1, 1), jnp.asarray(normal(3, 2, 4, 2)).repeat(2, axis=3))


def assert_drops_channels(model, shape, images):
    def loss(model, image, mask=1.0):
        return jnp.sum(model[1](jax.nn.sigmoid(model[0](image)) * mask) ** 2)

    expected = expectation(
        lambda mask: np.mean([loss(model, image, mask.reshape(shape)) for image in images]),
        [0.6] * 2,
    )
    problem = jd.Network(loss, images, filter=jd.Dropout(keep_prob=0.6))
    assert_allclose(jd.risk(problem, model), expected, rtol=1e-12)
    entries = jd.Network(loss, images, filter=jd.DropConnect(keep_prob=0.6))
    assert [m.shape for m in jd.sample_masks(KEY, entries, model).weights.values()] == [
        (2,) * 4
    ] * 2


def test_layers_that_consume_the_same_units_share_a_mask():
    model = [equinox_layer(*layer) for layer in SQUARE]

    def loss(model, x, mask=1.0):
        hidden = jnp.tanh(model[0](x)) * mask
        return model[1](hidden) @ model[2](hidden)

    expected = expectation(lambda mask: np.mean([loss(model, x, mask) for x in X]), [0.6] * 3)
    for sites in (None, {("1", "2"): 1}):
        problem = jd.Network(loss, X, filter=jd.Dropout(keep_prob=0.6, sites=sites))
        assert_allclose(jd.risk(problem, model), expected, rtol=1e-12)


def test_cutout_is_the_mean_over_squares():
    images, w = normal(3, 4, 5, 2), normal(4, 5, 2)

    def cut(row, column):
        copy = images.copy()
        copy[:, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 0
        return np.mean(np.sum(copy * w, axis=(1, 2, 3)) ** 2)

    expected = np.mean([cut(*centre) for centre in itertools.product(range(4), range(5))])
    cutout = jd.Cutout(size=3, axes=(0, 1))
    problem = jd.Network(lambda w, ex: jnp.vdot(w, ex[0]) ** 2, (images, X[:3]), filter=cutout)
    assert_allclose(jd.risk(problem, w), expected, rtol=1e-12)
    assert within_errors(jd.estimate_risk(KEY, problem, w), expected)


@pytest.mark.parametrize(
    "filter",
    [jd.Gaussian(keep_prob=0.7), jd.Correlated(covariance=0.2 * np.eye(3) + 0.15)],
)
def test_normal_masks_have_their_moments(filter):
    problem, w = jd.DeepLinear(X, Y, filter), layers(3, 3, 3)
    estimate = jd.estimate_risk(KEY, problem, w, samples=20_000)
    assert within_errors(estimate, jd.risk(problem, w))
    assert estimate.standard_error < 0.01 * estimate.value


def test_a_law_of_ones_own_may_depend_on_the_example():
    def sample(key, w, example):
        keep_prob = jax.nn.sigmoid(example[0][0])
        return {"in": None, "bias": None, "out": jax.random.bernoulli(key, keep_prob, (1, 3))}

    w, problem = tanh_weights(), tanh_network(jd.Custom(sample))

    def exact(x, y):
        hidden = np.tanh(w["in"] @ x + w["bias"])
        keep_probs = [1 / (1 + np.exp(-x[0]))] * 3
        return expectation(lambda m: np.sum((w["out"] @ (m * hidden) - y) ** 2), keep_probs, False)

    expected = np.mean([exact(*pair) for pair in zip(*map(np.asarray, problem.data), strict=True)])
    assert within_errors(jd.estimate_risk(KEY, problem, w), expected)


def test_biases_are_masked_only_when_named():
    def masked(**options):
        problem = tanh_network(jd.DropConnect(keep_prob=0.5, **options))
        return set(jd.sample_masks(KEY, problem, tanh_weights()).weights)

    assert masked() == {"in", "out"}
    assert masked(sites=["bias"]) == {"bias"}


@pytest.mark.parametrize(
    ("filter", "message"),
    [
        (jd.Dropout(keep_prob=0.5), "cannot tell where the hidden units are.*sites="),
        (jd.Dropout(keep_prob=0.5, sites="out"), "which axis of 'out'"),
        (jd.Dropout(keep_prob=0.5, sites={"out": 2}), "no axis 2"),
        (jd.Dropout(keep_prob=0.5, sites={("in", "out"): 1}), "as many units"),
        (jd.DropConnect(keep_prob=0.5, sites=["in", "in"]), "more than once"),
        (jd.DropBlock(keep_prob=0.5, size=2, sites={"out": 1}), "blocks of 2"),
        (jd.DropBlock(keep_prob=[0.5, 0.6], sites={"out": 1}), "2 entries.*3 blocks"),
        (jd.Correlated(covariance=np.eye(2), sites={"out": 1}), "3 units"),
        (jd.Cutout(size=2), "needs one image"),
        (jd.Custom(lambda key, w, example: {"out": jnp.ones(3)}), r"does not fit \(2, 3\)"),
        (jd.Custom(lambda key, w, example: {"outer": 1.0}), "mask for 'outer'"),
        (jd.Custom(lambda key, w, example: None), "must return masks"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(filter, message):
    with pytest.raises(ValueError, match=message):
        jd.estimate_risk(KEY, tanh_network(filter), tanh_weights())


def test_ambiguous_input_is_refused():
    twice = jd.Network(lambda f, x: f(jnp.tanh(f(x))).sum(), X, filter=jd.Dropout(keep_prob=0.5))
    with pytest.raises(ValueError, match="exactly once"):
        jd.risk(twice, equinox_layer(*SQUARE[0]))
    with pytest.raises(ValueError, match="semidefinite"):
        jd.Correlated(covariance=[[1, 2], [2, 1]])
