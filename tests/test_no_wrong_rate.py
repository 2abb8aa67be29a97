"""A rate is right or refused, whatever the units, the dtype, the size or the subclass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes, load_wine

import jaxdrop as jd
from tests.networks import RiskOf, binary_tree, hessian_of, normal, regression, uniform_layers
from tests.oracles import KEY, small
from tests.precise import precise_spectrum

DROPOUT, SPREAD = jd.Dropout(keep_prob=0.7), 3 / 7


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), tree)


def every_path(problem, w):
    """The status and the smallest value: eliminated, dense, and matrix-free."""
    rates = [jd.sharp_rate(each, w, throw=False) for each in (problem, RiskOf(problem))]
    free = jd.general_spectrum(problem, w, matrix_free=True, count=1, throw=False)
    return [(rate.status, rate.value) for rate in rates] + [(free.status, free.values[0])]


def assert_right_or_needs_float64(found, expected):
    for status, value in found:
        if status != jd.Status.NEEDS_FLOAT64:
            assert status == jd.Status.OK
            assert_allclose(value, expected, rtol=2e-3)


@pytest.mark.parametrize("widths", [(4, 2), (4, 3, 2)])
def test_columns_scaled_over_twelve_decades(widths):
    x, y = regression(4, 2, 30)
    (first, bias), *later = jd.gradient_flow(
        jd.DeepLinear(x, y, DROPOUT), uniform_layers(*widths)
    ).weights
    answered = 0
    for seed in range(8):
        scales = 10 ** np.random.default_rng(seed).uniform(-6, 6, 4)
        problem, w = (
            jd.DeepLinear(x * scales, y, DROPOUT),
            ((np.asarray(first) / scales, bias), *later),
        )
        expected, zeros = precise_spectrum(x * scales, y, w, hidden=SPREAD)
        for status, value in every_path(problem, w):
            assert status == jd.Status.OK
            assert_allclose(value, expected[0], rtol=1e-8)
        whole = jd.normal_spectrum(problem, w)
        assert_allclose(whole.expanded(), expected, rtol=1e-7)
        assert whole.zeros == zeros
        single = jd.DeepLinear(*cast((x * scales, y), np.float32), DROPOUT)
        found = every_path(single, cast(w, np.float32))
        assert_right_or_needs_float64(found, expected[0])
        answered += sum(int(status) == jd.Status.OK for status, _ in found)
    assert answered >= (24 if len(widths) == 2 else 2)


def test_verify_from_a_start_with_columns_scaled_over_twelve_decades():
    x, y = regression(4, 2, 30)
    for seed in range(2, 6):
        scaled, decay = x * 10 ** np.random.default_rng(seed).uniform(-6, 6, 4), seed % 2 * 1e-3
        problem = jd.DeepLinear(scaled, y, DROPOUT, weight_decay=decay)
        result = jd.verify(KEY, problem, uniform_layers(4, 3, 2))
        expected, _ = precise_spectrum(scaled, y, result.weights, hidden=SPREAD, decay=decay)
        assert result.agrees
        assert_allclose(result.eigenvalue, expected[0], rtol=1e-5)


@pytest.mark.parametrize("known", [True, False])
def test_a_column_of_timestamps_above_the_dense_size(known):
    x = load_wine().data
    x = np.column_stack(
        [(x - x.mean(0)) / x.std(0), 1 + 0.02 * np.random.default_rng(0).random(178)]
    )
    y, units = normal(178, 158), np.r_[np.ones(13), 1.7e9]
    moments = x.T @ x / 178 * (1 + SPREAD * np.eye(14))
    best = np.linalg.solve(moments, x.T @ y / 178).T / units
    expected = 2 / np.linalg.eigvalsh(np.linalg.inv(moments) / np.outer(units, units))[-1]

    problem = jd.DeepLinear(x * units, y, jd.DropConnect(keep_prob=0.7))
    problem = problem if known else RiskOf(problem)
    result = jd.verify(KEY, problem, (0.1 * normal(158, 14),))
    assert result.agrees
    assert_allclose(result.eigenvalue, expected, rtol=1e-8)
    assert_allclose(result.weights[0] * units[None], best * units, atol=1e-9)
    only_timestamps = np.where(np.arange(14) == 13, best, 0)
    assert (
        jd.sharp_rate(problem, (only_timestamps,), throw=False).status == jd.Status.NOT_A_MINIMIZER
    )


@pytest.mark.parametrize(
    ("dtype", "apart"), [(np.float32, 1e-3), (np.float32, 1e-6), (np.float64, 1e-8)]
)
def test_two_nearly_equal_columns(dtype, apart):
    x, y = regression(4, 2, 30)
    x[:, 3] = x[:, 0] + apart * normal(30)
    x = x.astype(dtype).astype(float)
    y = x @ normal(4, 2) + 1  # so that the weights stay small
    expected = 2 * np.linalg.svdvals(np.column_stack([x, np.ones(30)]))[-1] ** 2 / 30
    problem = jd.DeepLinear(*cast((x, y), dtype), DROPOUT)
    found = every_path(problem, cast(((normal(4, 2).T, np.ones(2)),), dtype))
    if dtype == np.float32:
        assert_right_or_needs_float64(found, expected)
    else:
        assert_allclose(found[0][1], expected, rtol=1e-3)
        assert [status for status, _ in found[1:]] == [jd.Status.NO_GAP] * 2


def test_float32_does_not_take_weak_decay_for_a_symmetry():
    x, y = regression(4, 2, 30)
    w = jd.gradient_flow(jd.DeepLinear(x, y, DROPOUT, weight_decay=1e-6), uniform_layers(4, 3, 2))
    single = jd.DeepLinear(*cast((x, y), np.float32), DROPOUT, weight_decay=1e-6)
    found = every_path(single, cast(w.weights, np.float32))
    assert [status for status, _ in found] == [jd.Status.NEEDS_FLOAT64] * 3


@pytest.mark.parametrize("known", [True, False])
def test_a_strictly_convex_risk_does_not_escape(known):
    x, y = load_diabetes(return_X_y=True, scaled=False)
    problem = jd.DeepLinear(x, y, DROPOUT, weight_decay=1e-3)
    result = jd.verify(KEY, problem if known else RiskOf(problem), uniform_layers(10, 1))
    x = np.column_stack([x, np.ones(len(x))])
    moments = x.T @ x / len(x) + 1e-3 * np.diag(np.arange(11) < 10)
    assert result.agrees
    assert_allclose(result.eigenvalue, 2 * np.linalg.eigvalsh(moments)[0], rtol=1e-7)


class Terms(jd.AbstractProblem):
    """A bowl in all but the first weight, and in that one a mix of awkward terms."""

    shares: jax.Array

    def risk(self, w):
        u, relu = w[0], jax.nn.relu
        terms = [u**2, u**3, u**4, relu(u) ** 2, relu(u) + relu(-u), jnp.exp(-jnp.maximum(u, -99))]
        return self.shares @ jnp.stack(terms) + jnp.sum((w[1:] - 1) ** 2)


@pytest.mark.parametrize("size", [3, 2100])
@pytest.mark.parametrize(
    ("term", "share", "at", "verdict"),
    [
        (0, 0.1, 0.0, 0.2),
        (0, 0.0, 0.0, 2.0),
        (0, 1e-12, 0.0, 2e-12),
        (0, 1e-20, 0.0, 2e-20),
        (0, -1.0, 0.0, "NOT_A_MINIMIZER"),
        (0, -1e-20, 0.0, "NOT_A_MINIMIZER"),
        (0, 1.0, 1e-3, "NOT_A_MINIMIZER"),
        (5, 1.0, 25.0, "NOT_A_MINIMIZER"),
        (1, 1.0, 0.0, "NOT_EXPONENTIAL"),
        (2, 1.0, 0.0, "NOT_EXPONENTIAL"),
        (2, 1.0, 1e-5, "NOT_EXPONENTIAL"),
        (3, 1.0, 0.0, "KINK"),
        (4, 1.0, 0.0, "KINK"),
    ],
)
def test_every_verdict_on_both_sides_of_the_dense_size(size, term, share, at, verdict):
    rate = jd.sharp_rate(
        Terms(jnp.zeros(6).at[term].set(share)), jnp.ones(size).at[0].set(at), throw=False
    )
    if isinstance(verdict, str):
        assert jd.Status(rate.status).name == verdict
        assert np.isnan(rate.value)
    else:
        assert_allclose(rate.value, verdict, rtol=1e-9)


def with_ridge(parent):
    class Ridge(parent):
        def risk(self, w):
            return super().risk(w) + 0.05 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(w))

    return Ridge


def test_a_subclass_that_overrides_the_risk_gets_its_own_rate():
    parent = small()
    problem = with_ridge(jd.ShallowLinear)(parent.target, parent.width, parent.filter)
    result = jd.verify(KEY, problem, jd.sample_weights(KEY, problem, std=0.1))
    values = np.linalg.eigvalsh(hessian_of(problem, result.weights))
    assert result.agrees
    assert np.abs(jax.grad(problem.risk)(result.weights).w1).max() < 1e-10
    assert_allclose(result.eigenvalue, values[values > 1e-9][0], rtol=1e-7)
    for closed_form in jd.minimum_risk, jd.explicit_rate, lambda p: jd.sample_minimizer(KEY, p):
        with pytest.raises(ValueError, match="overrides risk"):
            closed_form(problem)
    with pytest.raises(ValueError, match="no masks to draw"):
        jd.estimate_risk(KEY, problem, result.weights)


def test_no_problem_hands_its_closed_forms_to_another_risk():
    x, y = regression(3, 1)
    line = with_ridge(jd.DeepLinear)(x, y, DROPOUT)
    moments = x.T @ x / 20 + 0.05 * np.eye(3)
    best = (np.linalg.solve(moments, x.T @ y / 20).T,)
    assert_allclose(jd.sharp_rate(line, best).value, 2 * np.linalg.eigvalsh(moments)[0], rtol=1e-9)

    plain = binary_tree(DROPOUT)
    tree = with_ridge(jd.Tree)(plain.x, plain.y, parents=plain.parents, filter=DROPOUT)
    with pytest.raises(ValueError, match="overrides risk"):
        jd.tree_limit(tree, jd.sample_tree_weights(KEY, plain))

    class Named(jd.ShallowLinear):
        """It keeps the risk, and so the closed forms."""

    named = Named(small().target, 4, DROPOUT)
    assert jd.sharp_rate(named, jd.sample_minimizer(KEY, named)).part != jd.Part.WHOLE


class Valley(jd.AbstractProblem):
    """Three zeros along a bent valley, in turned and scaled weights. One of them may be quartic."""

    quartic: jax.Array
    turn: jax.Array
    units: jax.Array

    def risk(self, w):
        flat, rest = jnp.split(self.turn @ (w * self.units - 1), [3])
        bend = jnp.sin(1.0 + np.arange(len(rest))) * (flat @ flat)
        depths = np.logspace(-3, 0, len(rest))
        return depths @ (rest - bend) ** 2 + self.quartic * (flat[0] + flat[1]) ** 4


@pytest.mark.parametrize(("quartic", "status"), [(0.0, "OK"), (1.0, "NOT_EXPONENTIAL")])
@pytest.mark.parametrize(("turned", "decades"), [(False, 0), (True, 0), (True, 2), (True, 3)])
def test_one_quartic_among_true_zeros_is_found(turned, decades, quartic, status):
    for seed in range(5):
        random = np.random.default_rng(seed)
        turn = np.linalg.qr(random.normal(size=(60, 60)))[0] if turned else np.eye(60)
        units = 10 ** (decades * random.uniform(-1, 1, 60))
        problem = Valley(*map(jnp.asarray, (quartic, turn, units)))
        assert jd.Status(int(jd.sharp_rate(problem, 1 / units, throw=False).status)).name == status
