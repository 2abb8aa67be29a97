"""Dropout SGD, the projected flow, and what predicts them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxdrop as jd
from tests.networks import coins, deep, layers, normal, regression
from tests.oracles import KEY, flat, planted, shallow

X, Y = regression(3, 1)
LINEAR, START = jd.DeepLinear(X, Y, jd.DropConnect(keep_prob=0.7)), (jnp.zeros((1, 3)),)
CONSTRAINTS = [None, jd.Box(-0.25, 0.3), jd.Ball(0.4)]


def many(runs, problem, w0, **options):
    keys = jax.random.split(KEY, runs)
    return jax.vmap(lambda key: jd.dropout_sgd(key, problem, w0, **options))(keys)


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_the_mean_of_sgd_tends_to_the_flow(constraint):
    problem, w0 = deep()[0], layers(3, 2, 2, scale=0.2)
    flow = jd.gradient_flow(problem, w0, t1=1.0, constraint=constraint).weights
    free = jd.gradient_flow(problem, w0, t1=1.0).weights
    assert constraint is None or np.linalg.norm(flat(flow) - flat(free)) > 0.3

    def gap(steps):
        runs = many(
            200, problem, w0, step_size=1 / steps, steps=steps, batch_size=4, constraint=constraint
        )
        assert_allclose(runs.times[:, -1], 1)
        return np.linalg.norm(flat(jax.tree.map(lambda x: x.mean(0), runs.weights)) - flat(flow))

    coarse, fine = gap(100), gap(3000)
    assert fine < coarse / 4
    assert fine < 0.02


@pytest.mark.parametrize("constraint", CONSTRAINTS[1:])
def test_the_projected_flow_is_the_limit_of_projected_descent(constraint):
    problem, w0 = deep()[0], jax.tree.map(jnp.asarray, layers(3, 2, 2, scale=0.4))

    def step(_, w):
        return constraint.project(
            jax.tree.map(lambda a, g: a - 1e-5 * g, w, jax.grad(problem.risk)(w))
        )

    expected = jax.lax.fori_loop(0, 100_000, step, constraint.project(w0))
    run = jd.gradient_flow(problem, w0, t1=1.0, constraint=constraint)
    assert_allclose(flat(run.weights), flat(expected), atol=5e-5)
    assert run.steps < 1500


@pytest.mark.parametrize("constraint", CONSTRAINTS[1:])
def test_flow_and_sgd_end_at_the_constrained_minimizer(constraint):
    box = isinstance(constraint, jd.Box)
    expected = scipy.optimize.minimize(
        lambda v: float(jd.risk(LINEAR, (v[None],))),
        np.zeros(3),
        method="SLSQP",
        bounds=[(-0.25, 0.3)] * 3 if box else None,
        constraints=() if box else {"type": "ineq", "fun": lambda v: 0.16 - v @ v},
        tol=1e-14,
    ).x
    flow = jd.gradient_flow(LINEAR, START, constraint=constraint)
    assert_allclose(flat(flow.weights), expected, atol=1e-6)
    assert np.linalg.norm(flat(jax.grad(LINEAR.risk)(flow.weights))) > 0.1
    run = jd.dropout_sgd(
        KEY,
        LINEAR,
        START,
        step_size=lambda t: 0.5 / (10.0 + t.astype(float)),
        steps=50_000,
        constraint=constraint,
    )
    assert_allclose(flat(run.weights), expected, atol=0.01)


@jax.numpy_dtype_promotion("standard")  # for Adam
def test_without_masks_a_step_is_the_optimisers():
    problem, optimizer = (
        jd.DeepLinear(X, Y, jd.Dropout(keep_prob=1), weight_decay=0.1),
        optax.adam(0.01),
    )
    w0 = layers(3, 2, 1)
    run = jd.dropout_sgd(KEY, problem, w0, optimizer=optimizer, steps=7, records=4)
    plain = jd.gradient_descent(
        problem, w0, optimizer=optimizer, steps=7, records=8, observe=jd.risk
    )
    assert_allclose(flat(run.weights), flat(plain.weights), rtol=1e-10)
    assert run.times.tolist() == [0, 3, 6, 7]
    risks = plain.observed
    assert_allclose(run.losses, [risks[0], risks[:3].mean(), risks[3:6].mean(), risks[6]], 1e-10)


def test_a_diverging_run_reports_its_step():
    problem = jd.Network(lambda w: w @ w / 2, filter=jd.DropConnect(keep_prob=1))
    w0, size = jnp.ones(1), 2.0**8 + 1  # each step multiplies by -2^8
    run = jd.dropout_sgd(KEY, problem, w0, step_size=size, steps=1000, records=3, throw=False)
    assert (run.status, run.steps) == (jd.Status.DIVERGED, 65)  # its loss is 2^1024
    with pytest.raises(jd.StatusError, match=r"diverged.*at step 128\b"):
        jd.gradient_descent(problem, w0, step_size=size, steps=1000, records=3)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_the_noise_floor(batch_size):
    if batch_size is None:
        problem = shallow(planted([0.8, 0.6], 2, 2), 3)
        w = jd.sample_minimizer(KEY, problem)
    else:
        problem, w = LINEAR, jd.gradient_flow(LINEAR, START).weights
    values = jd.normal_spectrum(problem, w).expanded()
    options = {"step_size": 0.01 / values[-1], "batch_size": batch_size}
    steps = int(6 / (options["step_size"] * values[0]))
    runs = many(100, problem, w, steps=2 * steps, observe=jd.risk, **options)
    measured = runs.observed[:, 50:].mean() - jd.risk(problem, w)
    ends = jax.tree.map(lambda x: x[:8], runs.weights)
    predicted = jax.lax.map(lambda w: jd.noise_floor(KEY, problem, w, **options).value, ends)
    assert_allclose(measured, predicted.mean(), rtol=0.1)


@pytest.mark.parametrize(("width", "hidden_layers"), [(2, 1), (2, 3), (3, 2)])
def test_the_chance_that_an_edge_is_updated(width, hidden_layers):
    w = [np.abs(m) for m in layers(1, *[width] * hidden_layers, 1)]

    @jax.jit
    @jax.grad
    def gradient(w, mask):
        signal = jnp.ones(1)
        for matrix, kept in zip(w, mask.reshape(-1, width), strict=False):
            signal = kept * jnp.tanh(matrix @ signal)
        return (w[-1] @ signal)[0]

    expected = sum(
        chance * np.array([g[0, 0] != 0 for g in gradient(w, mask)])
        for mask, chance in coins([0.6] * width * hidden_layers)
    )
    found = jd.edge_update_probability(keep_prob=0.6, width=width, hidden_layers=hidden_layers)
    assert_allclose(found, expected, rtol=1e-12)


def test_sample_complexity():
    sizes = {"weights": 2, "loss_bound": 3, "gradient_bound": 2, "smoothness": 0.5, "radius": 4}
    bounds = jd.sample_complexity(keep_prob=0.75, steps=400, **sizes)
    # Q = 4 + (4 + 6 (4 + 4)) / 4 = 17
    assert_allclose(bounds.constant_step, 4 * np.sqrt(0.75 * 17 * 3 * 0.5 * 2 / 400))
    assert_allclose(bounds.decaying_step, (3 + 4 * 2 * 0.75 * 17 * np.log(400)) / 20)
    short = jd.sample_complexity(keep_prob=0.1, steps=3, **sizes)
    assert short.constant_step == short.decaying_step == np.inf


@pytest.mark.parametrize("floor", [None, 2.0])
def test_a_fits_interval_covers_under_correlated_noise(floor):
    times = np.linspace(5, 11, 40)
    noise = 0.004 * np.cumsum(normal(1000, 10, 40), axis=-1)
    curves = 2 + (3 + 5 * noise[..., :1]) * np.exp(-0.5 * (times - 5)) + noise
    fits = jax.vmap(lambda c: jd.fit_rate(times, c, floor=floor))(curves)
    assert 0.92 < np.mean((fits.interval[:, 0] < 0.5) & (fits.interval[:, 1] > 0.5)) < 0.98
    if floor is None:
        (amplitude, rate, level), _ = scipy.optimize.curve_fit(
            lambda t, a, b, c: a * np.exp(-b * t) + c, times - 5, curves[0].mean(0), xtol=1e-14
        )
        assert_allclose(
            [fits.amplitude[0], fits.value[0], fits.floor[0]], [amplitude, rate, level], 1e-6
        )


def test_curves_without_a_decay_have_no_rate():
    times = np.arange(20.0)
    for curve in (5 - times / 10, 1 + times):
        assert jd.fit_rate(times, curve, throw=False).status == jd.Status.NO_DECAY


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either step_size or optimizer"),
        ({"step_size": -1.0}, "step_size must be in"),
        ({"step_size": 0.1, "batch_size": 0}, "batch_size must be at least"),
        ({"step_size": 0.1, "constraint": (-1, 1)}, "Box or a Ball"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jd.dropout_sgd(KEY, LINEAR, START, steps=3, **options)
    with pytest.raises(ValueError, match="low <= high"):
        jd.Box(1, -1)


def test_no_kernel_holds_a_callback():
    problem, w = deep()

    def everything(key, problem, w):
        return (
            jd.dropout_sgd(key, problem, w, step_size=0.1, steps=9, constraint=CONSTRAINTS[2]),
            jd.gradient_flow(problem, w, constraint=CONSTRAINTS[1]),
            jd.estimate_gradient(key, problem, w, precision=0.1),
            jd.general_spectrum(jd.sampled(key, problem), w, matrix_free=True),
        )

    assert "callback" not in jax.jit(everything).lower(KEY, problem, w).as_text()
