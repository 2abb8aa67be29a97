import itertools
import math
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import xlogy

from jaxdrop.clustering import markov
from jaxdrop.clustering.markov.subspace import singular_coordinates
from tests.test_markov_model import KEY, Q2, Q3, dense

pytestmark = pytest.mark.usefixtures("optimised")
KERNELS = "dirichlet", "exponential row", "zipf", "sparse"
HUMAN_DNA = Path("/usr/share/EMBOSS/test/embl/hum1.dat")


def steps_for(states, factor):
    return int(factor * states * math.log(states))


def test_misclassification_is_the_best_over_all_relabellings():
    for found, truth in np.random.default_rng(0).integers(4, size=(20, 2, 15)):
        best = min((np.array(p)[found] != truth).mean() for p in itertools.permutations(range(4)))
        assert markov.misclassification(found, truth) == pytest.approx(best)


def test_one_improvement_maximises_the_published_sum():
    random = np.random.default_rng(0)
    labels, counts = np.arange(31) % 3, random.poisson(0.4, (31, 31))
    counts[np.ix_(labels == 0, labels == 1)] = 0
    z = np.eye(3)[labels]
    leaving, sizes = (z.T @ counts).sum(axis=1), z.sum(axis=0)
    q = z.T @ counts @ z / leaving[:, None]

    def value(x, c):
        steps = xlogy(counts[x] @ z, q[c]) + xlogy(counts[:, x] @ z, q[:, c] / sizes[c])
        return steps.sum() - leaving[c] / sizes[c]

    expected = [np.argmax([value(x, c) for c in range(3)]) for x in range(31)]
    assert markov.improve(counts, labels, rounds=1, robust=False).labels.tolist() == expected


def test_an_emptied_cluster_is_reported():
    counts = np.kron(np.eye(2), np.full((4, 4), 5))
    result = markov.improve(counts, [0, 0, 0, 1, 1, 2, 2, 2])
    assert (result.labels.tolist(), result.emptied, result.stable) == ([0] * 4 + [2] * 4, [1], True)
    assert markov.cluster("ab" * 20 + "b", 2).emptied == 0


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("states", [300, 1000, 3000])
def test_a_long_path_is_recovered_exactly(states, robust):
    chain = markov.block_chain(Q3, states=states)
    path = markov.simulate(KEY, chain, steps=steps_for(states, 30))
    assert markov.cluster(path, clusters=3, robust=robust).labels == dict(enumerate(chain.labels))


@pytest.mark.parametrize(
    ("factor", "spectral", "improved"), [(3, 0.43, 0.26), (5, 0.094, 0.02), (10, 0.005, 0.0007)]
)
def test_the_misclassification_table(factor, spectral, improved):
    """The table has means of 10 runs, so each is held to two standard errors of the difference."""
    chain, run = markov.block_chain(Q3, states=300), {"steps": steps_for(300, factor), "runs": 30}
    errors = markov.clustering_errors(KEY, chain, robust=False, **run)
    for own, expected in (errors["spectral"], spectral), (errors["improved"], improved):
        slack = 2 * own.std() * math.sqrt(1 / 10 + 1 / 30)
        assert own.mean() == pytest.approx(expected, abs=slack)
    assert markov.clustering_errors(KEY, chain, **run)["improved"].mean() < improved + slack


def perturbed_errors(kind, strength, robust, runs=6):
    chain = markov.block_chain(Q2, states=500)
    return markov.clustering_errors(
        KEY, chain, steps=93219, runs=runs, kind=kind, strength=strength, robust=robust
    )


@pytest.mark.parametrize("kind", KERNELS)
def test_the_published_method_breaks_down_past_a_tenth(kind):
    assert perturbed_errors(kind, 0.05, False)["improved"].mean() <= 0.001
    assert np.median(perturbed_errors(kind, 0.1, False, 20)["improved"]) < 0.01
    broken = perturbed_errors(kind, 0.2, False)["improved"]
    # One row for all states leaves some runs whole.
    assert (broken.max() if kind == "exponential row" else broken.mean()) > 0.24


