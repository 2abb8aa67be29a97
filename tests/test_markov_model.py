import itertools
import math

import jax
import numpy as np
import pytest
import scipy.stats

from jaxdrop.clustering import markov

Q2 = [[0.6, 0.4], [0.4, 0.6]]
Q3 = np.array([[2, 3, 5], [3, 5, 2], [5, 2, 3]]) / 10
FIGURE = [[0.9, 0.1, 0], [0, 0.1, 0.9], [0.3, 0.7, 0]]
KEY = jax.random.key(0)


def dense(operator):
    return operator @ np.eye(operator.shape[1])


def test_sizes_and_the_stationary_law():
    assert markov.block_chain(Q2, states=100, ratios=[0.71, 0.29]).sizes.tolist() == [71, 29]
    chain = markov.block_chain(FIGURE, states=11)
    assert chain.sizes.tolist() == [5, 3, 3]
    np.testing.assert_allclose(chain.stationary, np.array([27, 10, 9]) / 46)
    np.testing.assert_allclose(chain.state_law() @ chain.transition_matrix(), chain.state_law())
    np.testing.assert_allclose(dense(chain.transition_operator()), chain.transition_matrix())


def test_expected_counts_are_the_mean_over_all_paths():
    chain = markov.block_chain([[0.7, 0.3], [0.2, 0.8]], labels=[0, 1, 0])
    p, mean = chain.transition_matrix(), 0
    for path in map(list, itertools.product(range(3), repeat=5)):
        chance = chain.state_law()[path[0]] * p[path[:-1], path[1:]].prod()
        mean += chance * markov.count_transitions(path, states=3).toarray()
    np.testing.assert_allclose(dense(chain.expected_counts(4)), mean)


@pytest.mark.parametrize(("clusters", "order"), [(3, 0), (3, 1), (2, 2), (13, 1)])
def test_whole_paths_follow_the_law(clusters, order):
    """Each word has its chance at each place, also across the joins of the stretches."""
    q = np.random.default_rng(order).dirichlet(np.full(clusters, 3), clusters**order)
    chain = markov.block_chain(q, labels=np.arange(2 * clusters + 1) % clusters)
    paths = np.asarray(
        jax.vmap(lambda key: markov.simulate(key, chain, steps=9))(jax.random.split(KEY, 40_000))
    )
    expected = (chain.stationary[:, None] * q).ravel()
    for start in range(10 - order):
        words = (
            chain.labels[paths[:, start : start + order + 1]]
            @ clusters ** np.arange(order + 1)[::-1]
        )
        seen = np.bincount(words, minlength=len(expected))
        assert scipy.stats.chisquare(seen, len(paths) * expected).pvalue > 1e-4
    assert scipy.stats.chisquare(np.bincount(paths.ravel())[chain.labels == 0]).pvalue > 1e-4


def test_an_impossible_step_is_never_taken_in_float32():
    chain = markov.block_chain(FIGURE, states=3)
    with jax.enable_x64(False):
        counts = markov.count_transitions(markov.simulate(KEY, chain, steps=10**6)).toarray()
    np.testing.assert_array_equal(counts == 0, np.array(FIGURE) == 0)


@pytest.mark.parametrize("states", [5, 70_000])
def test_counts_stay_within_each_path(states):
    last = states - 1
    counts = markov.count_transitions([[0, last, last], np.array([2, 0], np.uint8), [3]])
    assert dict(counts.todok().items()) == {(0, last): 1, (last, last): 1, (2, 0): 1}


def test_trimming_takes_the_most_visited_and_breaks_ties_by_index():
    counts = markov.count_transitions([5, 3, 1, 3, 7, 8, 9, 2], states=10)
    assert math.floor(10 * math.exp(-0.7)) == 4  # so 3, then 1, 2 and 7
    assert dict(markov.trim(counts).todok().items()) == {(8, 9): 1}


@pytest.mark.parametrize(
    ("q", "ratios", "gap"), [(Q2, [0.1, 0.9], 0.96), (Q3, None, 0.93), (FIGURE, None, 0.3542)]
)
def test_spectra_and_mixing_are_those_of_the_full_chain(q, ratios, gap):
    chain = markov.block_chain(q, states=30, ratios=ratios)
    p, law, k = chain.transition_matrix(), chain.state_law(), len(q)
    np.testing.assert_allclose(markov.transition_singular_values(chain), np.linalg.svdvals(p)[:k])
    np.testing.assert_allclose(
        markov.count_singular_values(chain, steps=70), np.linalg.svdvals(70 * law[:, None] * p)[:k]
    )
    powers = list(itertools.accumulate([p] * 40, np.matmul))
    distances = np.array([np.abs(power - law).sum(axis=1).max() / 2 for power in powers])
    assert markov.distance_to_stationarity(chain, steps=3) == pytest.approx(distances[2])
    assert markov.mixing_time(chain, distance=0.003) == 1 + np.argmax(distances <= 0.003)
    second = [np.linalg.svdvals(np.sqrt(law[:, None] / law) * power)[1] for power in powers]
    full = max((1 - value**2) / i for i, value in enumerate(second, 1))
    assert markov.pseudo_spectral_gap(chain) == pytest.approx(full) == pytest.approx(gap, abs=1e-4)


