"""Plots that take and return Matplotlib axes."""

from jaxdrop.plots.convergence import plot_convergence

__all__ = ["plot_convergence"]
