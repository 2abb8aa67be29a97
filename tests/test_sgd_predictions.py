"""The stable step, the time, the floor and the balancing, against SGD written without jaxdrop."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxdrop as jd
from benchmarks import training_baselines as real
from benchmarks.training import posed, table
from tests.networks import coins
from tests.oracles import KEY, planted, shallow

pytestmark = pytest.mark.usefixtures("optimised")
WINE = real.Setting(*table("standardised"), 0.6)


@functools.cache
def on_wine(per_example=False):
    return posed(WINE, 4, per_example=per_example)


def test_the_stable_step_is_that_of_the_enumerated_second_moments():
    target, width = planted([0.8, 0.6], 2, 3), 4
    for keep_prob in 0.3, 0.7, 1.0:
        problem = shallow(target, width, keep_prob)
        point, unravel = ravel_pytree(w := jd.sample_minimizer(KEY, problem))

        def loss(vector, mask, unravel=unravel):
            w1, w2 = unravel(vector)
            return jnp.sum((target - (w2 * mask[None]) @ w1) ** 2)

        masks, chances = map(np.array, zip(*coins([keep_prob] * width), strict=True))
        each = np.asarray(jax.vmap(jax.hessian(loss), (None, 0))(point, masks))
        values, vectors = np.linalg.eigh(np.tensordot(chances, each, 1))
        values, vectors = values[values > 1e-9], vectors[:, values > 1e-9]
        second = sum(
            c * np.kron(k, k) for c, k in zip(chances, vectors.T @ each @ vectors, strict=True)
        )
        rho = np.linalg.eigvals(2 * second / np.add.outer(values, values).reshape(-1, 1)).real.max()
        found = jd.stable_step(KEY, problem, w, samples=4096)
        assert abs(found.value - 2 / rho) <= 3 * found.error < 0.3 / rho
        assert_allclose(found.noise_free, 2 / values[-1], rtol=1e-3)


@pytest.mark.parametrize("batch_size", [1, None])
def test_real_runs_diverge_at_twice_the_stable_step_and_not_at_half(batch_size):
    problem, _, w = on_wine()
    step = jd.stable_step(KEY, problem, w, batch_size=batch_size).value
    half, twice = (real.diverged(w, WINE, share * step, batch_size) for share in (0.5, 2))
    assert (half, twice > real.RUNS / 2) == (0, True)


def test_on_raw_iris_runs_survive_twice_the_exact_limit_by_leaving_for_flatter_ground():
    problem, _, w = posed(given := real.Setting(*table("raw"), 0.6))
    point, unravel = ravel_pytree(w)

    @jax.jit
    def hessians(point):
        def of(key):
            return jax.hessian(lambda x: real.loss(unravel(x), key, given, None, False))(point)

        return jax.vmap(of)(jax.random.split(KEY, 512))

    each = np.asarray(hessians(point))
    values, vectors = np.linalg.eigh(each.mean(axis=0))
    counted = values > 1e-3 * values[-1]
    each, means = vectors[:, counted].T @ each @ vectors[:, counted], values[counted] / 2
    moment = np.eye(len(means))
    for _ in range(20):
        moment = np.mean(each @ moment @ each, axis=0) / np.add.outer(means, means)
        moment /= (rho := np.linalg.norm(moment))
    found = jd.stable_step(KEY, problem, w)
    assert_allclose(found.value, 2 / rho, rtol=0.1)

    ends, _ = real.train(w, given, 2 * float(found.value), batch_size=None, steps=4000)
    ends = [end for end in jax.vmap(lambda w: ravel_pytree(w)[0])(ends) if abs(end).max() < 1e6]
    tops = [np.linalg.eigvalsh(hessians(end).mean(axis=0))[-1] for end in ends]
    assert len(tops) > real.RUNS / 2
    assert max(tops) < 0.6 * values[-1]


def test_the_time_is_where_scipys_flow_crosses():
    problem = shallow(planted([0.8, 0.6], 2, 3), 4)
    point, unravel = ravel_pytree(w0 := jd.sample_weights(KEY, problem, std=0.1))
    risk = jax.jit(jax.value_and_grad(lambda vector: problem.risk(unravel(vector))))
    for excess in 0.3, 1e-2, 1e-6:
        goal = jd.minimum_risk(problem) + excess
        crossing = scipy.integrate.solve_ivp(
            lambda t, vector: -risk(vector)[1],
            (0, 500),
            point,
            events=lambda t, vector, goal=goal: risk(vector)[0] - goal,
            rtol=1e-9,
            atol=1e-12,
        ).t_events[0][0]
        found = jd.time_to(problem, w0, excess=excess)
        assert abs(found.value - crossing) <= found.error < 0.03 * crossing
    assert jd.time_to(problem, w0, excess=10.0).value == 0
    assert jd.time_to(problem, w0, excess=1e-17, throw=False).status == jd.Status.ROUNDING


def test_the_steps_are_those_of_real_runs_or_the_floor_forbids_them():
    problem, w0, w = on_wine()
    options = {"key": KEY, "batch_size": 8, "excess": 0.02}
    found = jd.time_to(problem, w0, step_size=0.004, **options)
    observe = functools.partial(jd.risk, problem)
    risks = real.train(w0, WINE, 0.004, batch_size=8, steps=4000, observe=observe)[1].mean(0)
    steps = np.interp(-observe(w) - 0.02, -risks, np.linspace(40, 4000, 100))
    assert_allclose(found.steps, steps, rtol=0.2)
    with pytest.raises(jd.StatusError, match="noise floor at this step is above"):
        jd.time_to(problem, w0, step_size=0.08, **options)


@pytest.mark.parametrize("per_example", [False, True])
def test_the_floor_is_that_of_long_runs_at_a_large_step(per_example):
    problem, _, w = on_wine(per_example)
    options, observe = {"step_size": 0.03, "batch_size": 8}, functools.partial(jd.risk, problem)
    w = jd.balancing_rate(problem, w, **options).weights
    _, risks = real.train(w, WINE, **options, steps=6000, per_example=per_example, observe=observe)
    floor = jd.noise_floor(KEY, problem, w, **options)
    assert_allclose(floor.value, risks[:, 30:].mean() - observe(w), rtol=0.1)
    with pytest.raises(jd.StatusError, match="stay under stable_step"):
        jd.noise_floor(KEY, problem, w, step_size=10.0, batch_size=8)


def test_the_balancing_rate_of_a_shallow_problem_has_its_closed_form():
    problem = shallow(planted([0.8, 0.6], 2, 3), 4)
    w = jd.sample_minimizer(KEY, problem, scale_std=0.5)
    columns = np.asarray(jd.balance(w).w2)
    overlaps = (columns.T @ columns) ** 2
    expected = 0.02**2 * 4 * (0.3 / 0.7) / 0.7 * (overlaps.sum(1) - np.diag(overlaps))
    found = jd.balancing_rate(problem, w, step_size=0.02, samples=20_000)
    assert_allclose(found.rates, expected, rtol=0.05)
    assert_allclose(jd.imbalance(found.weights), 0, atol=1e-9)


@pytest.mark.parametrize("decay", [0.0, 1e-3])
def test_runs_with_batches_settle_where_and_as_fast_as_predicted(decay):
    given, step = WINE._replace(decay=decay), 0.02
    problem, _, w = posed(given, 4)
    found = jd.balancing_rate(problem, w, step_size=step, batch_size=8)

    def imbalance(w):
        (first, bias), (second, _) = w
        return jnp.sum(second**2, -2) - jnp.sum(first**2, -1) - bias**2

    (first, bias), (second, last) = found.weights
    start, settled = ((first / 1.3, bias / 1.3), (1.3 * second, last)), imbalance(found.weights)
    steps = 100 * round(0.06 / float(found.value))
    path = real.train(start, given, step, batch_size=8, steps=steps, observe=imbalance)[1]
    left = (path.mean((0, 2)) - settled.mean()) / (imbalance(start) - settled).mean()
    assert_allclose(-np.log(left[15]) / (0.16 * steps), found.value, rtol=0.25)
    assert abs(left[-1]) < 0.1


def test_a_network_has_them_too_under_jit():
    x, y = (jnp.asarray(part[::6]) for part in WINE[:2])
    model = eqx.nn.MLP(13, 3, 2, 1, activation=lambda z: z, key=KEY)
    network = jd.Network(
        lambda model, row: jnp.sum((model(row[0]) - row[1]) ** 2),
        (x, y),
        filter=jd.Dropout(keep_prob=0.6),
    )
    deep = jd.DeepLinear(x, y, network.filter)
    w = jd.gradient_flow(deep, tuple((each.weight, each.bias) for each in model.layers)).weights
    model = eqx.tree_at(lambda m: jax.tree.leaves(m.layers), model, jax.tree.leaves(w))

    @eqx.filter_jit
    def both(problem, w):
        step = jd.stable_step(KEY, problem, w, batch_size=2).value
        return step, jd.balancing_rate(problem, w, step_size=0.01, batch_size=2).value

    assert_allclose(both(network, model), both(deep, w), rtol=0.02)


def test_bad_values_name_their_cause():
    problem, w0, w = on_wine()
    with pytest.raises(ValueError, match="only 178 examples"):
        jd.stable_step(KEY, problem, w, batch_size=179)
    with pytest.raises(ValueError, match="excess must be in"):
        jd.time_to(problem, w0, excess=-1)
    with pytest.raises(ValueError, match="give a step_size and a key"):
        jd.time_to(problem, w0, excess=1, step_size=0.1)
    with pytest.raises(jd.StatusError, match="not a minimizer"):
        jd.stable_step(KEY, problem, w0, batch_size=1)
    with pytest.raises(jd.StatusError, match="not a minimizer"):
        jd.balancing_rate(problem, w0, step_size=0.03, batch_size=8)
    with pytest.raises(ValueError, match="needs hidden units"):
        jd.balancing_rate(problem, (jnp.zeros((3, 13)),), step_size=0.1)


@pytest.mark.parametrize("width", [10, 40])
def test_a_sampled_minimizers_rate_has_no_jump(digits, width):
    problems = [shallow(digits, width, p) for p in np.linspace(0.6, 0.7, 401)]
    rates = [jd.sharp_rate(each, jd.sample_minimizer(KEY, each)).value for each in problems]
    assert np.abs(np.diff(np.log(rates))).max() < 0.01


def test_the_best_keep_probability_from_a_start():
    # One weight's risk is (1 - w)^2 + (1/p - 1) w^2, so its rate 2/p is highest at the lower end.
    problem = jd.DeepLinear(np.ones((2, 1)), np.ones(2), jd.DropConnect(keep_prob=0.5))
    best = jd.best_keep_prob(KEY, problem, (jnp.zeros((1, 1)),), bounds=(0.2, 0.9))
    assert_allclose(best.rates, 2 / best.keep_probs)
    assert_allclose(best.value, 0.2)


@pytest.mark.parametrize(("common", "rare", "rows"), [(0, 2.2, 2), (0, 10.0, 1), (1, 5.0, 1)])
def test_a_rare_feature_sets_the_stable_step(common, rare, rows):
    x = np.column_stack([(-1.0) ** np.arange(1000), np.zeros(1000)])
    x[:rows] = common, rare
    problem = jd.DeepLinear(x, np.zeros(1000), jd.Dropout(keep_prob=1.0))
    mean, each = 2 * x.T @ x / 1000, 2 * np.einsum("ni,nj->nij", x, x)
    second = np.einsum("nij,nkl->ikjl", each, each).reshape(4, 4) / 1000
    lyapunov = (np.kron(mean, np.eye(2)) + np.kron(np.eye(2), mean)) / 2
    exact = 2 / np.linalg.eigvals(np.linalg.solve(lyapunov, second)).real.max()
    for seed in range(6):
        found = jd.stable_step(jax.random.key(seed), problem, (jnp.zeros((1, 2)),), batch_size=1)
        assert found.value < 1.1 * exact
        assert exact < found.value + 3 * found.error


def test_without_noise_nothing_is_balanced_and_a_traced_bad_step_is_a_status():
    problem = shallow(planted([0.8, 0.6], 2, 3), 4, 1.0)
    w = jd.sample_minimizer(KEY, problem, scale_std=0.5)
    found = jd.balancing_rate(problem, w, step_size=0.02, samples=20_000)
    assert found.value == 0
    assert_allclose(found.weights.w2, w.w2)

    def statuses(step):
        floor = jd.noise_floor(KEY, problem, w, step_size=step)
        return floor.status, jd.balancing_rate(problem, w, step_size=step).status

    found = np.array(jax.vmap(statuses)(jnp.array([-0.01, jnp.nan, 50.0])))
    assert (found == [[jd.Status.INVALID_INPUT] * 2 + [jd.Status.UNSTABLE_STEP]]).all()
