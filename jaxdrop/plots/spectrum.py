"""The normal spectrum as a staircase."""

import numpy as np
from matplotlib.axes import Axes

from jaxdrop.plots.axes import given_or_new, logarithmic
from jaxdrop.problems.results import Part, Spectrum


def plot_spectrum(spectrum: Spectrum, ax: Axes | None = None) -> Axes:
    """Each eigenvalue against its rank, coloured by its `Part`. A repeated one is a tread."""
    ax = given_or_new(ax)
    counts, values, parts = map(
        np.asarray, (spectrum.multiplicities, spectrum.values, spectrum.parts)
    )
    last = np.cumsum(counts)
    for part in Part:
        if (own := (parts == part) & (counts > 0)).any():
            first, colour = (last - counts + 1)[own], f"C{part.value}"
            ax.hlines(values[own], first, last[own], colour, linewidth=3)
            ax.plot(first, values[own], ".", color=colour, label=part.name.lower())
    ax.axhline(values[0], color="0.4", linestyle=":", label=f"rate {values[0]:.4g}")
    logarithmic(ax, "xy")
    ax.set_ylabel("eigenvalue")
    ax.set_xlabel(f"rank, after {int(spectrum.zeros):,} zeros")
    ax.legend(frameon=False)
    return ax
