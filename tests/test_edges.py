"""Degenerate problems and points: each has the right value or the right status."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop as jd
from tests.oracles import (
    KEY,
    assert_spectrum_is_the_hessians,
    dense_eigenvalues,
    flat,
    planted,
    shallow,
    small,
)


def assert_fails(problem, w, status):
    rate = jd.sharp_rate(problem, w, throw=False)
    spectrum = jd.normal_spectrum(problem, w, throw=False)
    assert rate.status == spectrum.status == status
    assert not rate.ok
    assert np.isnan(rate.value)
    assert np.isnan(spectrum.values).all()
    with pytest.raises(jd.StatusError) as raised:
        jd.sharp_rate(problem, w)
    assert raised.value.status == status
    return raised.value


def narrow(singular, keep_prob=0.7):
    return shallow(planted(singular, 4, 5), 2, keep_prob)


@pytest.mark.parametrize("scale_std", [0.0, 0.5])
def test_a_singular_value_on_the_threshold_has_no_exponential_rate(scale_std):
    problem = small(0.5, singular=(0.8, 0.4, 0.2))  # alpha = (0.8 + 0.4) / (4 + 2)
    w = jd.sample_minimizer(KEY, problem, scale_std=scale_std)
    assert np.sum(dense_eigenvalues(problem, w) < 1e-12) > 6
    assert_fails(problem, w, jd.Status.NOT_EXPONENTIAL)


@pytest.mark.parametrize("keep_prob", [0.7, 1.0])
@pytest.mark.parametrize("scale_std", [0.0, 0.5])
@pytest.mark.parametrize(
    ("singular", "extra"), [((1, 0.8, 0.8, 0.3), 1), ((1, 0.8, 0.8, 0.8), 2), ((1, 1, 1, 0.9), 2)]
)
def test_a_tie_across_the_width_counts_its_extra_zeros(singular, extra, scale_std, keep_prob):
    problem = narrow(singular, keep_prob)
    # A minimizer of a nearby target fits other tied directions than the SVD puts first.
    nudge = 1e-13 * np.random.default_rng(1).normal(size=(4, 5))
    for source in problem, shallow(problem.target + nudge, 2, keep_prob):
        w = jd.sample_minimizer(KEY, source, scale_std=scale_std)
        rate, dense = jd.sharp_rate(problem, w), dense_eigenvalues(problem, w)
        orthogonal = singular[0] == singular[1] and keep_prob < 1
        assert (rate.status, rate.extra_zeros) == (jd.Status.EXTRA_ZEROS, extra + orthogonal)
        zeros = (2 if keep_prob < 1 else 4) + int(rate.extra_zeros)
        assert np.sum(dense < 1e-10) == zeros
        np.testing.assert_allclose(rate.value, dense[zeros])
        np.testing.assert_allclose(jd.normal_spectrum(problem, w).expanded(), dense[zeros:])


@pytest.mark.parametrize("scale_std", [0.0, 0.5])
def test_orthogonal_columns_count_their_extra_zeros(scale_std):
    problem = shallow(np.eye(3), 3)
    w = jd.sample_minimizer(KEY, problem, scale_std=scale_std)
    assert assert_spectrum_is_the_hessians(problem, w) == 4 + 2
    for result in jd.slowest_mode(problem, w), jd.normal_spectrum(problem, w):
        assert (result.status, result.extra_zeros, result.ok) == (jd.Status.EXTRA_ZEROS, 2, True)


def test_orthogonal_groups_of_several_units():
    problem = shallow(np.eye(3, 9) * [[1], [1], [0]], 4, 0.5)
    frame = np.array([[1, -1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]]) / np.sqrt(3)  # s = 2/3
    scale = np.array([1, 2, 0.7, 1.1])
    w = jd.Weights((frame / scale).T @ np.eye(3, 9), frame * scale)
    assert assert_spectrum_is_the_hessians(problem, w) == 6 + 1
    assert jd.sharp_rate(problem, w).extra_zeros == 1


@pytest.mark.parametrize("singular", [(1, 1, 1), (1, 0.05, 0.05), (1, 0.9, 0), (1, 0, 0)])
def test_other_ties_and_zeros_are_regular(singular):
    problem = small(singular=singular)
    w = jd.sample_minimizer(KEY, problem, scale_std=0.5)
    assert_spectrum_is_the_hessians(problem, w)
    assert jd.sharp_rate(problem, w).status == jd.Status.OK


def test_without_dropout_the_rate_is_not_the_limit():
    rates = [
        jd.sharp_rate(small(p), jd.sample_minimizer(KEY, small(p))).value for p in (1 - 1e-6, 1.0)
    ]
    assert rates[0] < 1e-5
    np.testing.assert_allclose(rates[1], 2 * 0.1)


@pytest.mark.parametrize("singular", [(1, 0.7, 0.5), (1, 0.7)])
def test_without_dropout_any_limit_of_the_flow_is_a_minimizer(singular):
    problem = small(1.0, singular)
    w = jd.gradient_flow(problem, jd.sample_weights(KEY, problem, std=0.3)).weights
    dense = dense_eigenvalues(problem, w)
    np.testing.assert_allclose(jd.normal_spectrum(problem, w).expanded(), dense[dense > 1e-9])
    assert jd.sharp_rate(problem, w).status == jd.Status.OK


def test_without_dropout_a_low_rank_minimizer_is_where_sheets_meet():
    problem = small(1.0, (1, 0.7))
    rate = jd.sharp_rate(problem, jd.sample_minimizer(KEY, problem))
    assert rate.status == jd.Status.EXTRA_ZEROS


def test_a_rate_under_rounding_is_withheld():
    problem = narrow((1, 1 - 1e-7, 0.1, 0.05), 0.999)
    assert_fails(problem, jd.sample_minimizer(KEY, problem), jd.Status.ROUNDING)
    resolved = narrow((1, 1 - 1e-3, 0.1, 0.05), 0.999)
    w = jd.sample_minimizer(KEY, resolved)
    np.testing.assert_allclose(
        jd.sharp_rate(resolved, w).value, dense_eigenvalues(resolved, w)[2], rtol=1e-4
    )


@pytest.mark.parametrize("keep_prob", [0.7, 1.0])
def test_saddles_and_unfinished_runs_report_their_distance(keep_prob):
    problem = small(keep_prob)
    w = jd.sample_minimizer(KEY, problem)
    saddle = jd.sample_minimizer(KEY, small(keep_prob, (0.7, 0, 0)))
    unfinished = jd.sample_weights(KEY, problem, std=1e-4, around=w)
    for point in saddle, unfinished, jax.tree.map(jnp.zeros_like, w):
        error = assert_fails(problem, point, jd.Status.NOT_A_MINIMIZER)
        assert "distance" in str(error)
        assert 0 < error.result.distance < 2 * np.linalg.norm(flat(point) - flat(w))
    estimate = jd.sharp_rate(problem, unfinished, throw=False).distance
    assert 0.3 < estimate / jd.distance_to_minimizers(problem, unfinished) < 3


def test_a_long_vector_does_not_hide_an_error_in_its_short_partner():
    problem = small()
    w1, w2 = jd.sample_minimizer(KEY, problem)
    w = jd.Weights(w1.at[0].multiply(1e4), w2.at[:, 0].multiply(1.5e-4))
    assert_fails(problem, w, jd.Status.NOT_A_MINIMIZER)


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_no_tolerance_is_absolute(factor):
    def rates(scale):
        problem = shallow(scale * small().target, 4)
        start = jd.sample_weights(KEY, problem, std=0.3 * scale**0.5)
        result = jd.verify(KEY, problem, start)
        spectrum = jd.normal_spectrum(problem, result.weights).expanded()
        best_step = jd.descent_rate(problem, result.weights).best_step
        exact = [result.eigenvalue, jd.explicit_rate(problem), 1 / best_step, *spectrum]
        return np.array(exact) / scale, np.array([result.simulated, result.window_fit]) / scale

    (exact, measured), (expected, expected_measured) = rates(factor), rates(1.0)
    np.testing.assert_allclose(exact, expected, rtol=1e-7)
    np.testing.assert_allclose(measured, expected_measured, rtol=1e-3)
