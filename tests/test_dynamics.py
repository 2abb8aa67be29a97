import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.integrate
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxdrop as jd
from tests.oracles import (
    KEY,
    dense_eigenvalues,
    flat,
    moved,
    plain_gradient,
    plain_risk,
    planted,
    shallow,
    small,
)

PROBLEMS = {
    "many inputs": small,
    "many outputs": lambda: jd.ShallowLinear(
        planted((0.8, 0.6), 9, 2), 3, jd.DropConnect(keep_prob=0.8, rescale=False)
    ),
}
each_problem = pytest.mark.parametrize("make", PROBLEMS.values(), ids=PROBLEMS)


def scipy_flow(problem, w0, times, atol=1e-13):
    start, unravel = ravel_pytree(w0)
    field = jax.jit(lambda t, v: -ravel_pytree(plain_gradient(problem, unravel(v)))[0])
    solution = scipy.integrate.solve_ivp(
        field, (0, times[-1]), start, "DOP853", t_eval=times, rtol=1e-11, atol=atol
    )
    return solution.y[:, -1], [np.linalg.norm(field(0.0, v)) for v in solution.y.T]


@each_problem
def test_flow_matches_scipy_and_conserves_the_imbalance(make):
    problem = make()
    w0 = jd.sample_weights(KEY, problem, std=0.4)
    run = jd.gradient_flow(problem, w0, t1=30.0)
    np.testing.assert_allclose(run.times, np.linspace(0, 30, 101))
    end, norms = scipy_flow(problem, w0, np.asarray(run.times))
    np.testing.assert_allclose(flat(run.weights), end, atol=2e-5)
    np.testing.assert_allclose(run.gradient_norms, norms, rtol=1e-3)
    np.testing.assert_allclose(jd.imbalance(run.weights), jd.imbalance(w0), atol=5e-5)
    tight = jd.gradient_flow(problem, w0, t1=30.0, rtol=1e-11)
    np.testing.assert_allclose(flat(tight.weights), end, atol=5e-8)


@pytest.mark.parametrize(("std", "t1"), [(0.4, 3.0), (1e-12, 30.0), (10.0, 0.005)])
def test_a_smooth_flow_takes_fewer_steps_than_records(std, t1):
    problem = small()
    w0 = jd.sample_weights(KEY, problem, std=std)
    run = jd.gradient_flow(problem, w0, t1=t1, records=301)
    end, norms = scipy_flow(problem, w0, np.asarray(run.times), atol=1e-13 * std)
    assert run.steps < 300
    np.testing.assert_allclose(run.times, np.linspace(0, t1, 301))
    np.testing.assert_allclose(flat(run.weights), end, atol=2e-5 * np.linalg.norm(end))
    np.testing.assert_allclose(run.gradient_norms, norms, rtol=1e-3)


class Landscape(jd.AbstractProblem):
    height: object

    def risk(self, w):
        return jnp.sum(self.height(w))


def test_a_flow_leaves_a_saddle_on_time():
    """Each weight follows the logistic law in its square."""
    double_well = Landscape(lambda w: w**4 / 4 - w**2 / 2)
    for start in 1e-6, 1e-12:
        t1 = -np.log(start)
        run = jd.gradient_flow(double_well, np.array([1, start]), t1=t1)
        free = start * np.exp(np.linspace(0, t1, 101))
        exact = free / np.hypot(1, free)
        np.testing.assert_allclose(run.weights, [1, exact[-1]], rtol=1e-3)
        np.testing.assert_allclose(run.gradient_norms, exact - exact**3, rtol=2e-3)


@pytest.mark.parametrize("records", [2, 101])
def test_a_flows_derivative_is_right_where_the_weights_barely_move(records):
    double_well = Landscape(lambda w: w**4 / 4 - w**2 / 2)

    @jax.jit
    @jax.grad
    def slopes(w0, t1):
        return jnp.sum(jd.gradient_flow(double_well, w0, t1=t1, records=records).weights)

    for t1 in 1.0, 5.0, 1000.0:
        np.testing.assert_allclose(slopes(np.ones(2), t1), np.exp(-2 * t1), rtol=1e-4, atol=1e-12)
    escaping = slopes(np.array([1, 1e-12]), -np.log(1e-12))
    np.testing.assert_allclose(1e-12 * escaping[1], 2**-1.5, rtol=2e-3)


def test_a_flow_far_from_the_origin_does_not_jump_a_well():
    slope = Landscape(lambda w: -w - 1.5 * jnp.exp(-4 * (w - 10_002) ** 2))
    bottom = scipy.optimize.brentq(lambda x: 12 * x * np.exp(-4 * x**2) - 1, 0, 0.3)
    run = jd.gradient_flow(slope, np.array([1e4]), t1=100.0)
    np.testing.assert_allclose(run.weights - 10_002, bottom, rtol=1e-6)


def test_a_long_flow_is_not_held_back_by_stability():
    """Tsit5 alone would need over 100,000 steps."""
    problem = small()
    w0 = jd.sample_weights(KEY, problem, std=0.4)
    run = jd.gradient_flow(problem, w0, t1=1e5)
    assert run.steps < 1000
    end, norms = scipy_flow(problem, w0, [1000, 2000])
    np.testing.assert_allclose(run.gradient_norms[1], norms[0], rtol=0.05)
    assert run.gradient_norms[2:].max() < 1e-13
    np.testing.assert_allclose(flat(run.weights), end, atol=2e-5)


