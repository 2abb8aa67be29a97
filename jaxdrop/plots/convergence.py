"""A run's gradient norm beside the slope that the eigenvalue predicts."""

import numpy as np
from matplotlib.axes import Axes

from jaxdrop.plots.axes import given_or_new, logarithmic
from jaxdrop.rates.verification import Verification


def plot_convergence(verification: Verification, ax: Axes | None = None) -> Axes:
    """Draw the flow of a `verify` result on `ax`, or on a new pyplot figure."""
    ax = given_or_new(ax)
    times, norms = np.asarray(verification.run.times), np.asarray(verification.run.gradient_norms)
    logarithmic(ax, "y")
    ax.plot(times, norms, color="0.15", linewidth=2, label="gradient flow")
    # Both slopes are drawn through the last record above the rounding, where they hold.
    noise = float(verification.run.gradient_noise)
    bumps = norms[1:][(np.diff(norms) > 0) & (norms[1:] < 1e4 * noise)]
    above = np.flatnonzero(norms > max(100 * noise, 30 * bumps.max(initial=0)))
    last = above[-1] if len(above) else -1
    span = np.linspace(0, times[last], 12)
    for name, rate, style in (
        ("eigenvalue", verification.eigenvalue, "C0--"),
        ("simulated", verification.simulated, "C1o"),
    ):
        line = norms[last] * np.exp(float(rate) * (times[last] - span))
        ax.plot(span, line, style, fillstyle="none", label=f"{name} rate {rate:.5g}")
    ax.set(xlabel="time", ylabel="gradient norm")
    ax.legend(frameon=False)
    return ax