@pytest.mark.parametrize("kind", KERNELS)
def test_the_robust_method_does_not(kind):
    for strength, most in (0.2, 0.005), (0.3, 0.02):
        assert all(e.mean() <= most for e in perturbed_errors(kind, strength, True, 12).values())


def test_a_flat_dirichlet_kernel_does_little_harm():
    assert perturbed_errors("uniform", 0.4, False)["improved"].mean() == pytest.approx(
        0.02, abs=0.01
    )


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(10**4, [0.98, 0.25, 0.2]), (10**5, [0.2, 0.09, 0.2]), (10**6, [0.06, 0.1, 0.2])],
)
def test_each_estimator_wins_in_its_turn(steps, expected):
    chain = markov.block_chain(Q2, states=1000)
    errors = markov.estimation_errors(KEY, chain, steps=steps, runs=3, strength=0.05, robust=False)
    means = [errors[name].mean() for name in ("empirical", "block", "uniform")]
    np.testing.assert_allclose(means, expected, rtol=0.2)
    assert np.argmin(means) == np.argmin(expected)


def test_the_estimators_by_hand():
    found = markov.estimators([[1, 2, 1], [0, 0, 0], [3, 0, 1]], [0, 0, 1])
    np.testing.assert_allclose(4 * dense(found["empirical"]), [[1, 2, 1], [0, 0, 0], [3, 0, 1]])
    np.testing.assert_allclose(8 * dense(found["block"]), [[3, 3, 2]] * 3)
    np.testing.assert_allclose(dense(found["uniform"]), 1 / 3)


def test_frequent_symbols_get_no_cluster_of_their_own():
    random = np.random.default_rng(0)
    classes = np.asarray(markov.simulate(KEY, markov.block_chain(Q3, states=3), steps=10**6))
    law = 1 / np.arange(1, 101)
    words = 100 * classes + random.choice(100, len(classes), p=law / law.sum())
    errors = [
        markov.misclassification(
            markov.cluster(words, 3, robust=r).chain.labels, np.arange(300) // 100
        )
        for r in (True, False)
    ]
    assert errors[0] < 0.01 < 0.3 < errors[1]


@pytest.mark.parametrize("repeats", [15, 40, 300, 5000])
@pytest.mark.parametrize("pair", [(0, 0), (0, 599), (7, 8)])
def test_one_heavy_pair_misleads_no_label(pair, repeats):
    chain = markov.block_chain(Q3, states=600)
    path = np.asarray(markov.simulate(KEY, chain, steps=steps_for(600, 30)))
    found = markov.cluster([path, *[np.array(pair)] * repeats], 3)
    assert markov.misclassification(found.chain.labels, chain.labels) == 0


@pytest.mark.parametrize("visits", [10, 30, 100])
def test_a_favourite_successor_misleads_few_labels(visits):
    truth, errors = np.arange(60) // 20, []
    law = (0.8 * np.eye(3) + 0.2 / 3)[truth][:, truth] / 20
    for seed in range(10):
        random = np.random.default_rng(seed)
        totals, path = (0.7 * law + 0.3 * random.permutation(np.eye(60))).cumsum(axis=1), [0]
        for draw in random.random(60 * visits):
            path.append(min(totals[path[-1]].searchsorted(draw), 59))
        found = markov.cluster(np.array(path), 3)
        errors.append(markov.misclassification(found.chain.labels, truth[list(found.labels)]))
    assert np.mean(errors) < 0.03


