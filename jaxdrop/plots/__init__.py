"""Plots that take and return Matplotlib axes."""

from jaxdrop.plots.convergence import plot_convergence
from jaxdrop.plots.spectrum import plot_spectrum
from jaxdrop.plots.sweeps import plot_rate_against_keep_prob, plot_rate_against_width

__all__ = [
    "plot_convergence",
    "plot_rate_against_keep_prob",
    "plot_rate_against_width",
    "plot_spectrum",
]
