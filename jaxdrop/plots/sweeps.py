"""A sweep's rates against one of its settings."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxdrop.plots.axes import given_or_new, logarithmic
from jaxdrop.rates.runs import setting_names

_RATES = "eigenvalue", "simulated", "descent"
_MARKERS = {"simulated": "o", "descent": "x"}


def _label(names: list[str], values: Any) -> str:
    def named(name: str, value: Any) -> str:
        return (
            value
            if isinstance(value, str)
            else f"{name.replace('keep_prob', 'p').replace('_', ' ')} {value:g}"
        )

    return ", ".join(map(named, names, values))


def _plot_rate(table: Any, along: str, ax: Axes | None) -> Axes:
    ax, rates = given_or_new(ax), [rate for rate in _RATES if rate in table]
    if not rates or table.empty:
        raise ValueError(f"the table has no rates to plot: it needs rows, and one of {_RATES}")
    if along not in table:
        raise ValueError(f"this sweep has no column {along!r}; give it several values of that")
    varied = [
        n for n in setting_names(table) if n not in (along, "seed") and table[n].nunique() > 1
    ]
    groups = list(table.groupby(varied)) if varied else [((), table)]
    colours = matplotlib.colormaps["viridis"](np.linspace(0.1, 0.9, len(groups)))
    handles = []
    for (values, rows), colour in zip(groups, colours, strict=True):
        # A log axis has no place for a rate of zero, or for a slope measured near a saddle.
        by_setting = rows[[*rates, "explicit"]].where(lambda x: x > 0).groupby(rows[along])
        middle, low, high = by_setting.median(), by_setting.min(), by_setting.max()
        ax.fill_between(low.index, low[rates[0]], high[rates[0]], color=colour, alpha=0.2, lw=0)
        handles += ax.plot(middle[rates[0]], ".-", color=colour, label=_label(varied, values))
        ax.plot(middle["explicit"], "--", color=colour, linewidth=1)
        for rate in rates[1:]:
            ax.plot(middle[rate], _MARKERS[rate], color=colour, fillstyle="none")
    key = [Line2D([], [], color="0.3", marker=".", label=f"{rates[0]}: median and range")]
    for rate in rates[1:]:
        key.append(
            Line2D([], [], color="0.3", marker=_MARKERS[rate], ls="", mfc="none", label=rate)
        )
    if table["explicit"].notna().any():
        key.append(Line2D([], [], color="0.3", linestyle="--", linewidth=1, label="explicit term"))
    beside: dict[str, Any] = (
        {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(groups) > 3 else {}
    )
    ax.legend(handles=key + handles * bool(varied), frameon=False, fontsize="small", **beside)
    masks = {True: " (rescaled masks)", False: " (0/1 masks)"}[bool(table["rescale"].iloc[0])]
    logarithmic(ax, "y")
    ax.set_ylabel("rate" + masks * ("rescale" not in varied))
    return ax


def plot_rate_against_width(table: Any, ax: Axes | None = None) -> Axes:
    """A sweep's table, with a line for each combination of its other settings, over its seeds."""
    ax, widths = _plot_rate(table, "width", ax), sorted(set(table["width"]))
    logarithmic(ax, "x")
    ax.set_xlabel("width")
    if len(widths) <= 10:
        ax.set_xticks(widths, map(str, widths))
        ax.set_xticks([], minor=True)
    return ax


def plot_rate_against_keep_prob(table: Any, ax: Axes | None = None) -> Axes:
    """As `plot_rate_against_width`."""
    ax = _plot_rate(table, "keep_prob", ax)
    ax.set_xlabel("keep probability")
    return ax


def plot_rate_against_depth(table: Any, ax: Axes | None = None) -> Axes:
    """As `plot_rate_against_width`."""
    ax = _plot_rate(table, "depth", ax)
    ax.set(xlabel="depth", xticks=sorted(set(table["depth"])))
    return ax


def plot_rate_against_weight_decay(table: Any, ax: Axes | None = None) -> Axes:
    """As `plot_rate_against_width`. The axis is logarithmic, but has room for no decay."""
    ax = _plot_rate(table, "weight_decay", ax)
    decays = sorted(set(table["weight_decay"]))
    ax.set_xscale("symlog", linthresh=next((decay for decay in decays if decay > 0), 1))
    ax.set_xticks(decays, [f"{decay:g}" for decay in decays])
    ax.set_xlabel("weight decay")
    return ax
