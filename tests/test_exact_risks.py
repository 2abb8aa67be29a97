"""Every closed form against a sum over all masks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from tests.networks import (
    binary_tree,
    expectation,
    layers,
    normal,
    regression,
    student,
    tanh_network,
    tanh_weights,
)
from tests.oracles import KEY, flat, small

X, Y = regression(2, 1)


def misfit(w, entries=(1, 1, 1), inputs=(1, 1, 1)):
    signal = X
    for (matrix, bias), on_entries, on_inputs in zip(w, entries, inputs, strict=True):
        signal = (signal * on_inputs) @ (matrix * on_entries).T + bias
    return np.mean(np.sum((Y - signal) ** 2, axis=1))


def on_weights(w, mask):
    return misfit(w, entries=(mask[:4].reshape(2, 2), mask[4:8].reshape(2, 2), mask[8:]))


def on_units(w, mask):
    return misfit(w, inputs=(1, mask[:2], mask[2:]))


def mixed(w, mask):
    return misfit(w, entries=(1, mask[2:6].reshape(2, 2), 1), inputs=(mask[:2], mask[6:], 1))


MIXTURE = jd.Mixture(
    jd.Dropout(keep_prob=0.9, sites=0),
    jd.DropConnect(keep_prob=0.6, sites=[1]),
    jd.Dropout(keep_prob=0.5, sites={1: -1}),
)
DEEP_CASES = [
    (jd.DropConnect(keep_prob=0.7), on_weights, [0.7] * 10, True),
    (jd.DropConnect(keep_prob=0.4, rescale=False), on_weights, [0.4] * 10, False),
    (jd.Dropout(keep_prob=0.7), on_units, [0.7] * 4, True),
    (jd.Dropout(keep_prob=0.3, rescale=False), on_units, [0.3] * 4, False),
    (jd.DropBlock(keep_prob=[0.5, 0.9], rescale=False), on_units, [0.5, 0.9] * 2, False),
    (jd.DropBlock(keep_prob=0.6, size=2), lambda w, m: on_units(w, m.repeat(2)), [0.6] * 2, True),
    (MIXTURE, mixed, [0.9] * 2 + [0.6] * 4 + [0.5] * 2, True),
]


@pytest.mark.parametrize(("filter", "loss", "keep_probs", "rescale"), DEEP_CASES)
def test_deep_linear_with_biases_and_decay(filter, loss, keep_probs, rescale):
    w, problem = layers(2, 2, 2, 1, biases=True), jd.DeepLinear(X, Y, filter, weight_decay=0.1)
    expected = expectation(lambda mask: loss(w, mask), keep_probs, rescale)
    expected += 0.1 * sum(np.sum(matrix**2) for matrix, _ in w)
    assert_allclose(jd.risk(problem, w), expected, rtol=1e-12)
    assert_allclose(jd.risk(problem.network(w), w), expected, rtol=1e-12)


def test_a_linear_network_feels_two_moments_only():
    w, spread = layers(2, 2, 2, 1), 0.4 / 0.6
    for normal_law, coin_law in [
        (jd.Gaussian(keep_prob=0.6), jd.DropConnect(keep_prob=0.6)),
        (jd.Correlated(covariance=np.full((2, 2), spread)), jd.DropBlock(keep_prob=0.6, size=2)),
    ]:
        enumerated = jd.risk(jd.DeepLinear(X, Y, coin_law).network(w), w)
        assert_allclose(jd.risk(jd.DeepLinear(X, Y, normal_law), w), enumerated, rtol=1e-12)


def test_depth_two_on_whitened_data_is_the_shallow_problem():
    problem = small()
    w, x = jd.sample_weights(KEY, problem, std=0.5), 3 * np.eye(9)
    deep = jd.DeepLinear(x, x @ problem.target.T, problem.filter)
    assert_allclose(jd.risk(deep, w), jd.risk(problem, w), rtol=1e-12)
    assert_allclose(jd.risk(problem.network(w), w), jd.risk(problem, w), rtol=1e-12)


def test_a_perfect_fit_loses_no_digits():
    w = layers(2, 2, 1)
    problem = jd.DeepLinear(1e4 + X, (1e4 + X) @ (w[1] @ w[0]).T, jd.Dropout(keep_prob=1))
    assert 0 <= jd.risk(problem, w) < 1e-20


def test_readout():
    problem, (body, head) = student()
    features = np.tanh(np.asarray(problem.x) @ body[0].T + body[1])
    expected = expectation(
        lambda mask: np.mean(((features * mask) @ head.T + 0.3 - np.asarray(problem.y)) ** 2),
        [0.8] * 4,
    )
    w = body, (head, np.array([0.3]))
    assert_allclose(jd.risk(problem, w), expected, rtol=1e-12)
    assert_allclose(jd.risk(problem.network(w), w), expected, rtol=1e-12)


@pytest.mark.parametrize("rescale", [True, False])
@pytest.mark.parametrize(("law", "masked"), [(jd.DropConnect, 7), (jd.Dropout, 3)])
def test_tree(law, masked, rescale):
    tree, w = binary_tree(law(keep_prob=0.6, rescale=rescale)), normal(7)

    def loss(mask):
        v = w * np.pad(mask, (0, 7 - masked), constant_values=1)
        products = v[0] * v[[1, 1, 2, 2]] * v[3:]
        return np.sum((np.asarray(tree.y) - np.outer(tree.x, products)) ** 2) / 20

    expected = expectation(loss, [0.6] * masked, rescale)
    assert_allclose(jd.risk(tree, w), expected, rtol=1e-12)
    assert_allclose(jd.risk(tree.network(w), w), expected, rtol=1e-12)


def test_enumeration_in_many_chunks_with_its_derivatives():
    x, y = regression(3, 1, 300)
    w = jax.tree.map(jnp.asarray, layers(3, 3, 1))

    def risks(keep_prob, w):
        problem = jd.DeepLinear(x, y, jd.DropConnect(keep_prob=keep_prob))
        return jnp.stack([jd.risk(problem, w), jd.risk(problem.network(w), w)])

    values, slopes = risks(0.7, w), jax.jacrev(risks, argnums=(0, 1))(0.7, w)
    assert_allclose(*values, rtol=1e-12)
    closed, enumerated = (flat(jax.tree.map(lambda x, i=i: x[i], slopes)) for i in (0, 1))
    assert_allclose(enumerated, closed, rtol=1e-10)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jd.risk(jd.Network(jnp.sum, filter=MIXTURE.parts[1]), np.ones(3)), "no leaf '1'"),
        (
            lambda: jd.risk(jd.Network(jnp.sum, filter=DEEP_CASES[0][0]), np.ones((800, 800))),
            r"2\^640,000 masks.*sampled",
        ),
        (lambda: jd.risk(tanh_network(jd.Gaussian(keep_prob=0.5)), tanh_weights()), "sampled"),
        (lambda: jd.risk(jd.Network(jnp.sin, filter=None), np.ones(3)), r"scalar, not float64\[3"),
        (lambda: jd.Network(jnp.sum, (X, Y[1:]), filter=None), "one row for each example"),
        (lambda: jd.Network(jnp.sum, X[:0], filter=None), "no examples"),
        (lambda: jd.Network(jnp.sum, X * np.nan, filter=None), "NaN"),
        (lambda: jd.Network(X, filter=None), "loss must be a function"),
        (lambda: jd.Network(jnp.sum, filter=0.5), "filter must be"),
        (lambda: jd.risk(jd.DeepLinear(X, Y, MIXTURE), layers(2, 3, 1)[::-1]), "layer 0 must"),
        (lambda: jd.risk(jd.DeepLinear(X, Y, MIXTURE), layers(2, 3, 2)), r"layer 1 .* \(1, 3\)"),
        (lambda: jd.risk(jd.DeepLinear(X, Y, jd.Cutout(size=1)), layers(2, 1)), "use a Network"),
        (
            lambda: jd.risk(
                jd.DeepLinear(X, Y, jd.Dropout(keep_prob=0.5, sites={0: 0})), layers(2, 1)
            ),
            "use a Network",
        ),
        (lambda: jd.ShallowLinear(X, 3, MIXTURE.parts[0]), "without sites"),
        (lambda: jd.Tree(Y, X, parents=[-1, -1, 1], filter=MIXTURE), "same depth"),
        (lambda: jd.Tree(Y, X, parents=[1, -1], filter=MIXTURE), "earlier edge"),
        (lambda: jd.Tree(Y, X, parents=[-1, 0], filter=MIXTURE), "1 leaves, but y has 2"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
