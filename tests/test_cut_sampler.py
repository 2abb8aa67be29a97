import itertools

import jax
import networkx as nx
import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure
from scipy.special import logsumexp, softmax
from skimage import graph as regions
from sklearn.metrics import mutual_info_score

import jaxdrop as jd
from jaxdrop import plots
from jaxdrop.clustering import cut
from jaxdrop.clustering.cut import gibbs
from jaxdrop.clustering.cut.constraint import log_upper_gamma
from jaxdrop.clustering.cut.truncated import TRIES, redraw_log_gamma
from tests.test_cut_score import CLUB, KARATE, MULTIGRAPH, TRIANGLES, labellings

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("optimised")


@pytest.fixture
def karate(optimised):
    return cut.partition(KEY, KARATE, spectral_starts=0)


def total_variation(samples, rows, scores):
    digits = (rows.max() + 1) ** np.arange(rows.shape[1])
    seen = np.bincount((samples.labels[:, 50:].astype(int) @ digits).ravel())
    assert seen[rows @ digits].sum() == seen.sum()  # no group is ever empty
    return np.abs(seen[rows @ digits] / seen.sum() - softmax(scores)).sum() / 2


@pytest.mark.parametrize(
    ("shape", "low", "high"),
    [
        (0.01, -np.inf, np.inf),
        (0.01, -3, np.inf),
        (0.01, -np.inf, -50),
        (3, 0.5, 1.5),
        (1e4, 9.2, np.inf),
        (50, 8, np.inf),
        (50, -np.inf, 1),
    ],
)
def test_truncated_gamma_draws_follow_their_law(shape, low, high):
    uniforms = np.random.default_rng(0).random((20_000, 2, TRIES))
    others = (np.full(20_000, x, float) for x in (np.nan, shape, 0, low, high))
    draws = np.asarray(jax.jit(jax.vmap(redraw_log_gamma))(uniforms, *others))
    assert np.isnan(draws).mean() < 0.02
    points = np.r_[low, high, draws[~np.isnan(draws)]]
    if low == -np.inf and high < np.inf:  # each tail keeps its own digits
        logs = scipy.stats.gamma.logcdf(np.exp(points[1:]), shape)
        shares = np.exp(logs[1:] - logs[0])
    else:
        tails = log_upper_gamma(float(shape), points)
        shares = np.expm1(tails[2:] - tails[0]) / np.expm1(tails[1] - tails[0])
    assert scipy.stats.kstest(shares, "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        # A shape of 1 keeps the density of a group without links from trapping a chain for long.
        {"constrained": False, "shape": 1, "rate": 1},
        {"density_ratio": [0.2, 0.6], "shape": 1, "rate": 1},
    ],
)
def test_the_sampler_matches_the_enumerated_posterior(options):
    model, rows = cut.Model(concentration=1, **options), labellings(6, 2)
    samples = cut.sample(KEY, TRIANGLES, model=model, sweeps=2000)
    assert total_variation(samples, rows, cut.score(TRIANGLES, rows, model)) < 0.01
    last = samples.scores(np.s_[:, -1])
    np.testing.assert_allclose(last, cut.score(TRIANGLES, samples.labels[:, -1], model), atol=1e-9)


def test_the_sampler_with_three_groups_loops_a_hub_and_everything_inferred(monkeypatch):
    monkeypatch.setattr(gibbs, "_ROW_OVERHEAD", -1.9)  # rows of two, so that nodes take several
    graph, rows = np.pad(MULTIGRAPH, (0, 1)), labellings(5, 3)
    assert len(gibbs.Rows.of(cut.as_graph(graph)).node) > 5
    prior = {"shape": 1.5, "rate": 1}
    samples = cut.sample(KEY, graph, 3, model=cut.Model(density_ratio=None, **prior), sweeps=4000)

    # The score is a term in the concentration plus one in the ratio, so each is summed alone.
    def scores(concentration, **options):
        return cut.score(graph, rows, cut.Model(concentration=concentration, **options, **prior))

    gammas, ratios = 50 * np.exp(-np.arange(0.1, 16, 0.2)), np.arange(0.025, 1, 0.05)
    by_gamma = np.array([scores(gamma, constrained=False) for gamma in gammas])
    by_ratio = np.array([scores(1, density_ratio=b) for b in ratios]) - scores(1, constrained=False)
    joint = by_gamma[:, None] + by_ratio
    assert total_variation(samples, rows, logsumexp(joint, axis=(0, 1))) < 0.015
    law = softmax(joint).sum(axis=2)
    log_gammas = np.log(samples.concentration[:, 200:]).mean(axis=1)  # one for each chain
    error = scipy.stats.sem(log_gammas)
    assert abs(log_gammas.mean() - law.sum(axis=1) @ np.log(gammas)) < 3 * error < 0.12
    assert samples.density_ratio[:, 50:].mean() == pytest.approx(
        law.sum(axis=0) @ ratios, abs=0.005
    )
    gamma, ratio = samples.concentration[0, -1], samples.density_ratio[0, -1, 0]
    last = cut.score(
        graph, samples.labels[0, -1], cut.Model(concentration=gamma, density_ratio=ratio, **prior)
    )
    assert samples.scores((0, -1)) == pytest.approx(last, abs=1e-3)


