"""The axes that a plot draws on."""

__lazy_modules__ = ["matplotlib"]

import math
from typing import Any

from matplotlib import pyplot, ticker
from matplotlib.axes import Axes


def given_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax

    return pyplot.subplots(layout="constrained")[1]


class _RoundValues(ticker.LogLocator):
    """Powers of ten; on a shorter axis also 2 and 5 times those, or even steps."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        low, high = sorted((vmin, vmax))
        decades = math.log10(high / low) if low > 0 else math.inf
        if decades < 0.8:
            return ticker.MaxNLocator(5).tick_values(low, high)
        self.set_params(subs=(1, 2, 5) if decades < 2.2 else (1,))
        return super().tick_values(vmin, vmax)


class _ShortLabels(ticker.LogFormatterSciNotation):
    """Decimals if all of them are short. Otherwise Matplotlib's powers of ten."""

    def format_ticks(self, values: Any) -> list[str]:
        low, high = sorted(self.axis.get_view_interval()) if self.axis else (0, 0)
        plain = high < 10 * low or (low > 2e-4 and high < 5e4)
        return [f"{x:g}" for x in values] if plain else super().format_ticks(list(values))


def logarithmic(ax: Axes, which: str) -> None:
    """Make these axes, `"x"`, `"y"` or `"xy"`, logarithmic, with a few round labels."""
    for name in which:
        ax.set(**{f"{name}scale": "log"})
        axis = getattr(ax, f"{name}axis")
        axis.set_major_locator(_RoundValues())
        axis.set_major_formatter(_ShortLabels(minor_thresholds=(math.inf, math.inf)))
        axis.set_minor_formatter(ticker.NullFormatter())
