"""The simulated rate and the rates of descent, on small problems."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdrop as jd
from tests.oracles import KEY, dense_eigenvalues, moved, planted, shallow, small


class Quadratic(jd.AbstractProblem):
    """A planted spectrum, with its minimizer at all ones."""

    eigenvalues: jax.Array

    def risk(self, w):
        return jnp.sum(self.eigenvalues * (w - 1) ** 2) / 2


@pytest.mark.parametrize(
    "slow",
    [
        [1e-5],  # a restart from the gradient would settle on the fast modes
        0.01 * (1 + 2e-3 * np.arange(30)),  # a plain restart would sit on a plateau
        [0.0, 0.0, 0.01],  # a restart from the displacement would find the zeros
    ],
    ids=["hidden", "clustered", "flat"],
)
def test_simulation_finds_a_planted_rate(slow):
    eigenvalues = np.append(slow, np.linspace(0.05, 2, 60 - len(slow)))
    expected = eigenvalues[eigenvalues > 0].min()
    for seed in range(5):
        rate = jd.simulated_rate(
            jax.random.key(seed), Quadratic(jnp.array(eigenvalues)), np.ones(60)
        )
        assert abs(rate.value - expected) <= rate.error < 1e-3 * expected


def test_a_symmetric_start_does_not_hide_the_slowest_mode():
    problem = small()
    w = jd.sample_minimizer(KEY, problem)
    result = jd.verify(KEY, problem, moved(w, w, 0.01))  # stays in the core, and balanced
    assert result.agrees
    assert result.window_fit > 2 * result.eigenvalue


def test_verify_is_about_the_limit_that_the_run_reaches():
    problem = small()
    result = jd.verify(KEY, problem, jd.sample_weights(KEY, problem, std=0.5))
    np.testing.assert_allclose(result.eigenvalue, dense_eigenvalues(problem, result.weights)[6])
    assert result.agrees
    twin = jd.slowdown(problem, result.weights)
    np.testing.assert_allclose(twin.rate, result.eigenvalue)
    np.testing.assert_allclose(
        twin.value * twin.rate, dense_eigenvalues(problem, jd.balance(result.weights))[6]
    )
    assert twin.value > 2


@pytest.mark.parametrize("keep_prob", [0.01, 0.3, 0.99, 1.0])
def test_rates_agree_over_keep_probabilities(keep_prob):
    problem = small(keep_prob)
    result = jd.verify(KEY, problem, jd.sample_weights(KEY, problem, std=0.2))
    assert result.agrees
    assert abs(result.simulated - result.eigenvalue) <= result.simulated_error


def test_disagreement_is_a_finding_and_progress_changes_nothing():
    problem, lines = small(), []
    w0 = jd.sample_weights(KEY, problem, std=0.3)
    result = jd.verify(KEY, problem, w0, tolerance=1e-14, progress=lines.append)
    assert result.ok
    assert not result.agrees
    assert sum("gradient norm" in line for line in lines) > 3
    np.testing.assert_allclose(result.eigenvalue, jd.verify(KEY, problem, w0).eigenvalue)


def test_a_saddle_has_no_rate():
    problem = small()
    for saddle in (
        jd.sample_minimizer(KEY, small(singular=(0.7, 0, 0))),
        (
            np.zeros((4, 9)),
            np.zeros((3, 4)),
        ),
    ):
        result = jd.verify(KEY, problem, saddle, throw=False)
        assert (result.status, result.agrees) == (jd.Status.NOT_A_MINIMIZER, False)
        assert jd.simulated_rate(KEY, problem, saddle, throw=False).status == result.status


@pytest.mark.parametrize("gap", [0.0, 1e-10])
@pytest.mark.usefixtures("optimised")
def test_a_mode_too_slow_to_simulate_is_not_passed_over(gap):
    problem = small(0.5, singular=(0.8, 0.4, 0.2 - gap))  # alpha = 0.2
    rate = jd.simulated_rate(KEY, problem, jd.sample_minimizer(KEY, problem), throw=False)
    assert rate.status == jd.Status.UNRESOLVED


def test_window_fit_stops_at_rounding():
    problem = small()
    run = jd.gradient_flow(problem, jd.sample_weights(KEY, problem, std=0.3), t1=5000.0)
    assert run.gradient_norms[50] < 1e-14
    np.testing.assert_allclose(
        jd.window_fit(run).value, jd.sharp_rate(problem, run.weights).value, 0.05
    )


def test_window_fit_recovers_a_pure_exponential():
    run = jd.gradient_flow(Quadratic(jnp.full(60, 0.3)), np.zeros(60), t1=10.0)
    fit = jd.window_fit(run)
    np.testing.assert_allclose([fit.value, np.exp(fit.log_amplitude)], [0.3, 0.3 * 60**0.5], 1e-3)
    with pytest.raises(jd.StatusError, match="fewer than two"):
        jd.window_fit(run, fraction=0.001)


def radius_by_roots(eigenvalues, step, momentum, nesterov):
    def roots(gain):
        if nesterov:
            return np.roots([1, -(1 + momentum) * (1 - gain), momentum * (1 - gain)])
        return np.roots([1, gain - 1 - momentum, momentum])

    return max(np.abs(roots(step * value)).max() for value in eigenvalues)


METHODS = pytest.mark.parametrize(
    ("momentum", "nesterov"), [(0.0, False), (0.5, False), (0.9, False), (0.5, True), (0.95, True)]
)


@METHODS
def test_descent_rate_is_the_largest_root_over_the_whole_spectrum(momentum, nesterov):
    problem = small()
    w = jd.sample_minimizer(KEY, problem, scale_std=0.2)
    eigenvalues, options = dense_eigenvalues(problem, w)[6:], {"nesterov": nesterov}
    best = jd.descent_rate(problem, w, momentum=momentum, **options)
    limit = float(best.stability_limit)
    np.testing.assert_allclose(radius_by_roots(eigenvalues, limit, momentum, nesterov), 1)
    for step in np.linspace(0.01, 1.2, 30) * limit:
        rate = jd.descent_rate(problem, w, step_size=step, momentum=momentum, **options)
        expected = radius_by_roots(eigenvalues, step, momentum, nesterov)
        np.testing.assert_allclose([rate.contraction, np.exp(-rate.value)], expected)
        assert best.contraction <= expected + 1e-12
    tuned = [
        jd.descent_rate(problem, w, momentum=best.best_momentum + shift, **options).contraction
        for shift in (0, -0.01, 0.01)
    ]
    assert tuned[0] < min(tuned[1:])


@METHODS
def test_descent_converges_at_the_predicted_rate_and_diverges_past_its_limit(momentum, nesterov):
    problem = small()
    w = jd.sample_minimizer(KEY, problem, scale_std=0.2)
    options = {"momentum": momentum, "nesterov": nesterov}
    best = jd.descent_rate(problem, w, **options)
    # Mostly the slowest mode, since a run is too short to part it from its neighbours.
    w0 = moved(
        jd.sample_weights(KEY, problem, std=1e-6, around=w),
        jd.slowest_mode(problem, w).direction,
        1e-3,
    )

    def norms(step):
        run = jd.gradient_descent(
            problem, w0, step_size=step, steps=4000, records=4001, throw=False, **options
        )
        return np.asarray(run.gradient_norms)

    for step in 0.5 * best.best_step, best.best_step:
        recorded = norms(step)
        end = np.flatnonzero(recorded > 1e-13)[-1]
        steps = np.arange(end // 10, end)
        measured = -np.polyfit(steps, np.log(recorded[steps]), 1)[0]
        predicted = jd.descent_rate(problem, w, step_size=step, **options).value
        np.testing.assert_allclose(measured, predicted, rtol=0.01)
    assert norms(0.99 * best.stability_limit)[-1] < 1e-10
    assert not norms(1.01 * best.stability_limit).max() < 1e-2


def test_an_optax_optimiser_converges_at_the_predicted_rate():
    problem = small()
    w = jd.sample_minimizer(KEY, problem)
    w0 = jd.sample_weights(KEY, problem, std=1e-4, around=w)
    predicted = jd.descent_rate(problem, w, step_size=0.1, momentum=0.6).value
    run = jd.gradient_descent(problem, w0, optimizer=optax.sgd(0.1, 0.6), steps=int(16 / predicted))
    np.testing.assert_allclose(jd.window_fit(run).value, predicted, rtol=0.01)


def sampled_rate(problem):
    return jd.sharp_rate(problem, jd.sample_minimizer(KEY, problem), throw=False).value


@pytest.mark.parametrize(
    ("singular", "bounds"),
    [
        ((0.7, 0.3, 0.1), (0.2, 0.95)),
        ((0.7, 0.69, 0.68), (0.004, 0.95)),
        ((0.7, 0.6, 0.5), (0.8, 0.99)),
        ((0.7, 0.6, 0.5), (0.8, 1.0)),
    ],
)
def test_best_keep_prob_beats_a_fine_grid(singular, bounds):
    best = jd.best_keep_prob(KEY, small(singular=singular), bounds=bounds, samples=1)
    grid = [sampled_rate(small(p, singular)) for p in np.linspace(*bounds, 400)]
    assert bounds[0] <= best.value <= bounds[1]
    assert best.rate >= np.nanmax(grid) * (1 - 1e-9)
    np.testing.assert_allclose(best.rate, sampled_rate(small(best.value, singular)))


def test_best_keep_prob_for_one_output_is_the_published_one():
    problem = jd.ShallowLinear(planted([1.0], 1, 3), 16, jd.DropConnect(keep_prob=1, rescale=False))
    np.testing.assert_allclose(jd.best_keep_prob(KEY, problem).value ** 2, 1 / (1 + 4), rtol=1e-5)


def test_best_keep_prob_takes_the_median_over_minimizers():
    best = jd.best_keep_prob(KEY, small(), samples=6)
    np.testing.assert_allclose(best.rate, jd.rate_spread(KEY, small(best.value), samples=6).median)


def test_rate_spread_is_the_rate_at_each_draw():
    problem = shallow(small(singular=(0.7, 0.6, 0.5)).target, 4)
    spread = jd.rate_spread(KEY, problem, samples=6, scale_std=0.3)
    draws = [jd.sample_minimizer(key, problem, scale_std=0.3) for key in jax.random.split(KEY, 6)]
    expected = [dense_eigenvalues(problem, w)[7] for w in draws]
    np.testing.assert_allclose(spread.values, expected)
    np.testing.assert_allclose(
        [spread.minimum, spread.median, spread.maximum], np.quantile(expected, [0, 0.5, 1])
    )
