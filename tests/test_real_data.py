"""The two rates on digits and Fashion-MNIST, and reference numbers for the latter."""

import jax
import numpy as np
import pytest

import jaxdrop as jd
from tests.oracles import KEY, flat, plain_gradient, shallow


def start(problem, kind):
    if kind == "near":
        return jd.sample_weights(KEY, problem, std=1e-3, around=jd.sample_minimizer(KEY, problem))
    return jd.sample_weights(KEY, problem, std=kind)


@pytest.mark.parametrize("kind", ["near", 0.01, 0.1])
@pytest.mark.parametrize("width", [3, 5, 10, 20, 40])
@pytest.mark.parametrize("data", ["digits", "fashion"])
def test_the_two_rates_agree(data, width, kind, request):
    problem = shallow(request.getfixturevalue(data), width)
    result = jd.verify(jax.random.key(1), problem, start(problem, kind))
    assert result.agrees
    np.testing.assert_allclose(result.simulated, result.eigenvalue, rtol=1e-3)
    assert abs(result.simulated - result.eigenvalue) <= result.simulated_error
    assert np.linalg.norm(flat(plain_gradient(problem, result.weights))) < 1e-12


def test_the_window_fit_misleads(fashion):
    problem = shallow(fashion, 40)
    result = jd.verify(KEY, problem, start(problem, "near"))
    assert result.window_fit > 1.05 * result.eigenvalue


def test_fashion_mnist_has_the_reference_singular_values(fashion):
    expected = [0.38527069, 0.38210666, 0.3690035, 0.33990128, 0.32618534]
    expected += [0.3175366, 0.29764456, 0.26832641, 0.22533194, 0.1878093]
    np.testing.assert_allclose(np.linalg.svdvals(fashion), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("width", "explicit", "low", "high"),
    [(10, 0.37562, 0.0035, 0.0063), (40, 0.05998, 0.050, 0.054), (400, 0.00657, 0.0094, 0.0096)],
)
def test_fashion_mnist_has_the_reference_rates(fashion, width, explicit, low, high):
    problem = shallow(fashion, width)
    np.testing.assert_allclose(jd.explicit_rate(problem), explicit, atol=5e-6)
    draws = [jd.sample_minimizer(key, problem) for key in jax.random.split(KEY, 10)]
    assert (
        low
        <= np.median([jd.sharp_rate(problem, w, part=jd.Part.CORE).value for w in draws])
        <= high
    )
