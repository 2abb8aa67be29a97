"""Realisations of a random model of one input, around its target."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes

from jaxdrop.approximation import AbstractRandomModel, realisations
from jaxdrop.plots.axes import given_or_new


def plot_realisations(
    key: PRNGKeyArray,
    model: AbstractRandomModel,
    inputs: Any,
    *,
    count: int = 20,
    band: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """`count` draws over a grid of single numbers, with the target and a `band` around it."""
    draws, grid = np.asarray(realisations(key, model, inputs, count=count)), np.ravel(inputs)
    if draws.size != count * len(inputs) or len(grid) != len(inputs):
        raise ValueError("this plot needs a model with one input and one output")
    ax, target = given_or_new(ax), np.ravel(jax.vmap(model.target)(jnp.asarray(inputs, float)))
    lines = ax.plot(grid, draws.reshape(count, -1).T, color="C0", alpha=max(count**-0.5, 0.3), lw=1)
    lines[0].set_label("realisations")
    ax.plot(grid, target, color="0.1", linewidth=2, label="without masks")
    if band is not None:
        ax.fill_between(
            grid,
            target - band,
            target + band,
            color="C1",
            alpha=0.25,
            lw=0,
            label=f"within {band:g}",
        )
    ax.set(xlabel="input", ylabel="output")
    ax.legend(frameon=False)
    return ax
