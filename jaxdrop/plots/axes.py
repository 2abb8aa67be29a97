"""The axes that a plot draws on."""

__lazy_modules__ = ["matplotlib"]

from matplotlib import pyplot
from matplotlib.axes import Axes


def given_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax

    return pyplot.subplots(layout="constrained")[1]
