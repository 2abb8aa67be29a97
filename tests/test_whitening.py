import numpy as np
import pytest

import jaxdrop as jd
from tests.oracles import KEY, shallow


def samples(rank_deficient=False):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(60, 5)) @ generator.normal(size=(5, 5)) + 2
    if rank_deficient:
        x[:, 1], x[:, 4] = 0, x[:, 0] - x[:, 2]
    return x, np.tanh(x[:, [0, 2]]) + generator.normal(size=(60, 2))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("rank_deficient", [False, True])
def test_target_follows_the_definition(rank_deficient, center):
    x, y = samples(rank_deficient)
    whitening = jd.whiten(x, y, center=center)
    x, y = x - center * x.mean(0), y - center * y.mean(0)
    values, vectors = np.linalg.eigh(x.T @ x)
    vectors, values = vectors[:, values > 1e-9], values[values > 1e-9]
    expected = y.T @ x @ (vectors / np.sqrt(values)) @ vectors.T
    np.testing.assert_allclose(whitening.target * whitening.scale, expected, atol=1e-11)
    np.testing.assert_allclose(np.linalg.norm(whitening.target), 1)
    assert whitening.rank == 5 - 2 * rank_deficient


def test_units_of_the_features_do_not_change_the_singular_values():
    x, y = samples()
    plain, graded = jd.whiten(x, y), jd.whiten(x * [1e-9, 1, 1e9, 1e3, 1e-3], y)
    assert graded.rank == 5
    np.testing.assert_allclose(*(np.linalg.svdvals(np.asarray(r.target)) for r in (plain, graded)))


def test_fewer_samples_than_inputs_are_fitted_exactly():
    x, y = samples()
    whitening = jd.whiten(x[:3], y[:3])
    assert whitening.rank == 3
    np.testing.assert_allclose(whitening.scale, np.linalg.norm(y[:3]))


def test_a_constant_feature_vanishes_when_centred():
    x, y = samples()
    x[:, 3] = 0.1
    assert jd.whiten(x, y, center=True).rank == 4


def test_outputs_that_inputs_cannot_explain_are_refused():
    x, _ = samples()
    with pytest.raises(jd.StatusError, match="target is zero"):
        jd.whiten(x, np.full(60, 0.3), center=True)


def test_float32_says_when_it_cannot_tell_the_rank():
    x, y = samples()
    single = jd.whiten(x.astype(np.float32), y.astype(np.float32))
    np.testing.assert_allclose(single.target, jd.whiten(x, y).target, atol=1e-4)
    x[:, 4] = x[:, 0] + 1e-4 * x[:, 4]
    with pytest.raises(jd.StatusError, match="float64"):
        jd.whiten(x.astype(np.float32), y.astype(np.float32))


@pytest.mark.parametrize("center", [False, True])
def test_float32_keeps_a_column_of_timestamps_or_asks_for_float64(center):
    x, y = (part.astype(np.float32) for part in samples(rank_deficient=True))
    assert jd.whiten(x, y, center=center).rank == 3
    answered = []
    for seconds in 3600, 1e4, 1e5, 3e7:
        x[:, 1], x[:, 4] = 1, 1.7e9 + seconds * np.random.default_rng(1).random(60)
        single = jd.whiten(x, y, center=center, throw=False)
        double = jd.whiten(x.astype(float), y.astype(float), center=center)
        answered.append(bool(single.ok))
        if single.ok:
            assert single.rank == double.rank
            np.testing.assert_allclose(single.target, double.target, atol=2e-3)
        else:
            assert single.status == jd.Status.NEEDS_FLOAT64
    assert (answered[0], answered[-1]) == (False, True)


@pytest.mark.parametrize("center", [False, True])
def test_without_dropout_the_minimizer_predicts_as_least_squares_does(center):
    x, y = samples(rank_deficient=True)
    whitening = jd.whiten(x, y, center=center)
    problem = shallow(whitening.target, 3, 1.0)
    predict = jd.unwhiten(whitening, problem, jd.sample_minimizer(KEY, problem))
    design = np.column_stack([x, np.ones(60)]) if center else x
    np.testing.assert_allclose(predict(x), design @ np.linalg.lstsq(design, y)[0], atol=1e-10)


def test_the_raw_network_is_stationary_for_dropout_on_the_raw_data():
    x, y = samples()
    whitening = jd.whiten(x, y)
    predictions = []
    for rescale in True, False:
        problem = shallow(whitening.target, 3, 0.6, rescale=rescale)
        predict = jd.unwhiten(whitening, problem, jd.sample_minimizer(KEY, problem))
        w1, w2 = map(np.asarray, predict.weights)
        hidden = x @ w1.T
        gradient = (hidden @ w2.T - y).T @ hidden + 0.4 / 0.6 * w2 * np.sum(hidden**2, axis=0)
        np.testing.assert_allclose(gradient, 0, atol=1e-11)
        predictions.append(predict(x))
    np.testing.assert_allclose(*predictions, atol=1e-12)
