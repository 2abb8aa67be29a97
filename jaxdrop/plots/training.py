"""Runs of SGD beside what the flow and the noise floor predict."""

import numpy as np
from matplotlib.axes import Axes

from jaxdrop.dynamics.sgd import Training
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.plots.axes import given_or_new, logarithmic
from jaxdrop.training.time_to import TimeTo


def plot_training(
    runs: Training, flow: Trajectory, time: TimeTo, step_size: float, ax: Axes | None = None
) -> Axes:
    """The excess risk against the step. `runs` are stacked, and they and `flow` observed `risk`."""
    if runs.observed is None or flow.observed is None:
        raise ValueError("the runs and the flow must be made with observe=jd.risk")
    ax, final = given_or_new(ax), float(time.final_risk)
    steps, risks = (np.atleast_2d(x).T for x in (runs.times / step_size, runs.observed))
    logarithmic(ax, "y")
    lines = ax.plot(steps, risks - final, color="C0", alpha=0.4, linewidth=1)
    lines[0].set_label(f"SGD, step {step_size:.2g}")
    floor = 0.0 if time.floor is None else np.nan_to_num(float(time.floor))
    predicted = np.asarray(flow.observed) - final + floor
    ax.plot(np.asarray(flow.times) / step_size, predicted, color="0.15", label="predicted")
    if time.ok and time.value <= flow.times[-1]:
        ax.axvline(float(time.value) / step_size, color="C1", ls="--", label="predicted to be done")
    ax.set(xlabel="step", ylabel="risk above its limit")
    ax.legend(frameon=False)
    return ax
