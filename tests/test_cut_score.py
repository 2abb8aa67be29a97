import itertools

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from scipy.special import betainc, gammaln, logsumexp

from jaxdrop.clustering import cut
from jaxdrop.clustering.cut.model import log_rising

CLUB = dict(nx.karate_club_graph().nodes(data="club"))
KARATE = cut.as_graph(nx.karate_club_graph(), weight=None)
TRIANGLES = nx.barbell_graph(3, 0)
MULTIGRAPH = np.array([[2, 2, 0, 1], [2, 0, 1, 0], [0, 1, 4, 1], [1, 0, 1, 0]])
TABLE = [
    ([3, 5, 4], [0.5, 0.7], -0.244309317827),
    ([2.5, 4.2, 3.1], [0.8, 1.3], -0.769583164394),
    ([0.01, 0.01, 0.01], [10, 10], -1.121634804057),
    ([2, 3, 4, 5], [0.5, 1, 1.5], -0.429590241754),
    ([1000, 500, 500], [7 / 6, 7 / 6], -180.936475187),
]


def labellings(nodes, groups):
    rows = itertools.product(range(groups), repeat=nodes)
    return np.array([row for row in rows if len(set(row)) == groups])


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (CLUB, {"constrained": False}, -243.59201969),
        (CLUB, {}, -242.49340742),
        (CLUB, {"density_ratio": 0.1}, -245.40153482),
        (np.isin(range(34), [0, 1, 2, 32, 33]), {"constrained": False}, -252.68917807),
        (np.isin(range(34), [0, 1, 2, 32, 33]), {}, -292.05721214),
    ],
)
def test_karate_scores(labels, options, expected):
    model = cut.Model(concentration=1, **options)
    assert cut.score(KARATE, labels, model) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [0, 1, 2, 2]])
