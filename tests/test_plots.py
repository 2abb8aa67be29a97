"""Plots draw the numbers that they are given, on the axes that they are given."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop import diagnostics, plots
from jaxdrop.approximation import DropoutModel
from jaxdrop.rates.runs import Run
from tests.oracles import KEY, small


@pytest.fixture
def ax():
    return Figure().subplots()


def test_the_spectrum_has_a_tread_for_each_multiplicity(ax):
    spectrum = jd.normal_spectrum(small(), jd.sample_minimizer(KEY, small()))
    assert plots.plot_spectrum(spectrum, ax) is ax
    treads = np.concatenate([lines.get_segments() for lines in ax.collections])
    drawn = np.repeat(treads[:, 0, 1], (np.diff(treads[..., 0])[:, 0] + 1).astype(int))
    assert_allclose(np.sort(drawn), spectrum.expanded())


def test_a_sweep_has_medians_bands_and_the_explicit_term(ax):
    runs = [
        Run(f, p, "dropout", True, "near", 0.1, s)
        for f in (2, 4)
        for p in (0.5, 0.7)
        for s in range(4)
    ]
    table = pd.DataFrame(runs).assign(explicit=lambda t: t.keep_prob / t.width)
    table["eigenvalue"] = table.explicit * table.seed.map({0: 0.5, 1: 0.6, 2: 0.9, 3: np.nan})
    assert plots.plot_rate_against_width(table, ax) is ax
    assert_allclose([line.get_ydata() for line in ax.lines[:2]], [[0.15, 0.075], [0.25, 0.125]])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([band.min(), band.max()], [0.5 * 0.125, 0.9 * 0.25])
    other = plots.plot_rate_against_keep_prob(table, Figure().subplots())
    assert [text.get_text() for text in other.get_legend().get_texts()][-2:] == [
        "width 2",
        "width 4",
    ]
    with pytest.raises(ValueError, match="no rates"):
        plots.plot_rate_against_width(table.drop(columns="eigenvalue"), ax)


def test_realisations(ax):
    model = DropoutModel(jnp.multiply, 3.0, jd.DropConnect(keep_prob=0.5))
    assert plots.plot_realisations(KEY, model, [1.0, 2.0], band=0.1, ax=ax) is ax
    assert {tuple(line.get_ydata()) for line in ax.lines} == {(0, 0), (6, 12), (3, 6)}


def test_diagnostics():
    trace_ax, noise_ax, curve_ax = Figure().subplots(3)
    trace = diagnostics.spectrum_trace(
        lambda w: w @ w, jnp.ones(2), step_size=0.1, steps=2, count=1
    )
    plots.plot_spectrum_trace(trace, trace_ax)
    assert_allclose([line.get_ydata()[0] for line in trace_ax.lines], [2, 20])
    noise = diagnostics.example_noise(jnp.dot, jnp.ones(1), np.array([[1.0], [5.0]]))
    assert_allclose(
        [line.get_ydata() for line in plots.plot_gradient_noise(noise, noise_ax).lines], [[9], [4]]
    )
    curve = diagnostics.feature_curve(lambda z: 2 * z, [0.0, 1.0], 0, times=[0.0, 1.0])
    assert_allclose(
        plots.plot_feature_curves([curve], curve_ax).lines[0].get_xydata(), [[0, 2], [2, 2]]
    )
