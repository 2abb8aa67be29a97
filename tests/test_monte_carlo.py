"""Monte Carlo against enumeration."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.numerics.lattice import draw_lattice, fast_key
from jaxdrop.rates.verification import compare
from tests.networks import tanh_loss, tanh_network, tanh_weights, within_errors
from tests.oracles import KEY, flat

W = jax.tree.map(jnp.asarray, tanh_weights())
ENTRIES, UNITS = jd.DropConnect(keep_prob=0.7), jd.Dropout(keep_prob=0.9, sites={"out": 1})
ONE_COIN = jd.DropBlock(keep_prob=0.7, size=3, sites={"out": 1})


@pytest.mark.parametrize(
    ("filter", "samples", "per_example"),
    [
        (ENTRIES, 4096, False),
        (ENTRIES, 256, True),
        (ENTRIES, 100, False),
        (UNITS, 1024, False),
        (ONE_COIN, 4096, False),
    ],
)
def test_estimates_are_unbiased_and_their_intervals_cover(filter, samples, per_example):
    problem, keys = tanh_network(filter, per_example=per_example), jax.random.split(KEY, 1500)
    found = jax.lax.map(lambda key: jd.estimate_risk(key, problem, W, samples=samples), keys)
    errors = found.value - jd.risk(problem, W)
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(len(keys))
    assert 0.92 < np.mean(np.abs(errors) <= 1.96 * found.standard_error) < 0.98


def _exponential(w):
    return jnp.exp(jnp.sum(w))


@jax.jit(static_argnames="samples")
def _many_estimates(w, keep_prob, samples):
    problem = jd.Network(_exponential, filter=jd.DropConnect(keep_prob=keep_prob))
    keys = jax.random.split(KEY, 200)
    return jax.lax.map(lambda key: jd.estimate_risk(key, problem, w, samples=samples), keys)


@pytest.mark.parametrize(
    ("scale", "keep_prob", "samples", "dtype", "least_ok"),
    [
        (0.3, 0.5, 4096, "float64", 1),
        (0.05, 0.1, 4096, "float64", 0.9),
        (0.12, 0.1, 4096, "float64", 0),
        (0.4, 0.1, 4096, "float64", 0),
        (0.01, 0.01, 4096, "float64", 0.9),
        (0.05, 0.01, 4096, "float64", 0),
        (0.3, 0.999, 64, "float64", 0),
        (1e-6, 0.7, 4096, "float32", 1),
    ],
)
def test_an_estimate_that_is_ok_covers_where_masks_are_rare(
    optimised, scale, keep_prob, samples, dtype, least_ok
):
    w = (scale * np.linspace(-0.5, 1, 8)).astype(dtype)
    exact = np.prod(1 - keep_prob + keep_prob * np.exp(np.float64(w) / keep_prob))
    found = jax.device_get(_many_estimates(w, keep_prob, samples))
    ok = found.status == jd.Status.OK
    assert ok.mean() >= least_ok
    assert (found.status[~ok] == jd.Status.TOO_FEW_SAMPLES).all()
    assert np.sum(np.abs(found.value - exact) > 1.96 * found.standard_error) <= 0.1 * ok.sum()


def test_sampled_rates_that_differ_by_more_than_is_detectable_disagree():
    problem = jd.Network(lambda w: (1 - w[0]) ** 2, filter=jd.Gaussian(keep_prob=0.8))
    found = jd.verify(KEY, jd.sampled(KEY, problem), jnp.zeros(1))
    assert found.agrees
    assert abs(found.value / 2.5 - 1) < found.detectable < 0.05
    wrong = 1.1 * found.simulated
    error = jd.sampled(KEY, problem).curvature(found.weights).sampling_error(jnp.ones(1), wrong)
    simulated = jd.SimulatedRate(
        wrong, error, error, linearised=found.linearised, status=found.status
    )
    assert not compare(found.run, found.rate, simulated, 1e-3).agrees


def test_strata_and_masks_for_each_example_both_lower_the_error():
    def error(stratify, **options):
        problem = tanh_network(ENTRIES, **options)
        return jd.estimate_risk(KEY, problem, W, stratify=stratify).standard_error

    assert error(True) < error(False) / 2
    assert error(False, per_example=True) < error(False) / 1.3


@pytest.mark.parametrize("words", [7, 500])
def test_a_lattice_visits_every_stratum_about_once(words):
    lattice = draw_lattice(fast_key(KEY), words, 31)
    points = np.sort(np.asarray(jax.vmap(lattice.point)(jnp.arange(31))) / 2**32, axis=0)
    assert np.abs(points - (np.arange(31)[:, None] + 0.5) / 31).max() < 2 / 31


@pytest.mark.parametrize("per_example", [False, True])
def test_derivatives(per_example):
    problem = tanh_network(ENTRIES, per_example=per_example)
    gradient, product = jax.jvp(jax.grad(lambda w: jd.risk(problem, w)), (W,), (W,))
    for estimate, exact in (
        (jd.estimate_gradient(KEY, problem, W), gradient),
        (jd.estimate_hvp(KEY, problem, W, W), product),
    ):
        assert within_errors(estimate, exact)
        assert np.linalg.norm(flat(estimate.standard_error)) < 0.02 * np.linalg.norm(flat(exact))


def test_the_chunk_size_changes_nothing():
    problem = tanh_network(ENTRIES)
    results = [jd.estimate_risk(KEY, problem, W, chunk_size=size) for size in (None, 1, 50, 900)]
    for other in results[1:]:
        assert_allclose(other.value, results[0].value, rtol=1e-13)
        assert_allclose(other.standard_error, results[0].standard_error, rtol=1e-10)


def test_a_sampled_risk_is_the_estimate_with_its_key():
    problem = tanh_network(ENTRIES)
    fixed = jd.sampled(KEY, problem, chunk_size=300)
    value, gradient = jax.value_and_grad(lambda w: jd.risk(fixed, w))(W)
    assert_allclose(value, jd.estimate_risk(KEY, problem, W).value, rtol=1e-13)
    assert_allclose(flat(gradient), flat(jd.estimate_gradient(KEY, problem, W).value), rtol=1e-11)


def test_a_precision_in_place_of_a_count():
    problem = tanh_network(ENTRIES)
    coarse, fine = (jd.estimate_risk(KEY, problem, W, precision=p) for p in (3e-3, 1e-3))
    assert 0.7e-3 < fine.standard_error <= 1e-3
    assert within_errors(fine, jd.risk(problem, W))
    assert fine.samples > 4 * coarse.samples
    with pytest.raises(jd.StatusError, match=r"precision was not reached.*after [\d,]+ samples"):
        jd.estimate_risk(KEY, problem, W, precision=1e-9, samples=10_000)


def test_memory_does_not_grow_with_the_samples():
    def temporary(verb, samples):
        run = jax.jit(lambda problem, w: verb(KEY, problem, w, samples=samples))
        return run.lower(tanh_network(ENTRIES), W).compile().memory_analysis().temp_size_in_bytes

    assert temporary(jd.estimate_risk, 10**7) <= 1.1 * temporary(jd.estimate_risk, 10**4)


def test_new_values_do_not_recompile_and_bad_traced_ones_give_a_status():
    chex.clear_trace_counter()
    data, loss = tanh_network(None).data, chex.assert_max_traces(tanh_loss, n=3)

    def estimate(keep_prob):
        problem = jd.Network(loss, data, filter=jd.DropConnect(keep_prob=keep_prob))
        return jd.estimate_risk(KEY, problem, W)

    assert estimate(0.5).value > estimate(0.8).value > estimate(1.0).value
    chex.clear_trace_counter()
    batch = jax.vmap(estimate)(jnp.array([0.8, 1.0, 1.5]))
    assert batch.status.tolist() == [0, 0, jd.Status.INVALID_INPUT]
    assert_allclose(batch.value[1], jd.risk(tanh_network(None), W), rtol=1e-13)


def test_a_derivative_that_sampling_would_get_wrong_is_refused():
    def estimate(keep_prob):
        return jd.estimate_risk(KEY, tanh_network(jd.DropConnect(keep_prob=keep_prob)), W).value

    with pytest.raises(NotImplementedError, match="with respect to its filter"):
        jax.grad(estimate)(0.7)


def test_float32_stays_float32():
    exact = jd.risk(tanh_network(ENTRIES), W)
    data, w = jax.tree.map(lambda x: x.astype(jnp.float32), (tanh_network(None).data, W))
    estimate = jd.estimate_risk(KEY, jd.Network(tanh_loss, data, filter=ENTRIES), w)
    assert estimate.value.dtype == jnp.float32
    assert within_errors(estimate, exact)


def test_bad_options():
    class Bowl(jd.AbstractProblem):
        def risk(self, w):
            return w @ w

    with pytest.raises(ValueError, match="no masks to draw"):
        jd.estimate_risk(KEY, Bowl(), jnp.ones(2))
    with pytest.raises(ValueError, match="samples must be at least 2"):
        jd.estimate_risk(KEY, tanh_network(ENTRIES), W, samples=1)
    with pytest.raises(ValueError, match="direction must be shaped"):
        jd.estimate_hvp(KEY, tanh_network(ENTRIES), W, W["in"])