@pytest.mark.parametrize("rounds", [0, 1, 10])
@pytest.mark.parametrize(("states", "robust"), [(400, True), (80, True), (20, True), (400, False)])
def test_the_chain_is_fitted_to_the_last_labels(states, robust, rounds):
    path = np.random.default_rng(0).integers(states, size=8000, dtype=np.int32)
    found, counts = markov.cluster(path, 4, robust=robust, rounds=rounds), np.zeros((4, 4))
    clusters = found.chain.labels[path]
    np.add.at(counts, (clusters[:-1], clusters[1:]), 1)
    assert np.allclose(found.chain.transitions, counts / counts.sum(axis=1, keepdims=True))
    path[:] = 0
    assert (found.paths[0] == clusters).all()
    assert found.counts[0, 0] < 100


SENTENCES = [[a, b, c] for a in ("the", "a") for b in (1, 2.5, None) for c in (("x", 1), b"y")] * 3


def test_any_hashable_symbols_in_several_sequences():
    found = markov.cluster([*SENTENCES, [], ["the", "once", b"y"]], clusters=3)
    assert [set(m) for m in found.members] == [
        {"the", "a"},
        {1, 2.5, None, "once"},
        {("x", 1), b"y"},
    ]
    assert (found.seen_once, found.counts.sum()) == (["once"], 74)


@pytest.mark.parametrize("wrap", [list, tuple, iter, np.array, pd.Series, "".join])
def test_any_container_gives_the_same_labels(wrap):
    found = markov.cluster(wrap(list("axbyaybxaxbxayby")), clusters=2)
    assert found.labels == {"a": 0, "b": 0, "x": 1, "y": 1}


def test_a_symbol_with_no_step_keeps_a_label():
    found = markov.cluster([[-5, 7] * 9, [10**12]], clusters=2)
    assert (set(found.labels), found.seen_once) == ({-5, 7, 10**12}, [10**12])


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        ([], "too short"),
        ("abab", "too short"),
        (range(1000), "of which 0 repeat"),
        ([["a"]] * 9 + [["b"]] * 9, "0 steps"),
        ([1.0, np.nan, 2.0] * 9, "NaN"),
        ([1, pd.NA] * 9, "missing"),
        (["a", ["b"]] * 9, "hashable"),
        ([["b"], "a"] * 9, "mixture"),
        ({1, 2}, "not a sequence"),
    ],
)
def test_a_sequence_that_cannot_be_clustered(sequence, message):
    with pytest.raises(ValueError, match=message):
        markov.cluster(sequence, clusters=2)


def test_the_criteria_of_a_short_sequence():
    found = markov.select_order("001011010011", max_order=2, common_window=False)
    np.testing.assert_allclose(found.deviances, [16.6355, 14.3683, 9.36426], rtol=1e-5)
    np.testing.assert_allclose(found.criteria, [20.120439, 21.164077, 22.574603], atol=1e-6)
    for criterion, each in ("aic", 2), ("bic", np.log(10)):
        common = markov.select_order("001011010011", max_order=2, criterion=criterion)
        np.testing.assert_allclose(common.criteria - common.deviances, each * np.array([1, 2, 4]))


def test_no_history_crosses_two_sequences():
    found = markov.select_order([list("abab"), list("baba"), list("bab")], max_order=1)
    assert (found.scored.tolist(), found.deviances[1]) == ([8, 8], pytest.approx(0))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_the_order_of_random_chains_is_found(order):
    found = 0
    for seed in range(100):
        q = np.random.default_rng(seed).dirichlet([3] * 3, 3**order)
        path = markov.simulate(jax.random.key(seed), markov.block_chain(q, states=3), steps=4999)
        found += markov.select_order(path).order == order
    assert found >= 97  # now and then the rows of q are nearly equal


def test_a_common_window_overfits_less():
    bits = np.random.default_rng(0).integers(2, size=(4000, 200))
    for common, share in (True, 0.012), (False, 0.026):
        overfit = np.mean([markov.select_order(b, common_window=common).order > 0 for b in bits])
        assert overfit == pytest.approx(share, abs=0.007)