def test_certainty_is_the_posterior_marginal():
    model, rows = cut.Model(concentration=1), labellings(6, 2)
    found = cut.partition(KEY, TRIANGLES, model=model, sweeps=2000, spectral_starts=0)
    agree = rows == np.array([0, 0, 0, 1, 1, 1])
    aligned = np.where(agree.sum(axis=1, keepdims=True) < 3, ~agree, agree)
    exact = softmax(cut.score(TRIANGLES, rows, model)) @ aligned
    assert list(found.labels.values()) == [0, 0, 0, 1, 1, 1]
    np.testing.assert_allclose(list(found.certainty.values()), exact, atol=0.02)


def test_the_published_cut_of_karate_in_every_chain(karate):
    expected = [club != "Mr. Hi" or node == 8 for node, club in CLUB.items()]
    assert list(karate.labels.values()) == expected
    assert karate.score == pytest.approx(cut.score(KARATE, karate.labels, karate.model))
    for labels in karate.polished:
        assert round(cut.normalised_mutual_information(labels, list(CLUB.values())), 3) == 0.837
        assert round(cut.modularity(KARATE, labels), 3) == 0.371


def test_the_block_model_splits_karate_by_degree_instead():
    found = cut.partition(KEY, KARATE, model=cut.Model(constrained=False), spectral_starts=0)
    assert (
        cut.normalised_mutual_information(list(found.labels.values()), list(CLUB.values())) < 5e-4
    )
    assert np.mean([cut.modularity(KARATE, labels) < -0.25 for labels in found.polished]) >= 0.95
    # The published modularity is that of a neighbouring split, which scores a little lower.
    labels = np.array(list(found.labels.values()))
    moves = [labels ^ np.isin(range(34), pair) for pair in itertools.product(range(34), repeat=2)]
    published = [z for z in moves if round(cut.modularity(KARATE, z), 3) == -0.258]
    assert 0 < found.score - cut.score(KARATE, published, found.model).max() < 0.5


def test_isolated_nodes_get_labels_and_change_nothing_without_x64(karate):
    graph = nx.Graph(nx.karate_club_graph().edges)
    graph = nx.compose(nx.empty_graph(["lost", *range(34), "alone"]), graph)
    with jax.enable_x64(False):
        found = cut.partition(KEY, graph, spectral_starts=0)
    assert found.labels == karate.labels | {"lost": 1, "alone": 1}
    assert found.certainty == karate.certainty | {"lost": 0.5, "alone": 0.5}
    assert found.isolated == ["lost", "alone"]


def test_the_sampler_is_a_kernel():
    def labels(key):
        return cut.sample(key, TRIANGLES, model=cut.Model(concentration=1), sweeps=2000).labels

    assert "callback" not in jax.jit(labels).lower(KEY).as_text()
    assert jax.eval_shape(jax.vmap(labels), jax.random.split(KEY, 3)).shape == (3, 100, 2000, 6)
    with jax.enable_x64(False), pytest.raises(jd.StatusError, match="float32"):
        jax.eval_shape(labels, KEY)


def test_a_hub_does_not_widen_every_row():
    assert gibbs.Rows.of(cut.as_graph(nx.star_graph(5000))).weights.size < 20 * 10_000


