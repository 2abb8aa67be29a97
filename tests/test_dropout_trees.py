"""Dropout trees, the first-layer replacement, and the search for a branching."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.approximation import (
    DropoutTree,
    FirstLayer,
    Perceptron,
    accurate_tree,
    audit,
    realisations,
)
from tests.networks import coins, layers, normal
from tests.oracles import KEY

LAYERS = layers(1, 2, 4, 3, 1, biases=True, scale=0.5)
NETWORK, GRID = Perceptron(LAYERS, jnp.tanh), np.linspace(-2, 2, 9)
HALF = jd.DropConnect(keep_prob=0.5)
W1, X = jnp.array([[1, -2], [0.5, 3]]), jnp.array([0.7, -0.4])


def literal(mask_of, branching, x, level=3, vertex=0):
    """Definition 22, by recursion."""
    matrix, bias = LAYERS[level]
    if level == 0:
        return np.tanh(matrix @ x + bias)
    count = branching[level - 1]
    terms = [
        (matrix * mask_of(level, vertex, child))
        @ literal(mask_of, branching, x, level - 1, vertex * count + child)
        for child in range(count)
    ]
    return (np.tanh if level < 3 else np.array)(np.mean(terms, axis=0) + bias)


@pytest.mark.parametrize("filter", [HALF, jd.Dropout(keep_prob=0.7)])
def test_both_forms_are_the_recursive_tree(filter):
    branching, x = (2, 3, 4), np.array([0.8])
    tree = DropoutTree(NETWORK, filter, branching=branching)
    masks = jax.device_get(tree.masks(KEY))
    assert_allclose(tree(KEY, x), literal(lambda j, v, c: masks[j - 1][v, c], branching, x), 1e-12)
    means = [jnp.mean(mask[:1], axis=1, keepdims=True) for mask in masks]
    shared = DropoutTree(NETWORK, filter, branching=branching, shared=True)
    assert_allclose(
        shared.under(means, x), literal(lambda j, v, c: masks[j - 1][0, c], branching, x), 1e-12
    )
    assert_allclose(tree.replaced(x), literal(lambda *_: 1, branching, x), rtol=1e-12)
    assert (tree.leaves, tree.parameters) == (
        24,
        24 * 4 + 24 * 8 + 12 * 4 + 12 * 12 + 4 * 3 + 4 * 3 + 1,
    )


@pytest.mark.parametrize("shared", [False, True])
def test_the_variance_of_one_layer(shared):
    network = Perceptron([np.array([[0.5], [1.5]]), np.array([[1.0, -2.0]])], [None, None])
    tree = DropoutTree(network, jd.DropConnect(keep_prob=0.3), branching=3, shared=shared)
    found = audit(KEY, tree, [1.0], samples=100_000)
    assert_allclose(found.variance, 7.194444, rtol=0.02)
    assert found.squared_bias < 16 * found.standard_error**2
    assert found.replacement_error == 0


@pytest.mark.parametrize("law", [jd.DropConnect, jd.Dropout])
def test_the_error_falls_as_the_root_of_the_branching(law):
    def scaled_error(count):
        tree = DropoutTree(NETWORK, law(keep_prob=0.5), branching=count)
        errors = realisations(KEY, tree, GRID, count=150) - jax.vmap(NETWORK)(GRID)[None]
        return np.sqrt(count * np.mean(np.max(errors**2, axis=1)))

    errors = [scaled_error(count) for count in (8, 16, 32)]
    assert max(errors) < 1.25 * min(errors)


def test_lower_levels_can_stay_plain():
    tree, x = DropoutTree(NETWORK, HALF, branching=(5,)), np.array([0.8])
    (mask,) = tree.masks(KEY)
    assert_allclose(tree(KEY, x), (LAYERS[3][0] * mask[0].mean(0)) @ NETWORK(x, 3) + LAYERS[3][1])


@pytest.mark.parametrize(("activation", "share"), [(jax.nn.relu, 1), (lambda x: x, 0.5)])
def test_the_first_layers_moments(activation, share):
    first = FirstLayer(keep_prob=0.8, activation=activation)
    sides = np.array([activation(X), -activation(-X)]) / first.slopes

    def product(mask):
        return np.einsum(
            "rc,src,sc->r", W1, mask[:8].reshape(2, 2, 2), mask[8:].reshape(2, 2) * sides
        )

    outcomes = [(product(mask), chance) for mask, chance in coins([0.5] * 8 + [0.8] * 4)]
    variance = sum(chance * (z - np.asarray(W1 @ X)) ** 2 for z, chance in outcomes)
    assert_allclose(variance, share * np.array([1.695, 2.34375]), rtol=1e-12)
    assert_allclose(first.moments(W1, HALF, X), [W1 @ X, variance], rtol=1e-12)
    tree = DropoutTree(
        Perceptron([W1], [None]), HALF, branching=(), first_layer=first.with_copies(5)
    )
    found = audit(KEY, tree, X[None], samples=100_000)
    assert_allclose(5 * found.variance, variance.sum(), rtol=0.03)
    assert found.squared_bias < 16 * found.standard_error**2
    assert found.replacement_error < 1e-15


@pytest.mark.parametrize(
    ("activation", "errors"),
    [
        (jnp.tanh, [9.13e-2, 1.00e-3, 1.00e-5]),
        (jax.nn.elu, [1.40e-1, 1.60e-2, 1.62e-3]),
        (lambda x: jax.nn.leaky_relu(x, 0.2), [0, 0, 0]),
    ],
)
def test_the_first_layers_replacement_error(activation, errors):
    firsts = [FirstLayer(keep_prob=0.8, activation=activation, scale=s) for s in (1, 0.1, 0.01)]
    found = [abs(first.replaced(W1, X) - W1 @ X).max() for first in firsts]
    assert_allclose(found, errors, rtol=5e-3, atol=1e-15)


def test_a_tree_escapes_both_counterexamples():
    hinge = Perceptron([(np.ones((1, 1)), -np.ones(1)), np.ones((1, 1))], jax.nn.relu)
    tree = DropoutTree(hinge, HALF, branching=40, first_layer=FirstLayer(keep_prob=0.8, copies=200))
    found = audit(KEY, tree, [1.5, 2, 3], targets=[0.5, 1, 2], samples=300)
    assert found.replacement_error.max() < 1e-14
    assert found.mean_squared_error.max() < 0.2


def test_an_equinox_model_converts():
    model = eqx.nn.MLP(2, 2, 2, 2, final_activation=jnp.sin, key=KEY)
    assert_allclose(DropoutTree(model, HALF, branching=2).replaced(X), model(X), rtol=1e-12)


@pytest.mark.parametrize("first_layer", [None, FirstLayer(keep_prob=0.8)])
def test_the_search_reaches_its_tolerance(first_layer):
    found = accurate_tree(KEY, NETWORK, GRID, filter=HALF, tolerance=0.02, first_layer=first_layer)
    draws = realisations(jax.random.key(1), found.tree, GRID, count=4000)
    largest = np.abs(draws - jax.vmap(NETWORK)(GRID)[None]).max(axis=(1, 2))
    assert np.mean(largest > 0.02) < found.failure_bound < 0.02
    assert np.quantile(largest, 0.98) > 0.02 / 2.5  # and it is not far larger than it need be


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FirstLayer(keep_prob=0.5, activation=jnp.abs), "add up to 0"),
        (lambda: FirstLayer(keep_prob=0.5, activation=jax.nn.sigmoid), "must be 0 at 0"),
        (lambda: DropoutTree(NETWORK, HALF, branching=1000), "1,000,000,000 leaves"),
        (lambda: DropoutTree(NETWORK, HALF, branching=[2] * 4), "needs 3 branching numbers"),
        (lambda: DropoutTree(eqx.nn.LayerNorm(3), HALF, branching=2), "cannot read a LayerNorm"),
        (
            lambda: audit(KEY, DropoutTree(NETWORK, HALF, branching=2), normal(3, 2)),
            "must have shape",
        ),
        (
            lambda: accurate_tree(
                KEY,
                NETWORK,
                GRID,
                filter=HALF,
                tolerance=1e-4,
                failure_prob=0.1,
                first_layer=FirstLayer(keep_prob=0.9, activation=jnp.tanh, scale=3),
            ),
            "lower the first layer's scale",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
