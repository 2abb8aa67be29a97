"""The largest eigenvalues, their trace along a run, and the transport from the start."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.diagnostics import (
    eigenvalue_drift,
    printed_prediction,
    spectrum_trace,
    top_eigenvalues,
    top_eigenvalues_along,
    transport,
)
from tests.networks import Planted, normal
from tests.oracles import KEY, dense_eigenvalues, small

POINTS = np.linspace(-1, 1, 20)
CHEBYSHEV = 16 * POINTS**5 - 20 * POINTS**3 + 5 * POINTS


def loss(w):
    first, bias, last = w[:-1].reshape(3, -1)
    outputs = jnp.tanh(jnp.outer(POINTS, first) + bias[None]) @ last + w[-1]
    return jnp.mean((outputs - CHEBYSHEV) ** 2) / 2


def start(width, seed=0):
    scales = np.repeat([1, width**-0.5], [2 * width, width + 1])
    return jnp.asarray(np.random.default_rng(seed).uniform(-scales, scales))


hessian = jax.jit(jax.hessian(loss))


def descending(w):
    return np.linalg.eigvalsh(hessian(w))[::-1]


def descend(w, steps, step_size=0.1):
    return jax.lax.fori_loop(0, steps, lambda _, w: w - step_size * jax.grad(loss)(w), w)


@pytest.mark.parametrize("width", [3, 30])
def test_the_top_eigenpairs_are_the_hessians(width):
    starts = jnp.stack([start(width, seed) for seed in range(3)])
    found = jax.jit(jax.vmap(lambda w: top_eigenvalues(loss, w)))(starts)
    for w, values, vectors in zip(starts, found.values, found.vectors, strict=True):
        assert_allclose(values, descending(w)[:5], rtol=1e-9)
        assert_allclose(vectors @ hessian(w), values[:, None] * vectors, atol=1e-5)


@pytest.mark.parametrize(
    "values",
    [
        [3, 3, 3, 2, 2, *np.linspace(-9, 1.9, 195)],
        [1, *[0] * 199],
        [-1] * 200,
        [0] * 200,
        -np.linspace(1, 2, 200),
        [2 + 1e-9, 2, 1.5, *np.linspace(1, 0, 197)],
    ],
)
def test_repeated_zero_and_negative_eigenvalues(values):
    found = top_eigenvalues(Planted(jnp.array(values, float)), jnp.ones(200))
    assert_allclose(found.values, values[:5], atol=1e-8)


def test_eigenvalues_that_merge_along_a_run_are_kept_apart():
    problem = small(singular=(0.7, 0.7, 0.7))
    w0 = jd.sample_weights(KEY, problem, std=0.02, around=jd.sample_minimizer(KEY, problem))
    run = jd.gradient_flow(problem, w0, t1=300.0, records=31, observe=lambda problem, w: w)
    found = top_eigenvalues_along(problem, run.observed)
    expected = [
        dense_eigenvalues(problem, jd.Weights(*w))[::-1][:5]
        for w in zip(*run.observed, strict=True)
    ]
    assert_allclose(found.values, expected, rtol=1e-5)


def test_the_drift_is_right_to_first_order_and_is_the_derivative():
    w = start(3)
    top = top_eigenvalues(loss, w, count=2)

    def error(size):
        change = descending(descend(w, 1, size))[:2] - top.values
        return change - eigenvalue_drift(loss, w, top, step_size=size)

    assert_allclose(error(0.01) / error(0.005), 4, rtol=0.03)
    slope = jax.grad(lambda w: top_eigenvalues(loss, w, count=2).values[1])(w)
    assert_allclose(
        -slope @ jax.grad(loss)(w), eigenvalue_drift(loss, w, top, step_size=1)[1], 1e-9
    )


def test_the_edge_of_stability():
    starts = jnp.stack([start(30, seed) for seed in range(4)])
    options = {"step_size": 0.1, "steps": 30_000, "records": 16}
    traces = jax.vmap(lambda w: spectrum_trace(loss, w, **options))(starts)
    assert np.all(traces.edge_ratios[:, 0] < 0.5)
    assert np.all(np.abs(traces.edge_ratios[:, 5:] - 1) < 0.05)
    for values, w in zip(traces.values, traces.weights, strict=True):
        assert_allclose(values[-1], descending(w)[:5], rtol=1e-7)


def test_a_dense_trace_counts_the_negative_eigenvalues():
    trace = spectrum_trace(loss, start(3), step_size=0.1, steps=7, records=3, dense=True)
    expected = np.array([descending(descend(start(3), int(count))) for count in trace.counts])
    assert_allclose(trace.values, expected, atol=1e-12)
    assert trace.negatives.tolist() == np.sum(expected < 0, axis=1).tolist()
    with pytest.raises(jd.StatusError, match="diverged"):
        spectrum_trace(loss, start(3), step_size=1e3, steps=500, records=3, dense=True)


def test_transport_is_autodiff_through_the_loop():
    w0 = start(3)
    found = jax.vmap(lambda v: transport(loss, w0, v, step_size=0.1, steps=6))(jnp.eye(10))
    product = np.eye(10)
    for steps in range(6):
        product -= 0.1 * hessian(descend(w0, steps)) @ product
    assert_allclose(found.moved.T, product, atol=1e-12)
    assert_allclose(found.pulled_back, product.T @ hessian(descend(w0, 6)) @ product, atol=1e-12)
    assert_allclose(found.hessian, jax.hessian(lambda w: loss(descend(w, 6)))(w0), atol=1e-12)
    assert np.abs(product - product.T).max() > 1e-5


def test_the_printed_prediction_fails_on_a_quadratic_and_follows_booles_map():
    values = jnp.array([3.0, 1.0])
    measured = spectrum_trace(
        lambda w: values @ w**2 / 2, jnp.ones(2), step_size=0.1, steps=3, count=2
    )
    printed = printed_prediction(values, step_size=0.1, steps=3)
    assert_allclose(measured.values, [values] * 4)
    assert np.all(printed[-1] > 1.4 * values)
    s = (0.1 * printed) ** -0.5
    assert_allclose(s[1:], np.abs(s[:-1] - 1 / s[:-1]), rtol=1e-12)


def test_a_hundred_thousand_weights_need_no_matrix():
    x = normal(64, 780)

    def large(w):
        return jnp.mean((jnp.tanh(x @ w[0]) @ w[1] - 1) ** 2)

    def run(w):
        return spectrum_trace(large, w, step_size=0.01, steps=10, records=3)

    w = normal(780, 128) / 30, normal(128) / 10
    assert jax.jit(run).lower(w).compile().memory_analysis().temp_size_in_bytes < 2e8
    with pytest.raises(ValueError, match="99,968 weights"):
        spectrum_trace(large, w, step_size=0.01, steps=10, dense=True)


def test_bad_input():
    with pytest.raises(ValueError, match=r"count must be at most 2"):
        top_eigenvalues(jnp.sum, jnp.ones(2))
    with pytest.raises(ValueError, match="one floating-point scalar"):
        top_eigenvalues(jnp.sin, jnp.ones(9))
    with pytest.raises(jd.StatusError, match="NaN"):
        top_eigenvalues(lambda w: jnp.sum(jnp.sqrt(-w)), jnp.ones(200))
