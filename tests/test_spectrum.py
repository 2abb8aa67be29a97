"""The exact spectrum and the geometry against `jax.hessian`, on seeded random problems."""

import jax
import numpy as np
import pytest

import jaxdrop as jd
from tests.oracles import (
    KEY,
    assert_spectrum_is_the_hessians,
    dense_eigenvalues,
    planted,
    shallow,
    small,
)

SHAPES = [(3, 9, 4), (6, 4, 7), (4, 4, 2), (5, 7, 3), (1, 4, 3), (3, 1, 2), (3, 4, 1), (1, 1, 1)]


def random_problems(outputs, inputs, width, count):
    """Full and deficient ranks, ties among fitted values, and keep probabilities 0.01 to 1."""
    generator = np.random.default_rng([outputs, inputs, width])
    for seed in range(count):
        rank = min(outputs, inputs) if seed % 2 else generator.integers(1, min(outputs, inputs) + 1)
        singular = np.sort(generator.uniform(0.1, 1, rank))[::-1]
        if seed % 5 == 0 and rank > 1 and width > 2:
            singular[1] = singular[0]
        keep_prob = generator.choice([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1.0])
        problem = shallow(planted(singular, outputs, inputs, seed), width, keep_prob)
        for scale_std in 0.0, 0.7:
            yield problem, jd.sample_minimizer(jax.random.key(seed), problem, scale_std=scale_std)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_spectrum_is_the_hessians(shape):
    for problem, w in random_problems(*shape, count=40):
        zeros = assert_spectrum_is_the_hessians(problem, w)
        if problem.filter.keep_prob < 1:
            rank = int(np.linalg.matrix_rank(w.w2 @ w.w1))
            regular = rank * problem.width - rank * (rank + 1) // 2 + 1
            assert zeros == regular + jd.normal_spectrum(problem, w).extra_zeros


@pytest.mark.parametrize("law", [jd.Dropout, jd.DropConnect])
def test_masks_of_zeros_and_ones_slow_the_rate_by_the_survival_chance(law):
    problem = jd.ShallowLinear(small().target, 4, law(keep_prob=0.8, rescale=False))
    w = jd.sample_minimizer(KEY, problem, scale_std=0.3)
    assert_spectrum_is_the_hessians(problem, w)
    survival = 0.8 if law is jd.Dropout else 0.64
    twin = small(survival)
    expected = jd.sharp_rate(twin, jd.sample_minimizer(KEY, twin, scale_std=0.3)).value
    np.testing.assert_allclose(jd.slowest_mode(problem, w).value, survival * expected)
    np.testing.assert_allclose(jd.explicit_rate(problem), survival * jd.explicit_rate(twin))


def test_each_part_can_set_the_rate():
    for part, problem in (
        (jd.Part.TAIL, small()),
        (jd.Part.CORE, small(singular=(0.7, 0.6, 0.5))),
        (jd.Part.UNUSED, shallow(planted([1.0], 1, 4), 3)),
    ):
        w = jd.sample_minimizer(KEY, problem)
        assert jd.slowest_mode(problem, w).part == jd.normal_spectrum(problem, w).parts[0] == part


def test_one_part_can_be_asked_for():
    w = jd.sample_minimizer(KEY, small(), scale_std=0.3)
    spectrum = jax.device_get(jd.normal_spectrum(small(), w))
    in_core = (spectrum.parts == jd.Part.CORE) & (spectrum.multiplicities > 0)
    core = jd.sharp_rate(small(), w, part=jd.Part.CORE)
    np.testing.assert_allclose(core.value, spectrum.values[in_core].min())
    assert core.value > spectrum.values[0]


def test_the_explicit_term_is_not_a_lower_bound():
    problem = small(singular=(0.7, 0.6, 0.5))
    balanced, unbalanced = (jd.sample_minimizer(KEY, problem, scale_std=s) for s in (0.0, 3.0))
    assert jd.sharp_rate(problem, balanced).value < jd.explicit_rate(problem) / 2
    assert jd.sharp_rate(problem, unbalanced).value < jd.explicit_rate(problem) / 100


def test_the_explicit_term_is_attained_with_one_fitted_direction():
    problem = small(singular=(1.0,))
    rate = jd.sharp_rate(problem, jd.sample_minimizer(KEY, problem))
    np.testing.assert_allclose(rate.value, jd.explicit_rate(problem))


def test_padding_adds_no_false_small_eigenvalue():
    problem = small(0.1, singular=(1.0, 0.3, 0.2))  # one direction is fitted, and two are padding
    w = jd.sample_minimizer(KEY, problem)
    threshold = 9 * 1.0 / (4 + 9)
    np.testing.assert_allclose(jd.sharp_rate(problem, w, part=jd.Part.CORE).value, 4 * threshold)


def test_a_stiff_core_gives_neither_a_false_zero_nor_a_higher_value():
    """Projected Lanczos, unguarded Newton and an unsymmetrised E each fail on some of these."""
    for seed in range(100):
        singular = np.sort(np.random.default_rng(seed).uniform(0.5, 1, 3))[::-1]
        problem = small(0.9, singular)
        w = jd.sample_minimizer(jax.random.key(seed), problem, scale_std=seed % 2 * 2.0)
        dense = dense_eigenvalues(problem, w)
        np.testing.assert_allclose(
            jd.sharp_rate(problem, w).value, dense[7], rtol=1e-9, atol=1e-14 * dense[-1]
        )


def test_a_spectrum_too_large_to_hold_is_refused():
    problem = shallow(np.eye(100, 1024), 400)
    with pytest.raises(ValueError, match=r"order 45,450.*sharp_rate"):
        jd.normal_spectrum(problem, (np.ones((400, 1024)), np.ones((100, 400))))
