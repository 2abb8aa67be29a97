"""The sweep itself."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxdrop.numerics.checks import as_count
from jaxdrop.rates.runs import FilterName, Inputs, Task, run_of
from jaxdrop.rates.verification import DEFAULT_TOLERANCE
from jaxdrop.sweeps import folder
from jaxdrop.sweeps.grid import DescentProtocol, Grid, Measure
from jaxdrop.sweeps.jobs import measure
from jaxdrop.sweeps.scheduler import Scheduler, from_first_process

# A CPU gains nothing from a batch, whose lanes all take as many stages as the stiffest.
_ACCELERATOR_LANES = 64
# The table is saved after every row, unless that would take over this share of the time.
_SAVING_SHARE = 0.05


def run_grid(
    given: Any,
    grid: Grid,
    *,
    out: Path | None,
    lanes: int | None,
    progress: Callable[[str], None] | None,
    data: str | None = None,
) -> pd.DataFrame:
    """`given` is a `Task`, or the target of the shallow problem."""
    runs = grid.runs()
    whitening, moments = given if isinstance(given, Task) else (None, None)
    target = whitening and whitening.target if isinstance(given, Task) else given
    if moments is None:
        identity = np.asarray(target := runs[0][0].problem(target).target)
    else:
        identity = folder.in_own_units(np.asarray(moments.compressed))
        runs[-1][0].sizes(moments, grid.depths[-1])  # the largest, refused before any is run
    if lanes is None:
        share = -(-len(runs) // (len(grid.widths) * len(grid.models()) * jax.device_count()))
        lanes = 1 if jax.default_backend() == "cpu" else min(share, _ACCELERATOR_LANES)
    scheduler = Scheduler(as_count("lanes", lanes))
    rows: list[folder.Row] = []
    record = folder.describe(grid, identity, data)
    saved, due, report = 0, 0.0, progress or (lambda text: None)

    def claim(out: Path) -> tuple[list[folder.Row], Any]:
        held.enter_context(folder.locked(out))
        return folder.open_folder(out, grid, record)

    def save() -> None:
        nonlocal saved, due
        if out is not None and jax.process_index() == 0 and saved < len(rows):
            start = time.monotonic()
            folder.save(out, folder.as_table(rows, grid.columns(), record))
            saved, due = len(rows), start + (time.monotonic() - start) / _SAVING_SHARE

    with contextlib.ExitStack() as held:
        if out is not None:
            rows, record = from_first_process(lambda: claim(out))
        done, saved = set(map(run_of, rows)), len(rows)
        held.callback(save)
        left = (run for run in runs if run not in done)
        for (width, _), same_shape in itertools.groupby(
            left, lambda run: (run[0].width, run[1].depth)
        ):
            report(f"{len(rows):,} of {len(runs):,} runs; compiling for width {width}")
            for row in scheduler.complete(
                measure(target, moments, *run, grid) for run in same_shape
            ):
                rows.append(row)
                if time.monotonic() >= due:
                    save()
                report(f"{len(rows):,} of {len(runs):,} runs")
            save()
    return folder.as_table(rows, grid.columns(), record)


def sweep(
    target: Any,
    *,
    widths: Any,
    keep_probs: Any,
    seeds: Any = 8,
    filters: Any = FilterName.DROPOUT,
    rescale: bool = True,
    starts: Any = None,
    stds: Any = None,
    inputs: str = Inputs.WHITENED,
    bias: bool = False,
    weight_decays: Any = 0.0,
    depths: Any = 2,
    rates: Any = (Measure.EIGENVALUE, Measure.SIMULATED),
    tolerance: float = DEFAULT_TOLERANCE,
    descent: DescentProtocol | None = None,
    out: str | os.PathLike[str] | None = None,
    lanes: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> pd.DataFrame:
    """Train a linear network at every combination of settings. Each run is a row of the table.

    Each axis takes one value or several. A failed run is a row with its status. It uses all of
    JAX's devices, and after `jax.distributed.initialize` every process must make the same call.

    Args:
        target: `whiten(x, y).target`; or the samples `(x, y)`, which any other network needs.
        seeds: how many, counting from 0, or the seeds themselves.
        filters: "dropout" or "dropconnect".
        starts: "gaussian", "near" a random balanced minimizer, or "uniform" as in PyTorch. The
            default is the first for whitened inputs or with `stds`, and else the last.
        stds: the start's spread: by default 0.1, or 0.001 if near. If uniform, its range's factor.
        inputs: "whitened", "standardised" or "raw".
        bias, weight_decays, depths: of a `DeepLinear`. Its depth is its number of matrices.
        rates: among "eigenvalue", "simulated" and "descent".
        tolerance: the relative difference up to which the first two agree.
        descent: other settings for the third.
        out: a folder in which rows are saved as they finish, and from which the sweep resumes.
        lanes: how many runs each device batches: by default 1 on a CPU, and up to 64 elsewhere.
        progress: called with a line of text as the work goes on, such as `print`.

    >>> table = jd.sweep(problem.target, widths=4, keep_probs=[0.5, 0.7], seeds=2)
    >>> len(table), bool(table.agrees.all())
    (4, True)
    """
    grid = Grid.checked(
        widths=widths,
        keep_probs=keep_probs,
        seeds=seeds,
        filters=filters,
        rescale=rescale,
        starts=starts,
        stds=stds,
        rates=rates,
        tolerance=tolerance,
        descent=descent,
        inputs=inputs,
        bias=bias,
        weight_decays=weight_decays,
        depths=depths,
    )
    if isinstance(target, tuple) and len(target) == 2 and np.ndim(target[0]) == 2:
        target = Task.of(*target, grid.models(), center=False)
    elif not grid.shallow:
        raise ValueError(
            "other inputs, biases, weight decay and other depths need the samples (x, y)"
        )
    return run_grid(
        target, grid, out=None if out is None else Path(out), lanes=lanes, progress=progress
    )