def test_published_singular_values_as_corrected():
    values = markov.count_singular_values(markov.block_chain(Q3, states=300), steps=300)
    np.testing.assert_allclose(values, [1, 0.264575, 0.264575], atol=1e-6)
    unequal = markov.block_chain(Q2, states=100, ratios=[0.1, 0.9])
    np.testing.assert_allclose(markov.transition_singular_values(unequal), [1.4694, 0.1361], 1e-3)


def test_a_periodic_chain_never_mixes():
    chain = markov.block_chain([[0, 1], [1, 0]], states=4)
    assert markov.pseudo_spectral_gap(chain) == pytest.approx(0, abs=1e-12)
    with pytest.raises(ValueError, match="periodic"):
        markov.mixing_time(chain)


def test_matrix_free_spectra_are_the_dense_ones():
    chain = markov.block_chain(Q3, states=300)
    counts = markov.count_transitions(markov.simulate(KEY, chain, steps=8555), states=300)
    error = np.linalg.norm(counts.toarray() - dense(chain.expected_counts(8555)), 2)
    assert markov.spectral_error(counts, chain) == pytest.approx(error, rel=1e-6)
    fitted = dense(markov.fit_chain(counts, chain.labels).expected_counts(8555))
    matrices = counts.toarray(), fitted, counts.toarray() - fitted
    np.testing.assert_allclose(
        markov.fit_spectra(counts, chain.labels, count=5),
        [np.linalg.svdvals(matrix)[:5] for matrix in matrices],
        atol=1e-8,
    )


@pytest.mark.parametrize(
    ("states", "power", "mean", "spread"),
    [
        *zip(
            [1000] * 4,
            [-0.5, 0, 0.5, 1],
            [3.52, 2.8, 2.37, 2.14],
            [0.25, 0.1, 0.07, 0.02],
            strict=True,
        ),
        *zip(
            [10_000] * 4,
            [-0.5, 0, 0.5, 1],
            [3.96, 2.96, 2.4, 2.13],
            [0.2, 0.05, 0.03, 0.01],
            strict=True,
        ),
    ],
)
def test_the_spectral_norm_experiment(states, power, mean, spread):
    steps = round(states * math.log(states) ** power)
    norms = markov.scaled_norms(KEY, markov.block_chain(Q3, states=states), steps=steps, runs=12)
    assert norms.mean() == pytest.approx(mean, abs=spread + 0.005)


def test_trimming_lowers_the_norm_of_a_sparse_path():
    chain = markov.block_chain(Q3, states=1000)
    plain, trimmed = (
        markov.scaled_norms(KEY, chain, steps=1000, runs=4, trimmed=t) for t in (False, True)
    )
    assert (trimmed < plain).all()


def test_each_perturbation_has_its_law():
    def draw(kind):
        delta = np.asarray(markov.sample_perturbation(KEY, kind, states=500))
        np.testing.assert_allclose(delta.sum(axis=1), 1)
        return delta

    assert draw("dirichlet").max(axis=1).mean() == pytest.approx(0.63, abs=0.03)
    assert draw("uniform").max(axis=1).mean() == pytest.approx(0.014, abs=0.001)
    assert draw("exponential row").std() * 500 == pytest.approx(1, abs=0.15)
    assert (draw("sparse") > 0.01).sum() / 500 == pytest.approx(5, abs=0.3)
    zipf = draw("zipf")
    values = np.round(zipf / zipf.min(axis=1, keepdims=True))
    shares = [(values == k).mean() for k in (1, 2, 3, 10)]
    np.testing.assert_allclose(shares, scipy.stats.zipf.pmf([1, 2, 3, 10], 1.5), atol=0.003)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: markov.block_chain([[0.5, 0.4], [0.5, 0.5]], states=4), "row 0 .* sums to 0.9"),
        (lambda: markov.block_chain(np.full((3, 2), 0.5), states=4), r"2\^order rows"),
        (lambda: markov.block_chain(np.eye(2), states=4), "2 closed classes"),
        (lambda: markov.block_chain(Q3, states=2), "needs a state"),
        (lambda: markov.block_chain(Q2, states=10**9), "at most"),
        (lambda: markov.block_chain(Q2, states=10**5).transition_matrix(), "dense"),
        (lambda: markov.simulate(KEY, markov.block_chain(Q2, states=4), steps=2**40), "limited"),
        (lambda: markov.count_transitions([0.5, 1]), "numbered from 0"),
        (lambda: markov.sample_perturbation(KEY, "heavy", states=4), "one of 'dirichlet'"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
