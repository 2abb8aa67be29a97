"""The axes that a plot draws on."""

from matplotlib.axes import Axes


def given_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # picks a backend, which a caller with axes may not want

    return pyplot.subplots(layout="constrained")[1]