@pytest.mark.parametrize(
    "solver",
    [None, diffrax.Tsit5(), diffrax.Kvaerno3(), diffrax.KenCarp3(), diffrax.Euler()],
    ids=lambda solver: type(solver).__name__,
)
def test_no_solver_rattles_above_the_goal(solver):
    problem = small()
    w0 = jd.sample_weights(KEY, problem, std=0.3)
    run = jd.gradient_flow(problem, w0, solver=solver)
    goal = 1e-12 * np.linalg.norm(problem.target) ** 1.5
    assert np.linalg.norm(flat(plain_gradient(problem, run.weights))) < goal
    assert run.gradient_norms[-1] < goal
    assert (np.diff(run.times) >= 0).all()
    np.testing.assert_allclose(flat(run.weights), scipy_flow(problem, w0, [2000])[0], atol=3e-3)


@pytest.mark.parametrize("std", [1e-15, 1e-3, 10.0])
@pytest.mark.usefixtures("optimised")
def test_flow_converges_from_tiny_and_from_large_starts(std):
    problem = small()
    run = jd.gradient_flow(problem, jd.sample_weights(KEY, problem, std=std))
    np.testing.assert_allclose(jd.risk(problem, run.weights), jd.minimum_risk(problem))


def test_flow_stays_put_for_no_time_at_a_minimizer_and_at_zero():
    problem = small()
    w = jd.sample_minimizer(KEY, problem)
    for start, t1 in (moved(w, w, 1), 0.0), (w, 1e6), (w, None), (moved(w, w, -1), 10.0):
        run = jd.gradient_flow(problem, start, t1=t1)
        np.testing.assert_allclose(flat(run.weights), flat(start), atol=1e-9)


@pytest.mark.parametrize("t1", [None, 100.0])
def test_an_unfinished_flow_says_so(t1):
    w0 = jd.sample_weights(KEY, small(), std=0.3)
    with pytest.raises(jd.StatusError, match="max_steps") as raised:
        jd.gradient_flow(small(), w0, t1=t1, max_steps=10)
    stopped = raised.value.result.weights
    assert jd.risk(small(), stopped) < jd.risk(small(), w0)
    ends = [flat(jd.gradient_flow(small(), w).weights) for w in (stopped, w0)]
    np.testing.assert_allclose(*ends, atol=1e-4)
    assert np.isfinite(raised.value.result.gradient_norms).all()


def test_memory_does_not_grow_with_the_steps():
    problem, w0 = small(), jd.sample_minimizer(KEY, small())

    def scratch(run):
        return jax.jit(run).lower(w0).compile().memory_analysis().temp_size_in_bytes

    for run in (
        lambda n, w: jd.gradient_descent(problem, w, step_size=0.1, steps=n),
        lambda n, w: jd.gradient_flow(problem, w, max_steps=n),
    ):
        few, many = (scratch(lambda w, n=n, run=run: run(n, w)) for n in (10**4, 10**8))
        assert many < 1.5 * few < 10**6


@each_problem
@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"step_size": 0.05}, optax.sgd(0.05)),
        ({"step_size": 0.05, "momentum": 0.8, "nesterov": True}, optax.sgd(0.05, 0.8, True)),
        (None, optax.adam(0.01)),
    ],
)
@jax.numpy_dtype_promotion("standard")  # Adam raises a float to an integer power
def test_descent_matches_a_plain_loop(make, options, optimizer):
    problem = make()
    w = w0 = jd.sample_weights(KEY, problem, std=0.3)
    options = options or {"optimizer": optimizer}
    run = jd.gradient_descent(problem, w0, steps=47, records=11, observe=jd.risk, **options)
    memory, risks = optimizer.init(w0), [plain_risk(problem, w0)]
    for _ in range(47):
        updates, memory = optimizer.update(plain_gradient(problem, w), memory)
        w = optax.apply_updates(w, updates)
        risks.append(plain_risk(problem, w))
    counts = np.array([*range(0, 47, 5), 47])
    np.testing.assert_allclose(flat(run.weights), flat(w), atol=1e-12)
    np.testing.assert_allclose(run.times, counts * options.get("step_size", 1))
    np.testing.assert_allclose(run.observed, np.array(risks)[counts])
    np.testing.assert_allclose(
        run.gradient_norms[-1], np.linalg.norm(flat(plain_gradient(problem, w)))
    )


def test_diverging_descent_says_when():
    w0 = jd.sample_weights(KEY, small(), std=0.3)
    with pytest.raises(jd.StatusError, match=r"diverged.*at step \d\)"):
        jd.gradient_descent(small(), w0, step_size=50.0, steps=1000)


def test_the_curvature_bound_is_one_and_is_close():
    for seed in range(20):
        problem = shallow(small().target, 4, [0.05, 0.7, 1.0][seed % 3])
        w = jd.sample_weights(jax.random.key(seed), problem, std=10.0 ** (seed % 4 - 2))
        top = dense_eigenvalues(problem, w)[-1]
        coordinates, state = problem.coordinates(w)
        assert top <= coordinates.curvature_bound(state) <= 3 * top


class Valley(jd.AbstractProblem):
    """Minimizers on the circle of radius 2, with the normal eigenvalues 32 and 0.2."""

    def risk(self, w):
        return (jnp.sum(w["plane"] ** 2) - 4) ** 2 + 0.1 * w["height"] ** 2


def test_a_users_problem_needs_only_its_risk():
    w0 = {"plane": jnp.array([0.3, 0.4]), "height": 1.0}
    limit = jd.gradient_flow(Valley(), w0).weights
    np.testing.assert_allclose(limit["plane"], [1.2, 1.6])
    np.testing.assert_allclose(jd.simulated_rate(KEY, Valley(), w0).value, 0.2, rtol=1e-4)
    end = jd.gradient_descent(Valley(), w0, step_size=0.01, steps=100).weights
    np.testing.assert_allclose(end["height"], (1 - 0.002) ** 100)