def test_the_score_is_the_mean_likelihood_over_the_prior(labels):
    random, labels, draws = np.random.default_rng(0), np.array(labels), 400_000
    groups = labels.max() + 1
    ratios = np.linspace(0.7, 1, groups)
    etas = random.gamma([2] + [3] * groups, [1 / 2.5] + [1 / 2] * groups, (draws, groups + 1))
    t = random.gamma(1.5, size=(draws, 4))
    same = labels[:, None] == labels
    t *= same.sum(axis=0) / (t @ same)
    logs = -4 * np.log(groups)
    for i, j in zip(*np.triu_indices(4), strict=True):
        mean, share = t[:, i] * t[:, j] * etas[:, (1 + labels[i]) * same[i, j]], 1 + (i == j)
        logs += scipy.stats.poisson.logpmf(MULTIGRAPH[i, j] // share, mean / share)
    met = (etas[:, :1] <= ratios * etas[:, 1:]).all(axis=1)
    prior = {"shape": 3, "rate": 2, "shape_between": 2, "rate_between": 2.5}
    for constrained, kept in (False, logs), (True, logs[met]):
        model = cut.Model(concentration=1.5, density_ratio=ratios, constrained=constrained, **prior)
        expected = logsumexp(kept) - np.log(len(kept))
        assert cut.score(MULTIGRAPH, labels, model) == pytest.approx(expected, abs=0.015)


def test_the_posterior_of_two_triangles():
    rows = labellings(6, 2)
    split = (rows == rows[:, :1]) @ [1, 1, 1, -1, -1, -1] == 3
    for constrained, share in (False, 0.005870), (True, 0.490142):
        scores = cut.score(TRIANGLES, rows, cut.Model(concentration=1, constrained=constrained))
        assert np.exp(scores[split] - logsumexp(scores)).sum() == pytest.approx(share, abs=1e-6)
    assert logsumexp(scores) == pytest.approx(-28.02964068, abs=1e-8)


def test_log_rising_keeps_its_digits():
    start, count = np.meshgrid(np.logspace(-8, 18, 40), [1.0, 2, 17, 1e4, 1e9])
    moderate = start < 1e3
    expected = gammaln(start + count) - gammaln(start)
    np.testing.assert_allclose(log_rising(start, count)[moderate], expected[moderate], 1e-11, 1e-12)
    sums = [np.log(start[0] + np.arange(n)[:, None]).sum(axis=0) for n in (1, 2, 17, 10**4)]
    np.testing.assert_allclose(log_rising(start, count)[:4], sums, 1e-12, 1e-12)
    assert log_rising(np.array(3.0), np.array(0.0)) == 0


@pytest.mark.parametrize(("shapes", "ratios", "expected"), TABLE)
def test_the_constraints_probability_three_ways(shapes, ratios, expected):
    ways = [cut.log_constraint_probability, cut.shift_series]
    ways += [cut.negative_multinomial] * all(shape % 1 == 0 for shape in shapes[1:])
    for way in ways:
        assert way(shapes, ratios) == pytest.approx(expected, rel=1e-11)
    assert (
        cut.shift_series(shapes, ratios, terms=2)
        < cut.shift_series(shapes, ratios, terms=3)
        < expected
    )


def test_the_quadrature_on_random_cases():
    random = np.random.default_rng(0)
    for groups in 2, 3, 4:
        shapes = 10 ** random.uniform(-6, 3, (25, groups + 1))
        shapes[:, 1:] = np.ceil(shapes[:, 1:])
        ratios = 10 ** random.uniform(-3, 3, (25, groups))
        exact = [cut.negative_multinomial(*case) for case in zip(shapes, ratios, strict=True)]
        np.testing.assert_allclose(
            cut.log_constraint_probability(shapes, ratios), exact, 1e-10, 1e-10
        )


def test_the_quadrature_with_a_constraint_that_always_holds():
    """Then the other one decides, by the beta law; the shapes run from 1e-6 to 1e5."""
    from jaxdrop.clustering.cut.constraint import _quadrature

    random = np.random.default_rng(1)
    first, second = 10 ** np.hstack(
        [random.uniform(-2, 5, (2, 200)), random.uniform(-6, -2, (2, 100))]
    )
    ratios = (
        second / first * np.exp(random.normal(size=300) * np.minimum(first, second).clip(1) ** -0.5)
    )
    shapes = np.column_stack([first, second, np.full(300, 1e5)])
    found = _quadrature(shapes, np.column_stack([ratios, np.full(300, 1e-9)]))
    np.testing.assert_allclose(found, np.log(betainc(first, second, 1 / (1 + ratios))), 1e-9, 1e-9)


@pytest.mark.parametrize("shape", [1e-4, 0.01, 3, 1e5])
@pytest.mark.parametrize("groups", [1, 2, 7])
def test_equal_variables_are_equally_likely_to_be_least(shape, groups):
    found = cut.log_constraint_probability([shape] * (groups + 1), [1] * groups)
    assert found == pytest.approx(-np.log(groups + 1), abs=1e-9)


@pytest.mark.parametrize(("inner", "expected"), [(100, -200.108387), (250, -1.201170), (400, 0)])
def test_the_published_figure(inner, expected):
    shapes = [1000 - 2 * inner + 1e-6, inner + 0.01, inner + 0.01]
    found = cut.log_constraint_probability(shapes, [1250.01 / 2500.01] * 2)
    assert found == pytest.approx(expected, abs=1e-6)


def test_the_shortcuts_err_as_known():
    large, small = ([1e4, 11667, 11667], [7 / 6] * 2), ([30, 55, 55], [3, 3])
    assert cut.large_scale_shortcut(*large) == pytest.approx(-1.386, abs=0.005)
    assert cut.log_constraint_probability(*large) == pytest.approx(-1.074, abs=0.03)
    assert cut.large_scale_shortcut(*TABLE[-1][:2]) == pytest.approx(-495, abs=1)
    assert np.exp(cut.large_scale_shortcut(*small)) == pytest.approx(0.043, abs=0.001)
    assert np.exp(cut.log_constraint_probability(*small)) == pytest.approx(0.0061, abs=1e-4)
    rounded = cut.log_constraint_probability([2.5, 5, 4], [0.8 * 5 / 4.2, 1.3 * 4 / 3.1])
    assert cut.large_scale_shortcut(*TABLE[1][:2]) == pytest.approx(rounded)


@pytest.mark.parametrize(
    "options",
    [{}, {"constrained": False}, {"density_ratio": [0.1, 0.3, 1]}, {"shape_between": 9, "rate": 4}],
)
def test_polishing_ends_where_no_move_gains(options):
    random, model = np.random.default_rng(0), cut.Model(concentration=2, **options)
    half = random.poisson(0.25, (14, 14))
    for start in random.permuted(np.tile(np.arange(14) % 3, (4, 1)), axis=1):
        labels = cut.polish(half + half.T, start, model)
        moves = [np.where(np.arange(14) == i, c, labels) for i in range(14) for c in range(3)]
        rivals = cut.score(half + half.T, [start, *(z for z in moves if len(set(z)) == 3)], model)
        assert set(labels) == {0, 1, 2}
        assert cut.score(half + half.T, labels, model) >= rivals.max() - 1e-9


def test_every_form_of_a_graph_is_the_same_graph():
    named = nx.MultiGraph([("a", "a"), ("a", "b"), ("a", "b"), ("b", "c"), ("a", "d"), ("c", "d")])
    named.add_edge("c", "c", weight=2)
    for form in named, scipy.sparse.coo_matrix(MULTIGRAPH), MULTIGRAPH.tolist(), 1.0 * MULTIGRAPH:
        np.testing.assert_array_equal(cut.as_graph(form).adjacency.toarray(), MULTIGRAPH)
    assert cut.as_graph(named).nodes == list("abcd")


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (nx.DiGraph([(0, 1), (1, 0)]), "directed"),
        ([[0, 1], [0, 0]], r"directed.*\(0, 1\)"),
        ([[0, -1], [-1, 0]], "negative"),
        ([[0, 0.5], [0.5, 0]], "whole number"),
        ([[0, np.nan], [np.nan, 0]], "not finite"),
        ([[1, 1], [1, 0]], "twice the number of loops"),
        (np.zeros((3, 3)), "has 0"),
        (np.ones((2, 3)), "square"),
        (nx.Graph(), "no nodes"),
        (nx.Graph([(0, 1, {"weight": "heavy"})]), "must be a number"),
        (scipy.sparse.coo_array((10**9, 10**9)), "limited"),
    ],
)
def test_a_bad_graph_names_its_cause(graph, message):
    with pytest.raises(ValueError, match=message):
        cut.as_graph(graph)


