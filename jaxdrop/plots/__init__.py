"""Plots that take and return Matplotlib axes."""

from jaxdrop.plots.approximation import plot_realisations
from jaxdrop.plots.axes import logarithmic
from jaxdrop.plots.clustering import (
    plot_concentration_traces,
    plot_fit_spectra,
    plot_landscape,
    plot_score_traces,
    plot_sorted_matrix,
)
from jaxdrop.plots.convergence import plot_convergence
from jaxdrop.plots.diagnostics import plot_feature_curves, plot_gradient_noise, plot_spectrum_trace
from jaxdrop.plots.spectrum import plot_spectrum
from jaxdrop.plots.sweeps import (
    plot_rate_against_depth,
    plot_rate_against_keep_prob,
    plot_rate_against_weight_decay,
    plot_rate_against_width,
)
from jaxdrop.plots.training import plot_training

__all__ = [
    "logarithmic",
    "plot_concentration_traces",
    "plot_convergence",
    "plot_feature_curves",
    "plot_fit_spectra",
    "plot_gradient_noise",
    "plot_landscape",
    "plot_rate_against_depth",
    "plot_rate_against_keep_prob",
    "plot_rate_against_weight_decay",
    "plot_rate_against_width",
    "plot_realisations",
    "plot_score_traces",
    "plot_sorted_matrix",
    "plot_spectrum",
    "plot_spectrum_trace",
    "plot_training",
]
