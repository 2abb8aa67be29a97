"""An eager call is one kernel, and a second call with new values compiles and traces nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from benchmarks.survey.inputs import Inputs
from benchmarks.survey.runner import COMPILED, TRACED, counting, missing
from benchmarks.survey.tables import TABLES
from jaxdrop.approximation import DropoutModel, Perceptron, accurate_tree
from jaxdrop.diagnostics.families import Poisson
from jaxdrop.numerics.averages import mean_and_variance
from jaxdrop.numerics.calls import call, compiling_together

CALLS = {name: entry for table in TABLES for name, entry in table.calls.items()}
KEY = jax.random.key(0)


def work(function):
    with counting() as counts:
        function()
    return counts[COMPILED], counts[TRACED]


def test_the_survey_covers_every_public_function():
    assert not [name for table in TABLES for name in missing(table)]


@pytest.mark.parametrize(
    "name",
    [
        "risk of a LinearReadout",
        "DropoutModel.__call__",
        "DropoutModel.moments",
        "BlowUp.replaced",
        "UnitBlowUp.moments",
        "DropoutTree.replaced",
        "Beta.natural",
    ],
)
def test_a_second_call_reuses_the_first_ones_kernel(name):
    first, second = (CALLS[name](Inputs("small", seed)) for seed in (0, 1))
    assert work(first)[0] <= 1
    assert work(second) == (0, 0)


def test_stages_compiled_together_are_not_compiled_again():
    def first(x):
        return x + 1

    def second(x, power):
        return x**power

    def job(x):
        with compiling_together(x) as prepare:
            prepare(second, prepare(first, x), 2)
        with counting() as counts:
            return call(second, call(first, x), 2), counts[COMPILED]

    x, rows = jnp.ones(3), jnp.ones((2, 3))
    assert work(lambda: jax.vmap(job, out_axes=(0, None))(rows))[0] == 2  # none unbatched
    assert_allclose(jax.jit(job)(x)[0], 4)
    assert work(lambda: job(x))[0] == 2
    assert job(jnp.ones(4))[1] == 0


def test_plain_numbers_are_traced():
    model = DropoutModel(jnp.multiply, 2.0, jd.DropConnect(keep_prob=0.5))

    def calls(number):
        return model.target(number), Poisson().divergence([number, 1.0], [2.0, number])

    assert calls(1.5)[0] == 3
    assert work(lambda: calls(2.5)) == (0, 0)


def test_a_search_compiles_once_for_all_sizes():
    network = Perceptron([np.ones((2, 1)), np.ones((1, 2))], jnp.tanh)
    options = {"filter": jd.DropConnect(keep_prob=0.5), "failure_prob": 0.3}
    found = []

    def search(tolerance):
        found.append(accurate_tree(KEY, network, [1.0], tolerance=tolerance, **options).tree)

    assert work(lambda: search(0.5))[1] > 0
    assert work(lambda: search(0.01)) == (0, 0)
    assert found[1].leaves > 100 * found[0].leaves


def test_moments_in_one_pass_lose_no_digits_to_the_mean():
    values = 1e8 + np.random.default_rng(0).normal(size=11)
    chances = np.array([0, 0, 0, 0, 1, 2, 3, 0, 1, 0, 1]) / 8

    def moments(chances):
        return mean_and_variance(lambda i: (jnp.asarray(values)[i], chances[i]), 11, 4)

    mean, variance = moments(jnp.asarray(chances))
    assert_allclose(mean, chances @ values, rtol=1e-15)
    assert_allclose(variance, chances @ (values - chances @ values) ** 2, rtol=1e-12)
    # Chance moves into a chunk that had none.
    change = jnp.zeros(11).at[0].set(1).at[4].set(-1)
    slope = jax.jvp(moments, (jnp.asarray(chances),), (change,))[1][0]
    assert_allclose(slope, values[0] - values[4], rtol=1e-6)
