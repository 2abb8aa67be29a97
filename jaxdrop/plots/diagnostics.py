"""Measurements along training."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from jaxdrop.diagnostics import FeatureCurve, GradientNoise, SpectrumTrace
from jaxdrop.plots.axes import given_or_new, logarithmic


def plot_spectrum_trace(trace: SpectrumTrace, ax: Axes | None = None) -> Axes:
    """Up to ten of the largest eigenvalues along a run, and the edge of stability `2/step_size`."""
    ax, values = given_or_new(ax), np.asarray(trace.values)[:, :10]
    lines = ax.plot(trace.counts, values, color="C0", linewidth=1)
    lines[0].set(linewidth=2, label="largest eigenvalues")
    edge = np.nanmedian(values[:, 0] / np.asarray(trace.edge_ratios))
    ax.axhline(edge, color="C3", linestyle="--", label="2 / step size")
    ax.set(xlabel="step", ylabel="eigenvalue")
    ax.legend(frameon=False)
    return ax


def plot_gradient_noise(noise: GradientNoise, ax: Axes | None = None) -> Axes:
    """The noise's variance in each of its directions, beside the squared gradient there."""
    ax, rank = given_or_new(ax), int(noise.rank)
    order = np.arange(1, rank + 1)
    ax.plot(order, np.asarray(noise.components[:rank]) ** 2, "C1.", label="squared gradient")
    ax.plot(order, noise.variances[:rank], "C0-", linewidth=2, label="variance of the noise")
    logarithmic(ax, "xy")
    ax.set(xlabel="direction", ylabel="squared length")
    ax.legend(frameon=False)
    return ax


def plot_feature_curves(curves: Sequence[FeatureCurve], ax: Axes | None = None) -> Axes:
    """Each curve in the plane of the first two outputs."""
    if any(curve.points.shape[1] < 2 for curve in curves):
        raise ValueError("this plot needs curves with at least two outputs")
    ax = given_or_new(ax)
    for curve in curves:
        ax.plot(*np.asarray(curve.points)[:, :2].T)
    ax.set(xlabel="first output", ylabel="second output")
    return ax
