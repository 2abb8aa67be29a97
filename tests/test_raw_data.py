"""Raw features, biases and weight decay: the factorisation, the implicit flow and both rates."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from sklearn import datasets

import jaxdrop as jd
from jaxdrop.dynamics.convergence import to_limit_in_pieces
from jaxdrop.dynamics.settings import Settings
from jaxdrop.numerics.stages import complete
from jaxdrop.problems.curvature.interface import Curvature
from jaxdrop.problems.linear.eliminated import Eliminated
from tests.networks import RiskOf, hessian_of, layers, normal, regression, uniform_layers
from tests.oracles import KEY, flat
from tests.precise import precise_spectrum

DROPOUT, SPREAD = jd.Dropout(keep_prob=0.7), 3 / 7


def table(name):
    options = {"scaled": False} if name == "diabetes" else {}
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    return x, np.eye(y.max() + 1)[y] if y.dtype.kind == "i" else y.reshape(len(y), -1)


def awkward():
    """With a zero, a constant and a dependent column."""
    x, y = regression(6, 2)
    return np.column_stack([x, np.zeros(20), np.full(20, 3.0), x[:, 0] - x[:, 1]]), y


@pytest.mark.parametrize(
    ("filter", "widths", "biases", "eliminated"),
    [
        (DROPOUT, (9, 3, 2), True, True),
        (jd.Dropout(keep_prob=0.6, rescale=False, sites=[0, 2]), (9, 7, 3, 2), True, True),
        (jd.DropConnect(keep_prob=0.7), (9, 2), False, True),
        (
            jd.Mixture(
                jd.DropConnect(keep_prob=0.8, sites=1),
                jd.DropBlock(keep_prob=[0.5, 0.9], size=2, rescale=False),
            ),
            (9, 4, 2),
            False,
            True,
        ),
        (jd.DropConnect(keep_prob=0.7), (9, 3, 2), True, False),
    ],
)
def test_a_factor_solves_and_counts_as_the_hessian_does(filter, widths, biases, eliminated):
    problem = jd.DeepLinear(*awkward(), filter, weight_decay=0.01)
    w = problem.check(layers(*widths, biases=biases))
    hessian = np.asarray(hessian_of(problem, w))
    values, vector = np.linalg.eigvalsh(hessian), normal(len(hessian))

    @jax.jit
    def factored(shift):
        curvature = problem.curvature(w)
        assert isinstance(curvature.hessian(), Eliminated) == eliminated
        factor = curvature.factor(shift)
        return factor.solve(jnp.asarray(vector)), factor.count

    for shift in 1e3, 0.5, 1e-3, -0.03, -5.0:
        solution, count = factored(shift)
        assert_allclose(hessian @ solution + shift * solution, vector, atol=1e-8)
        assert int(count) == np.sum(values < -shift)


@pytest.mark.parametrize("name", ["iris", "wine", "diabetes", "breast_cancer", "linnerud"])
def test_both_rates_on_tables_in_their_own_units(name):
    x, y = table(name)
    for decay in 0.0, 1e-2:
        problem = jd.DeepLinear(x, y, DROPOUT, weight_decay=decay)
        result = jd.verify(KEY, problem, uniform_layers(x.shape[1], 2, y.shape[1]))
        assert result.agrees
        assert (
            abs(result.simulated - result.eigenvalue) < result.simulated_error + result.rate.error
        )
        values, _ = precise_spectrum(x, y, result.weights, hidden=SPREAD, decay=decay)
        assert_allclose(result.eigenvalue, values[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("filter", "widths", "masks"),
    [
        (jd.Dropout(keep_prob=0.7, sites=[0, 1, 2]), (9, 2, 2, 2), ("hidden", "on_inputs")),
        (jd.DropConnect(keep_prob=0.7), (9, 2, 2), ("entries",)),
    ],
)
def test_other_masks_and_depths(filter, widths, masks):
    x, y = awkward()
    x = x * np.logspace(-1, 3, 9)
    result = jd.verify(KEY, jd.DeepLinear(x, y, filter, weight_decay=1e-3), uniform_layers(*widths))
    values, _ = precise_spectrum(x, y, result.weights, decay=1e-3, **dict.fromkeys(masks, SPREAD))
    assert result.agrees
    assert result.run.stiff
    assert_allclose(result.eigenvalue, values[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("keep_prob", "decay"), [(0.7, 0.0), (0.7, 1e-2), (1.0, 0.0), (1.0, 1e-2), (0.7, 30.0)]
)
def test_dependent_columns_spare_units_and_dead_ones(keep_prob, decay):
    problem = jd.DeepLinear(*awkward(), jd.Dropout(keep_prob=keep_prob), weight_decay=decay)
    result = jd.verify(KEY, problem, uniform_layers(9, 4, 2))
    values = np.linalg.eigvalsh(hessian_of(problem, result.weights))
    assert result.agrees
    assert_allclose(result.eigenvalue, values[values > 1e-9][0], rtol=1e-6)


def test_a_wrong_factorisation_cannot_give_the_simulation_a_wrong_rate():
    class Wrong(Curvature):
        def hessian(self):
            right = jd.DeepLinear.curvature(self.problem, self.w).hessian()
            return dataclasses.replace(
                right, decay=right.decay + 1, rest_hessian=9 * right.rest_hessian
            )

    class Misled(jd.DeepLinear):
        def curvature(self, w):
            return Wrong(self, w)

    x, y = awkward()
    limit = jd.verify(KEY, jd.DeepLinear(x, y, DROPOUT), uniform_layers(9, 4, 2))
    misled = jd.simulated_rate(KEY, Misled(x, y, DROPOUT), limit.weights, throw=False)
    assert not misled.ok or abs(misled.value / limit.eigenvalue - 1) < 1e-3


def test_the_implicit_flow_is_scipys_and_conserves_the_imbalance():
    x, y = table("wine")
    problem, w0 = jd.DeepLinear(x, y, DROPOUT), uniform_layers(13, 2, 3)
    start, unravel = ravel_pytree(w0)
    field = jax.jit(jax.grad(lambda vector: -problem.risk(unravel(vector))))
    expected = scipy.integrate.solve_ivp(
        lambda t, vector: field(vector), (0, 30), start, "LSODA", rtol=1e-10, atol=1e-13
    ).y[:, -1]
    run = jd.gradient_flow(problem, w0, t1=30.0)
    assert run.steps < 2000
    assert_allclose(run.times, np.linspace(0, 30, 101))
    assert_allclose(flat(run.weights), expected, atol=3e-5)

    def imbalance(w):
        return np.sum(w[1][0] ** 2, axis=0) - np.sum(w[0][0] ** 2, axis=1) - w[0][1] ** 2

    limit, late = (jd.gradient_flow(problem, w0, t1=t1).weights for t1 in (None, 1e30))
    assert_allclose(imbalance(limit), imbalance(w0), atol=3e-5)
    assert_allclose(flat(late), flat(limit), atol=1e-4)


def test_any_risk_turns_implicit_only_if_it_is_stiff_also_under_vmap():
    x, y = regression(3, 1)
    w0 = (jnp.ones((1, 3)),)

    def run(scales, t1=None):
        problem = RiskOf(jd.DeepLinear(x * scales[None], y, DROPOUT))
        return jd.gradient_flow(problem, w0, t1=t1)

    scales = jnp.array([[1.0, 1.0, 1.0], [1e5, 1.0, 0.1]])
    limits, early = jax.vmap(run)(scales), jax.vmap(lambda row: run(row, 20.0))(scales)
    assert limits.stiff.tolist() == early.stiff.tolist() == [False, True]
    for index, row in enumerate(np.asarray(scales)):
        best = np.linalg.lstsq(x, y)[0].T / row
        assert_allclose(limits.weights[0][index], best, rtol=1e-8)
    # The first weight is at rest at once, and the others feel what it leaves of their columns.
    rest = x[:, 1:] * [1, 0.1] - x[:, :1] @ np.linalg.lstsq(x[:, :1], x[:, 1:] * [1, 0.1])[0]
    expected = best[0, 1:] + scipy.linalg.expm(-2 * rest.T @ rest) @ (1 - best[0, 1:])
    assert_allclose(early.weights[0][1, 0, 1:], expected, rtol=1e-3)


def test_progress_is_reported_where_one_factorisation_outweighs_a_piece():
    x, y = regression(20, 20, 40)
    problem, lines = RiskOf(jd.DeepLinear(x * np.logspace(0, 4, 20), y, DROPOUT)), []
    flow = to_limit_in_pieces(
        1000, lines.append, problem, (jnp.zeros((20, 20)),), Settings(), 101, None
    )
    run = complete(flow)
    assert run.stiff
    assert 10 < len(lines) < run.steps
    assert_allclose(
        run.weights[0] * np.logspace(0, 4, 20)[None], np.linalg.lstsq(x, y)[0].T, atol=1e-7
    )


def test_many_samples_are_compressed_in_pieces():
    x, y = normal(1_100_001, 6), normal(1_100_001, 1, seed=1)
    w = layers(6, 1, biases=True)
    expected = np.mean((x @ w[0][0].T + w[0][1] - y) ** 2)
    assert_allclose(jd.risk(jd.DeepLinear(x, y, DROPOUT), w), expected, rtol=1e-12)
