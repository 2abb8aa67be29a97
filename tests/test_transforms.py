"""`jit`, `vmap`, `grad` and float32."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop as jd
from tests.oracles import KEY, flat, planted, shallow, small

# The lanes fit 1, 2, 3 and 3 directions, the last without dropout; then come three that fail.
KEEP_PROBS = jnp.array([0.02, 0.6, 0.95, 1.0, 1.5, 0.7, 0.7])
TARGETS = np.stack([planted((0.7, 0.5, 0.1), 3, 9, seed) for seed in range(7)])
TARGETS[5], TARGETS[6, 0, 0] = 0, np.nan
KEYS, GOOD = jax.random.split(KEY, 7), 4


def minimizer(key, problem):
    return jd.sample_minimizer(key, problem, scale_std=0.3)


def start(key, problem):
    return jd.sample_weights(key, problem, std=0.3)


VERBS = {
    "risk": lambda key, problem: jd.risk(problem, minimizer(key, problem)),
    "sampler": minimizer,
    "spectrum": lambda key, problem: jd.normal_spectrum(problem, minimizer(key, problem)).values,
    "rate": lambda key, problem: jd.sharp_rate(problem, minimizer(key, problem)).value,
    "flow": lambda key, problem: jd.gradient_flow(problem, minimizer(key, problem), t1=1.0).weights,
    "descent": lambda key, problem: (
        jd.gradient_descent(
            problem,
            jd.sample_weights(key, problem, std=0.1, around=minimizer(key, problem)),
            step_size=0.005,
            steps=100,
        ).weights
    ),
    "simulation": lambda key, problem: jd.simulated_rate(key, problem, start(key, problem)).value,
    "nearest": lambda key, problem: jd.distance_to_minimizers(problem, start(key, problem)),
    "geometry": lambda key, problem: jd.geometry(problem, minimizer(key, problem)).project_normal(
        start(key, problem)
    ),
}


@pytest.mark.parametrize("name", VERBS)
def test_a_batch_equals_a_loop_and_a_failed_lane_spoils_no_other(name):
    def lane(key, target, keep_prob):
        return VERBS[name](key, shallow(target, 4, keep_prob))

    lowered = jax.jit(jax.vmap(lane)).lower(KEYS, TARGETS, KEEP_PROBS)
    assert "callback" not in lowered.as_text()
    batch = lowered.compile()(KEYS, TARGETS, KEEP_PROBS)
    for index in range(len(KEYS)):
        batched = flat(jax.tree.map(lambda leaf, index=index: leaf[index], batch))
        if index < GOOD:
            looped = flat(lane(KEYS[index], TARGETS[index], KEEP_PROBS[index]))
            rtol = 1e-4 if name == "simulation" else 1e-9
            np.testing.assert_allclose(batched, looped, rtol=rtol, atol=1e-12, equal_nan=False)
        else:
            assert np.isnan(batched).all()


def test_a_traced_fault_is_a_status():
    w = jd.sample_minimizer(KEY, small())
    rate = jax.jit(lambda p: jd.sharp_rate(shallow(small().target, 4, p), w))
    assert [rate(p).status for p in (0.7, 0.0, -1.0)] == [0, *[jd.Status.INVALID_INPUT] * 2]


def test_new_values_do_not_recompile():
    class Counted(jd.ShallowLinear):
        @chex.assert_max_traces(n=2)  # keep_prob=1 has a kernel of its own
        def curvature(self, w):
            return super().curvature(w)

        @chex.assert_max_traces(n=2)
        def coordinates(self, *arguments):
            return super().coordinates(*arguments)

    for index in range(GOOD):
        problem = Counted(TARGETS[index], 4, jd.Dropout(keep_prob=float(KEEP_PROBS[index])))
        w = minimizer(KEYS[index], problem)
        assert jd.sharp_rate(problem, w).ok
        assert jd.gradient_flow(problem, w, t1=1 + index).ok
        assert jd.gradient_descent(problem, w, step_size=0.01 / (1 + index), steps=3).ok


def assert_gradient_matches_differences(function, *args, step=1e-6, rtol=1e-5):
    generator = np.random.default_rng(0)
    args = jax.tree.map(np.asarray, args)  # a Python float and a varied one would each compile
    gradients = function(*args)[1]
    for index, gradient in enumerate(gradients):
        change = jax.tree.map(lambda leaf: generator.normal(size=np.shape(leaf)), args[index])

        def at(size, index=index, change=change):
            varied = jax.tree.map(lambda a, b: a + size * b, args[index], change)
            return function(*args[:index], varied, *args[index + 1 :])[0]

        difference = (at(step) - at(-step)) / (2 * step)
        np.testing.assert_allclose(flat(gradient) @ flat(change), difference, rtol=rtol, atol=1e-9)


def with_gradients(function, count):
    return jax.jit(jax.value_and_grad(function, argnums=range(count)))


def test_gradient_of_the_rate():
    def rate(target, keep_prob, scale_std):
        problem = shallow(target, 4, keep_prob, rescale=False)
        return jd.sharp_rate(problem, jd.sample_minimizer(KEY, problem, scale_std=scale_std)).value

    both = with_gradients(rate, 2)
    for singular, keep_prob, scale_std in (
        ((0.7, 0.6, 0.5), 0.7, 0.0),  # the core
        ((0.7, 0.6, 0.5), 0.7, 0.5),
        ((0.7, 0.6, 0.1), 0.7, 0.5),  # the tail
        ((0.7, 0.6, 0.5), 0.95, 2.0),  # unused directions
        ((1.0, 0.3, 0.2), 0.1, 0.0),  # two rows of padding tie at zero
        ((1.0, 0.0, 0.0), 0.5, 0.5),  # and so do two singular values
    ):
        assert_gradient_matches_differences(
            lambda *args, std=scale_std: both(*args, std), planted(singular, 3, 9), keep_prob
        )


def test_gradient_of_the_descent_rate():
    def rate(target, keep_prob, momentum):
        problem = shallow(target, 4, keep_prob)
        w = minimizer(KEY, problem)
        return jd.descent_rate(problem, w, momentum=momentum, nesterov=True).value

    assert_gradient_matches_differences(with_gradients(rate, 3), small().target, 0.7, 0.5)


@pytest.mark.parametrize("kind", ["flow", "descent"])
@pytest.mark.parametrize("recorded", [True, False])
def test_gradient_through_a_run(kind, recorded):
    def outcome(target, keep_prob, w0, length):
        problem = shallow(target, 4, keep_prob)
        if kind == "flow":
            run = jd.gradient_flow(
                problem, w0, t1=length, rtol=1e-11, records=5, observe=lambda problem, w: w
            )
        else:
            run = jd.gradient_descent(problem, w0, step_size=length / 50, steps=50, records=5)
        return jnp.sum(jnp.sin(run.weights.w1)) + (run.gradient_norms[2] if recorded else 0)

    both = with_gradients(outcome, 4)
    # At a minimizer the reduced coordinates are rank deficient.
    for w0 in start(KEY, small()), minimizer(KEY, small(0.5)):
        assert_gradient_matches_differences(
            both, small().target, 0.7, w0, 3.0, step=1e-4, rtol=1e-4
        )


def test_a_failed_lane_spoils_no_gradient_through_the_flow():
    w0 = start(KEY, small())

    def outcome(target, keep_prob):
        run = jd.gradient_flow(shallow(target, 4, keep_prob), w0, t1=1.0, records=2)
        return jnp.sum(run.weights.w1**3)

    gradients = jax.jit(jax.vmap(jax.grad(outcome, argnums=1)))(TARGETS, KEEP_PROBS)
    difference = (outcome(TARGETS[1], 0.601) - outcome(TARGETS[1], 0.599)) / 0.002
    np.testing.assert_allclose(gradients[1], difference, rtol=1e-2)
    assert np.isfinite(gradients[:GOOD]).all()
    assert np.isnan(gradients[GOOD::2]).all()


def test_a_derivative_that_would_be_wrong_is_refused():
    w = minimizer(KEY, small())
    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.grad(jax.grad(lambda p: jd.sharp_rate(small(p), w).value))(0.7)
    with pytest.raises(NotImplementedError, match="t1"):
        jax.grad(lambda p: jd.gradient_flow(small(p), w).times[-1])(0.7)


def single(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), tree)


def test_float32_is_right_to_its_tolerance_or_asks_for_float64():
    answered = []
    for seed in range(60):
        generator = np.random.default_rng(seed)
        singular = np.sort(generator.uniform(0.2, 1, 3))[::-1]
        problem = small(generator.choice([0.01, 0.3, 0.7, 0.99, 0.9999, 1.0]), singular)
        w = jd.sample_minimizer(KEY, problem, scale_std=seed % 3)
        rate = jd.sharp_rate(single(problem), single(w), throw=False)
        assert rate.value.dtype == np.float32
        answered.append(bool(rate.ok))
        if rate.ok:
            np.testing.assert_allclose(rate.value, jd.sharp_rate(problem, w).value, rtol=2e-3)
        else:
            assert rate.status == jd.Status.NEEDS_FLOAT64
    assert 30 < sum(answered) < 60


def test_float32_does_not_mistake_a_small_gap_for_a_tie_or_a_threshold():
    problem = small(0.5, singular=(0.8, 0.4, 0.2 - 1e-6))
    w = single(jd.sample_minimizer(KEY, problem))
    assert jd.sharp_rate(single(problem), w, throw=False).status == jd.Status.NEEDS_FLOAT64


def test_float32_is_right_at_the_limit_of_a_slow_run():
    answered = 0
    for seed in range(12):
        problem = small([0.7, 0.9, 0.97][seed % 3], singular=(0.7, 0.6, 0.5))
        w0 = jd.sample_weights(jax.random.key(seed), problem, std=0.1)
        w = jd.gradient_flow(single(problem), single(w0)).weights
        rate = jd.sharp_rate(single(problem), w, throw=False)
        if rate.ok:
            answered += 1
            expected = jd.sharp_rate(problem, jd.gradient_flow(problem, w).weights).value
            np.testing.assert_allclose(rate.value, expected, rtol=2e-3)
    assert answered >= 6


def test_jaxs_default_precision_runs_the_main_job():
    expected = jd.gradient_flow(small(), start(KEY, small())).weights
    spectrum = jd.normal_spectrum(small(), expected).expanded()
    w0 = single(start(KEY, small()))
    with jax.enable_x64(False):
        problem = small()
        run = jd.gradient_flow(problem, w0)
        assert run.weights.w1.dtype == np.float32
        assert run.gradient_norms[-1] < 1e-5
        np.testing.assert_allclose(flat(run.weights), flat(single(expected)), atol=2e-3)
        np.testing.assert_allclose(
            jd.normal_spectrum(problem, run.weights).expanded(), spectrum, 2e-3
        )
        assert jd.distance_to_minimizers(problem, run.weights) < 1e-3
        assert jd.verify(KEY, problem, w0).agrees
