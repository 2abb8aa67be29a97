"""Rates of a linear network over a grid of settings, on all devices, saved as they come."""

from jaxdrop.sweeps.folder import load_sweep
from jaxdrop.sweeps.grid import DescentProtocol
from jaxdrop.sweeps.laws import LawFit, fit_keep_prob_law, fit_width_law
from jaxdrop.sweeps.runner import sweep

__all__ = [
    "DescentProtocol",
    "LawFit",
    "fit_keep_prob_law",
    "fit_width_law",
    "load_sweep",
    "sweep",
]
