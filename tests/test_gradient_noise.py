"""Gradient noise against explicit gradients, and its chance of lengthening against SciPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxdrop as jd
from jaxdrop.diagnostics import (
    example_noise,
    gaussian_lengthening,
    mask_noise,
    mean_gaussian_norm,
    sphere_lengthening,
)
from tests.networks import coins, normal, regression, tanh_loss, tanh_network, tanh_weights
from tests.oracles import KEY, flat


def gradients(w, data):
    return np.array([flat(jax.grad(tanh_loss)(w, example)) for example in zip(*data, strict=True)])


@pytest.mark.parametrize(("examples", "block_bytes"), [(7, 2**27), (8, 400), (40, 1000)])
def test_the_covariance_of_examples(examples, block_bytes, monkeypatch):
    monkeypatch.setattr("jaxdrop.diagnostics.noise._BLOCK_BYTES", block_bytes)
    w, data = tanh_weights(), regression(2, 2, examples)
    rows, noise = gradients(w, data), example_noise(tanh_loss, w, data)
    covariance, rank = np.cov(rows.T, bias=True), min(examples - 1, 15)
    values, vectors = np.linalg.eigh(covariance)
    assert noise.rank == rank
    assert noise.covariance is None
    assert_allclose(flat(noise.gradient), rows.mean(axis=0), rtol=1e-12)
    assert_allclose(noise.variances[:rank], values[::-1][:rank], rtol=1e-8)
    assert_allclose(
        abs(noise.components[:rank]), abs(rows.mean(axis=0) @ vectors)[::-1][:rank], 1e-6
    )
    assert_allclose(
        example_noise(tanh_loss, w, data, covariance=True).covariance, covariance, atol=1e-11
    )


@pytest.mark.parametrize("replace", [True, False])
def test_a_batchs_covariance_is_that_of_all_batches(replace):
    w, data = tanh_weights(), regression(2, 2, 7)
    rows, noise = gradients(w, data), example_noise(tanh_loss, w, data, covariance=True)
    batches = (
        itertools.product(range(7), repeat=3) if replace else itertools.combinations(range(7), 3)
    )
    means = np.array([rows[list(batch)].mean(axis=0) for batch in batches])
    batch = noise.for_batch(3, replace=replace)
    assert_allclose(batch.covariance, np.cov(means.T, bias=True), atol=1e-11)
    assert batch.rank == noise.rank == 6


def test_the_covariance_of_masks():
    w, problem = tanh_weights(), tanh_network(jd.Dropout(keep_prob=0.6, sites={"out": 1}))

    @jax.jit
    @jax.grad
    def gradient(w, mask):
        return jax.vmap(tanh_loss, (None, 0))(
            w | {"out": w["out"] * mask[None]}, problem.data
        ).mean()

    rows, chances = zip(
        *((flat(gradient(w, mask)), p) for mask, p in coins([0.6] * 3)), strict=True
    )
    expected = np.linalg.eigvalsh(np.cov(np.transpose(rows), aweights=chances, bias=True))[::-1]
    noises = jax.vmap(lambda key: mask_noise(key, problem, w, samples=10_000))(
        jax.random.split(KEY, 2)
    )
    assert_allclose(noises.variances.mean(axis=0), expected, rtol=0.06, atol=1e-10)


def test_the_corrected_bounds_hold_for_normal_noise():
    noise = example_noise(jnp.dot, jnp.ones(3), normal(500, 3) * [2, 1, 0.3] + [5, 0, 1])
    errors = normal(200_000, 3) * np.sqrt(noise.variances)
    lengths = np.linalg.norm(errors + np.asarray(noise.components), axis=1)
    low, high = noise.norm_bounds()
    assert low < np.linalg.norm(errors, axis=1).mean() < high
    assert noise.squared_norm_bounds()[0] < noise.trace < noise.squared_norm_bounds()[1]
    assert 0 < np.mean(lengths > noise.norm_limit(0.1)) < 0.1
    assert_allclose(
        noise.lengthening(), np.mean(lengths >= np.linalg.norm(noise.gradient)), atol=0.004
    )
    one = example_noise(jnp.dot, jnp.ones(1), np.array([[1.0], [-1.0]]))
    assert_allclose(one.norm_bounds(), np.sqrt(2 / np.pi))  # under the thesis's bound of 1
    for dimension in (1, 99, 100, 1000):
        assert_allclose(mean_gaussian_norm(dimension), stats.chi(dimension).mean(), rtol=1e-11)


def test_noise_on_a_sphere():
    found = jax.vmap(lambda n: sphere_lengthening(1.0, 1.0, n))(jnp.array([1, 2, 3, 10]))
    assert_allclose(found, [1 / 2, 2 / 3, 3 / 4, 0.941346598], rtol=1e-9)
    assert_allclose(sphere_lengthening(2, 1.2, 2), 0.5 + np.arcsin(0.3) / np.pi, rtol=1e-12)
    assert sphere_lengthening(1, 2.5, 7) == sphere_lengthening(0, 1, 1) == 1


def test_isotropic_normal_noise():
    for dimension, norm in itertools.product([1, 2, 5, 100, 10**4], [0.01, 1, 5, 30, 300, 10**4]):
        expected = stats.ncx2.sf(norm**2, dimension, norm**2)
        assert_allclose(gaussian_lengthening(3 * norm, 9, dimension=dimension), expected, rtol=1e-9)
    assert_allclose(gaussian_lengthening(30, 1, dimension=100), 0.950538503, rtol=1e-9)
    assert_allclose(gaussian_lengthening(1e6, 1, dimension=10**6), 0.691, atol=5e-4)
    over_radii = stats.chi(2).expect(
        lambda r: float(sphere_lengthening(1, float(r), 2)), points=[2], ub=12
    )
    assert_allclose([gaussian_lengthening(1, 1, dimension=2), over_radii], 0.732879804, rtol=1e-7)
    assert gaussian_lengthening(0, 1) == gaussian_lengthening(1, 0) == 1


def test_any_normal_noise():
    assert_allclose(gaussian_lengthening([1, -2, 0.5, 3], [2, 1, 0.5, 0.1]), 0.68566, atol=1e-5)
    generator, draws = np.random.default_rng(0), normal(100_000, 40)
    for _ in range(20):
        variances = 10 ** generator.uniform(-6, 0, 40) * (generator.random(40) < 0.8)
        gradient = 10 ** generator.uniform(-3, 1, 40) * (generator.random(40) < 0.3)
        expected = np.mean(
            np.sum((gradient + draws * variances**0.5) ** 2, 1) >= gradient @ gradient
        )
        assert_allclose(gaussian_lengthening(gradient, variances), expected, atol=0.007)


def test_too_many_gradients_are_refused():
    with pytest.raises(ValueError, match="order 9,000"):
        example_noise(lambda w, x: x * w.sum(), jnp.ones(10**4), jnp.ones(9000))
