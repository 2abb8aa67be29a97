import diffrax
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

import jaxdrop as jd
from jaxdrop.numerics import linalg
from jaxdrop.numerics.lanczos import ritz_pairs, top_eigenpair
from jaxdrop.numerics.tsit5 import UnrolledTsit5
from tests.oracles import planted


def chebyshev_solve(field, y0, radius, steps):
    solver = jd.Chebyshev(lambda t, y, args: radius)
    return diffrax.diffeqsolve(diffrax.ODETerm(field), solver, 0.0, 1.0, 1 / steps, y0).ys[0]


@pytest.mark.parametrize("radius", [1.0, 1e5])
def test_chebyshev_is_of_second_order_on_a_nonlinear_time_dependent_equation(radius):
    def error(steps):
        end = chebyshev_solve(lambda t, y, args: -2 * t * y**2, jnp.array(1.0), radius, steps)
        return abs(end - 0.5)

    assert 3.7 < error(64) / error(128) < 4.3


@pytest.mark.parametrize("radius", [0.5, 1.3, 3.5, 10.0, 1e3, 1e6])
def test_chebyshev_is_stable_up_to_its_radius_and_damps_stiff_modes(radius):
    rates = jnp.linspace(0, radius, 2000)
    factors = chebyshev_solve(lambda t, y, args: -rates * y, jnp.ones(2000), radius, 1)
    assert np.abs(factors).max() <= 1
    assert radius < 100 or np.abs(factors[rates > 2]).max() < 0.4


@pytest.mark.parametrize("size", [1, 3, 500])
def test_lanczos_finds_the_top_of_a_planted_cluster(size):
    values = jnp.asarray(np.append(np.linspace(0, 0.999, size - 1), 1.0))
    top = top_eigenpair(lambda x: values * x, jnp.ones(size), tolerance=1e-9)
    np.testing.assert_allclose([top.value, abs(top.vector[-1])], 1, rtol=1e-12)
    np.testing.assert_allclose(
        jnp.linalg.norm((values - top.value) * top.vector), top.residual, atol=1e-14
    )


def test_lanczos_reports_the_residual_that_it_stops_at():
    values = jnp.linspace(0, 1, 500)
    top = top_eigenpair(lambda x: values * x, jnp.ones(500), tolerance=1e-9, max_cycles=2)
    assert top.residual > 1e-4
    np.testing.assert_allclose(jnp.linalg.norm((values - top.value) * top.vector), top.residual)


@pytest.mark.parametrize("shape", [(4, 6), (6, 4)])
def test_svd_has_a_derivative_beside_tied_zeros(shape):
    def leading(matrix):
        left, values, right = linalg.svd(matrix)
        return jnp.concatenate([left[:, :2].ravel(), values[:2], right[:, :2].ravel()])

    matrix, change = planted((2, 1), *shape), np.random.default_rng(1).normal(size=shape)
    matrix, change = jnp.asarray(matrix), jnp.asarray(change)
    difference = (leading(matrix + 1e-6 * change) - leading(matrix - 1e-6 * change)) / 2e-6
    np.testing.assert_allclose(jax.jvp(leading, (matrix,), (change,))[1], difference, atol=1e-8)


def test_the_tests_check_annotated_shapes():
    with pytest.raises(jaxtyping.TypeCheckError, match="matrix"):
        linalg.transposed(jnp.ones(3))


def test_the_unrolled_tsit5_takes_diffraxs_steps():
    def solve(solver):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: (y[1], -jnp.sin(y[0]))),
            solver,
            t0=0.0,
            t1=5.0,
            dt0=0.1,
            y0=(jnp.array(2.0), jnp.array(0.0)),
            stepsize_controller=diffrax.PIDController(1e-4, 1e-4),
        )

    ours, theirs = solve(UnrolledTsit5()), solve(diffrax.Tsit5())
    assert ours.stats["num_steps"] == theirs.stats["num_steps"]
    np.testing.assert_allclose(ours.ys, theirs.ys, rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("distinct", [3, 30_000])
def test_a_large_lanczos_basis_stays_orthonormal(distinct, dtype):
    """With three distinct values the space is soon exhausted, and one pass would not do."""
    bulk = np.resize(np.linspace(0, 1, distinct), 29_997)
    diagonal = jnp.asarray(np.concatenate([[100, 3, 2], bulk]), dtype)
    tolerance = 1000 * np.finfo(dtype).eps
    values, vectors, _ = ritz_pairs(
        lambda vector: diagonal * vector,
        jnp.ones_like(diagonal),
        unsettled=lambda values, residuals: residuals[:3].max() > tolerance,
        size=20,
        max_cycles=20,
    )
    np.testing.assert_allclose(values[:3], [100, 3, 2], rtol=tolerance)
    np.testing.assert_allclose(vectors[:5] @ vectors[:5].T, np.eye(5), atol=tolerance)
