import jax
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
from jax.flatten_util import ravel_pytree

import jaxdrop as jd
from tests.oracles import KEY, dense_hessian, flat, moved, plain_gradient, planted, shallow, small

PROBLEMS = {
    "tail": small,
    "full": lambda: small(0.9, (0.7, 0.6, 0.5)),
    "one direction": lambda: small(0.01, (1, 0.3, 0.2)),
    "unfiltered": lambda: small(1.0),
    "narrow": lambda: shallow(planted((1, 0.8, 0.3, 0.2), 5, 4), 2),
    "narrow unfiltered": lambda: shallow(planted((1, 0.8, 0.3, 0.2), 5, 4), 2, 1.0),
}
each_problem = pytest.mark.parametrize("make", PROBLEMS.values(), ids=PROBLEMS)


def as_matrix(function, w):
    vector, unravel = ravel_pytree(w)
    return np.stack([flat(function(unravel(row))) for row in np.eye(len(vector))], axis=1)


@each_problem
@pytest.mark.parametrize("scale_std", [0.0, 0.7])
def test_projectors_split_the_hessians_kernel_from_its_range(make, scale_std):
    problem = make()
    w = jd.sample_minimizer(KEY, problem, scale_std=scale_std)
    geometry, hessian = jd.geometry(problem, w), np.asarray(dense_hessian(problem, w))
    tangent, normal = as_matrix(geometry.project_tangent, w), as_matrix(geometry.project_normal, w)
    kernel = scipy.linalg.null_space(hessian, rcond=1e-11)
    assert geometry.dimension == kernel.shape[1]
    np.testing.assert_allclose(tangent, kernel @ kernel.T, atol=1e-10)
    np.testing.assert_allclose(hessian @ tangent, 0, atol=1e-11)
    np.testing.assert_allclose(tangent + normal, np.eye(len(hessian)), atol=1e-14)
    np.testing.assert_allclose(tangent.T @ normal, 0, atol=1e-11)
    np.testing.assert_allclose(as_matrix(geometry.normal_hessian().mv, w), hessian, atol=1e-10)


def test_lineax_solves_with_the_normal_hessian():
    problem = small()
    w = jd.sample_minimizer(KEY, problem, scale_std=0.3)
    geometry = jd.geometry(problem, w)
    right_side = geometry.project_normal(jd.sample_weights(KEY, problem, std=1.0))
    solution = lx.linear_solve(geometry.normal_hessian(), right_side, lx.CG(1e-10, 1e-10)).value
    inverse = np.linalg.pinv(np.asarray(dense_hessian(problem, w)), rcond=1e-10)
    np.testing.assert_allclose(flat(solution), inverse @ flat(right_side), atol=1e-7)


def test_geometry_off_the_manifold_gives_no_numbers():
    problem = small()
    w = jd.sample_weights(KEY, problem, std=0.3)
    geometry = jd.geometry(problem, w, throw=False)
    assert geometry.status == jd.Status.NOT_A_MINIMIZER
    assert np.isnan(flat(geometry.project_normal(w))).all()


@each_problem
def test_a_step_along_a_normal_leads_back_to_the_same_minimizer(make):
    problem = make()
    w = jd.sample_minimizer(KEY, problem, scale_std=0.5)
    normal = jd.geometry(problem, w).project_normal(jd.sample_weights(KEY, problem, std=1.0))
    for size in 0.0, 1e-7, 2e-3:
        nearest = jd.nearest_minimizer(problem, moved(w, normal, size))
        np.testing.assert_allclose(flat(nearest.weights), flat(w), atol=1e-8)
        np.testing.assert_allclose(
            nearest.distance, size * np.linalg.norm(flat(normal)), atol=1e-13
        )


@pytest.mark.parametrize("std", [1e-6, 1e-5, 1e-4])
def test_without_dropout_the_projection_works_beside_a_low_rank_minimizer(std):
    problem = small(1.0)
    w = jd.sample_minimizer(KEY, problem)
    for key in jax.random.split(KEY, 10):
        near = jd.sample_weights(key, problem, std=std, around=w)
        normal = jd.geometry(problem, w).project_normal(moved(near, w, -1))
        distance = jd.distance_to_minimizers(problem, near)
        np.testing.assert_allclose(distance, np.linalg.norm(flat(normal)), rtol=1e-2)


@each_problem
def test_from_afar_the_nearest_minimizer_is_stationary_and_beats_sampling(make):
    problem = make()
    others = [flat(jd.sample_minimizer(jax.random.key(seed), problem)) for seed in range(50)]
    for seed, std in enumerate([0.01, 0.1, 0.3, 1.0]):
        w = jd.sample_weights(jax.random.key(seed), problem, std=std)
        nearest = jd.nearest_minimizer(problem, w)
        gap = moved(w, nearest.weights, -1)
        assert np.abs(flat(plain_gradient(problem, nearest.weights))).max() < 1e-12
        assert np.abs(flat(jd.geometry(problem, nearest.weights).project_tangent(gap))).max() < 1e-5
        assert nearest.distance <= min(np.linalg.norm(flat(w) - x) for x in others) + 1e-12


@pytest.mark.parametrize("scale_std", [0.0, 0.5])
def test_the_distance_along_the_slowest_mode_decays_at_its_eigenvalue(scale_std):
    problem = small(singular=(0.7, 0.6, 0.5))
    w = jd.sample_minimizer(KEY, problem, scale_std=scale_std)
    mode = jd.slowest_mode(problem, w)
    start = moved(w, mode.direction, 1e-5)
    run = jd.gradient_flow(problem, start, t1=3 / mode.value, observe=jd.distance_to_minimizers)
    np.testing.assert_allclose(run.observed, 1e-5 * np.exp(-mode.value * run.times), rtol=1e-3)


def test_the_distance_is_recorded_all_the_way_from_a_gaussian_start():
    problem = small()
    start = jd.sample_weights(KEY, problem, std=0.1)
    run = jd.gradient_flow(problem, start, t1=500.0, observe=jd.distance_to_minimizers)
    assert np.isfinite(run.observed).all()
    assert run.observed[0] > 0.5
    assert run.observed[-1] < 1e-4