def test_an_image_splits_into_its_regions():
    y, x = np.mgrid[:60, :60]
    truth = np.where(np.hypot(x - 30, y - 30) < 20, 2, x > 30)
    noise = np.random.default_rng(0).normal(0, 0.01, (60, 60, 3))
    image = np.array([[0.8, 0.2, 0.2], [0.2, 0.7, 0.3], [0.2, 0.3, 0.8]])[truth] + noise
    graph, nodes = cut.image_graph(image, superpixels=80)
    reference = regions.rag_mean_color(image, nodes, mode="similarity", sigma=0.0625**2)
    similarities = nx.to_numpy_array(reference, range(graph.size)) + np.eye(graph.size)
    np.testing.assert_array_equal(graph.adjacency.toarray(), np.floor(100 * similarities))
    model = cut.Model(concentration=1e7, density_ratio=0.001)
    found = cut.partition(KEY, graph, 3, model=model, chains=20, sweeps=50)
    labels = np.array(list(found.labels.values()))[nodes]
    assert jd.clustering.markov.misclassification(labels.ravel(), truth.ravel()) < 0.01


def test_variation_of_information_ignores_relabelling():
    rows = np.random.default_rng(0).integers(3, size=(4, 30))
    rows[3] = (rows[0] + 1) % 3
    shared = np.array([[mutual_info_score(a, b) for a in rows] for b in rows])
    expected = np.add.outer(shared.diagonal(), shared.diagonal()) - 2 * shared
    np.testing.assert_allclose(cut.variation_of_information(rows), expected, atol=1e-12)
    assert cut.variation_of_information(rows)[0, 3] == pytest.approx(0, abs=1e-12)


def test_a_landscape_and_the_plots(karate):
    spectral = cut.perturbed_cuts(KEY, KARATE, runs=10, share=0.1)
    assert len(np.unique(spectral, axis=0)) > 1
    pool = np.vstack([karate.samples.labels[:2, :30].reshape(-1, 34), spectral])
    found = cut.landscape(KEY, pool, lambda z: cut.modularity(KARATE, z), count=40, resolution=24)
    assert 40 < len(found.values) <= 60
    assert found.values.min() <= found.grid.min() < found.grid.max() <= found.values.max()
    plane = np.linalg.norm(found.points[:, None] - found.points, axis=-1)
    assert (
        np.corrcoef(plane.ravel(), cut.variation_of_information(found.partitions).ravel())[0, 1]
        > 0.7
    )
    cells = np.abs(found.points[:, :, None] - [found.x, found.y]).argmin(axis=2)
    assert np.corrcoef(found.grid[cells[:, 1], cells[:, 0]], found.values)[0, 1] > 0.9

    def axes():
        return Figure().subplots()

    star = plots.plot_landscape(found, axes()).lines[-1].get_xydata()[0]
    np.testing.assert_array_equal(star, found.points[found.values.argmax()])
    assert plots.plot_score_traces(karate.samples, axes()).lines[0].get_ydata().max() < -230
    assert len(plots.plot_concentration_traces(karate.samples, axes()).lines) == 15
    shown = plots.plot_sorted_matrix(KARATE.adjacency, karate.labels, axes()).images[0].get_array()
    assert np.count_nonzero(shown[:16, 16:]) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 7}, r"more groups \(7\) than nodes \(6\)"),
        ({"groups": 1}, "at least 2"),
        ({"chains": 10**9}, "past the limit"),
        ({"sweeps": 0}, "sweeps must be at least 1"),
        ({"model": cut.Model(density_ratio=[1, 1, 1])}, "one number or 2"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        cut.partition(KEY, TRIANGLES, **options)


def test_progress_is_reported_and_changes_nothing(monkeypatch):
    monkeypatch.setattr("jaxdrop.clustering.cut.sampler._WORK_PER_REPORT", 4000)
    lines, options = [], {"chains": 4, "sweeps": 20}
    plain = cut.partition(KEY, KARATE, **options)
    told = cut.partition(KEY, KARATE, progress=lines.append, **options)
    assert (told.samples.labels == plain.samples.labels).all()
    assert lines[:4] == [*(f"sweep {n} of 20" for n in (0, 7, 14)), "polishing chain 1 of 4"]