def test_the_classical_objectives_are_networkxs():
    graph = nx.karate_club_graph()
    labels = np.random.default_rng(0).integers(3, size=34)
    parts = [set(np.flatnonzero(labels == c).tolist()) for c in range(3)]
    cuts = np.array([nx.cut_size(graph, part, weight="weight") for part in parts])
    volumes = [nx.volume(graph, part, weight="weight") for part in parts]
    assert cut.modularity(graph, labels) == pytest.approx(nx.community.modularity(graph, parts))
    assert cut.ratio_cut(graph, labels) == pytest.approx((cuts / np.bincount(labels)).sum() / 2)
    assert cut.normalised_cut(graph, labels) == pytest.approx((cuts / volumes).sum() / 2)


@pytest.mark.parametrize(
    ("method", "information", "modularity"),
    [("ratio", 0.415, 0.236), ("normalised", 0.732, 0.356), ("modularity", 0.837, 0.371)],
)
def test_the_published_spectral_cuts_of_karate(method, information, modularity):
    labels = cut.spectral_cut(KARATE, method=method)
    found = cut.normalised_mutual_information(labels, list(CLUB.values()))
    assert found == pytest.approx(information, abs=0.005)
    assert cut.modularity(KARATE, labels) == pytest.approx(modularity, abs=0.005)


@pytest.mark.parametrize(("method", "groups"), [("ratio", 3), ("normalised", 3), ("modularity", 2)])
@pytest.mark.parametrize("between", [0, 0.004])
def test_sparse_solvers_find_planted_groups_beside_an_isolated_node(method, groups, between):
    graph = nx.planted_partition_graph(groups, 300, 0.1, between, seed=0)
    graph.add_node("alone")
    labels = cut.spectral_cut(graph, groups, method=method)
    np.testing.assert_array_equal(labels, [*np.arange(300 * groups) // 300, 0])


@pytest.mark.parametrize("options", [{}, {"density_ratio": 0.5}])
def test_polishing_many_groups_ends_where_no_move_gains(options):
    random, model = np.random.default_rng(0), cut.Model(concentration=2, **options)
    half = random.poisson(0.12, (48, 48))
    labels = cut.polish(half + half.T, np.arange(48) % 12, model)
    moves = [np.where(np.arange(48) == i, c, labels) for i in range(48) for c in range(12)]
    others = cut.score(half + half.T, [z for z in moves if len(set(z)) == 12], model)
    assert cut.score(half + half.T, labels, model) >= others.max() - 1e-7


def test_the_trapezoid_rule_agrees_with_the_panels_where_it_is_sound():
    from jaxdrop.clustering.cut.constraint import _quadrature, trapezoid

    random = np.random.default_rng(0)
    shapes = np.column_stack(
        [10 ** random.uniform(0, 4, 200), 10 ** random.uniform(-2, 3, (200, 9))]
    )
    ratios = shapes[:, 1:] / shapes[:, :1] * 10 ** random.uniform(-1, 0.5, (200, 9))
    rule = trapezoid(shapes, ratios)
    assert rule.sound.mean() > 0.5
    expected = _quadrature(shapes, ratios)[rule.sound]
    np.testing.assert_allclose(rule.value[rule.sound], expected, atol=1e-8, rtol=1e-11)