@pytest.mark.parametrize(
    ("clusters", "length", "published"),
    [
        (5, 1.64e5, [432650, 431502, 431263, 435228, 458512]),
        (15, 1.93e5, [960630, 626540, 571490, 1121900, 9789270]),
        (3, 4900, [9853, 9860, 9940, 10253, 11162]),
    ],
)
def test_the_published_criteria_leave_a_falling_deviance(clusters, length, published):
    deviances = published - markov.order_penalty(clusters ** np.arange(5) * (clusters - 1), length)
    assert (np.diff(deviances, append=0) < 0).all()
    if clusters == 3:
        np.testing.assert_allclose(deviances, [9834, 9803, 9769, 9740, 9624], atol=1)


def test_a_perturbation_misleads_the_order_only_when_strong():
    chain = markov.block_chain([[0.54, 0.46], [0.46, 0.54]], states=20)
    weak, strong = (markov.order_errors(KEY, chain, steps=4999, strength=s) for s in (0.01, 0.7))
    assert max(weak) <= 0.1 < 0.5 < min(strong)


@pytest.mark.skipif(not HUMAN_DNA.exists(), reason="needs Debian's emboss-test")
def test_human_dna_has_memory_in_its_clusters_but_not_in_its_codons():
    entry = HUMAN_DNA.read_text().split("ID   BA000025")[1].split("\nSQ ")[1].split("\n", 1)[1]
    codons = re.findall("...", re.sub("[^a-z]", "", entry)[:492_000])
    raw = markov.select_order(codons, max_order=1, common_window=False)
    np.testing.assert_allclose(raw.criteria, [1336221, 1338848], atol=1)
    assert markov.select_order(markov.cluster(codons, 5, robust=False).paths).order == 2


@pytest.mark.parametrize("offset", [0, -3, 10**12, 2**70])
def test_a_list_of_integers_of_any_size(offset):
    path = [offset + 2 * state for state in [0, 2, 1, 3, 0, 3, 1, 2] * 3]
    assert markov.cluster(path, 2).labels == {offset + 2 * state: state // 2 for state in range(4)}


def test_more_clusters_than_the_rank_merge_none():
    q, truth = np.array([[9, 1, 2], [1, 7, 3], [2, 2, 8]]), np.repeat(range(3), 2)
    labels = markov.spectral_labels(q[truth][:, truth], clusters=4)
    assert len(set(labels[::2])) == 3


def test_a_long_path_is_counted_as_by_hand():
    path, expected = np.random.default_rng(0).integers(700, size=700_000), np.zeros((700, 700), int)
    np.add.at(expected, (path[:-1], path[1:]), 1)
    counts = markov.count_transitions(path)
    assert (counts.toarray() == expected).all()
    assert counts.nnz == np.count_nonzero(expected)
    assert counts.has_canonical_format
    found = markov.cluster(path, 2)
    assert (found.counts != counts).nnz == 0
    assert (found.paths[0] == found.chain.labels[path]).all()
    chain = markov.fit_chain(expected, found.chain.labels)
    assert np.allclose(found.chain.transitions, chain.transitions)


@pytest.mark.parametrize("seed", range(6))
def test_the_rough_singular_coordinates_are_near_numpys(seed):
    random = np.random.default_rng(seed)
    size, rank = random.integers(4, 200), random.integers(1, 5)
    left, right = (np.linalg.qr(random.normal(size=(size, size)))[0] for _ in range(2))
    # With a repeated value, and for some seeds no more than are asked for.
    values = np.concatenate([[3.0, 2, 2, 1][:rank], seed % 2 * random.uniform(0, 0.5, size - rank)])
    matrix = left * values @ right.T
    found = singular_coordinates(matrix.dot, matrix.T.dot, np.ones(size), int(rank))
    for ours, exact in zip(np.hsplit(found, 2), (left * values, right * values), strict=True):
        gram = exact[:, :rank] @ exact[:, :rank].T
        assert np.linalg.norm(ours @ ours.T - gram) < 0.1 * np.linalg.norm(gram)
