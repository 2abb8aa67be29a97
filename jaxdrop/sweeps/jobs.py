"""One row of a sweep, as a job in slices."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxdrop.dynamics.descent import gradient_descent
from jaxdrop.dynamics.settings import Settings
from jaxdrop.dynamics.trajectory import Trajectory
from jaxdrop.numerics.stages import Job, Request
from jaxdrop.numerics.status import Status
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.results import Part
from jaxdrop.rates.published import explicit_rate, window_fit, window_fit_kernel
from jaxdrop.rates.runs import FILTERS, FilterName, Model, Run
from jaxdrop.rates.verification import Pieces, compare, rates_from_start
from jaxdrop.sweeps.grid import DescentProtocol, Grid, Measure

_GRADIENTS_PER_SLICE = 10_000
_DESCENT_SLICES, _RECORDS_PER_SLICE = 50, 1000


def _summary(run: Trajectory, rate: Any, simulated: Any, tolerance: Array) -> dict[str, Any]:
    row: dict[str, Any] = {"statuses": [run.status], "window_fit": window_fit_kernel(run).value}
    if rate is not None:
        row["statuses"].append(rate.status)
        row |= {"eigenvalue": rate.value, "part": rate.part}
    if simulated is not None:
        row["statuses"].append(simulated.status)
        row |= {"simulated": simulated.value, "simulated_error": simulated.error}
    if rate is not None and simulated is not None:
        both = compare(run, rate, simulated, tolerance)
        row |= {"difference": both.difference, "agrees": both.agrees}
    return row


def _flow(problem: AbstractProblem, w0: Any, key: Array, grid: Grid) -> Job:
    run, rate, simulated = yield from rates_from_start(
        jax.random.key_data(key),
        problem,
        w0,
        Settings(),
        Pieces(_GRADIENTS_PER_SLICE, lambda text: None),
        eigenvalue=Measure.EIGENVALUE in grid.rates,
        simulated=Measure.SIMULATED in grid.rates,
    )
    row = yield Request(_summary, (run, rate, simulated, np.asarray(grid.tolerance)))
    row = jax.tree.map(lambda value: value.item(), row)
    if "part" in row:
        row["part"] = Part(row["part"]).name.lower() if math.isfinite(row["eigenvalue"]) else None
    return row


def _descend(problem: AbstractProblem, w: Any, step_size: Array, steps: int) -> Trajectory:
    records = _RECORDS_PER_SLICE + 1
    return gradient_descent(problem, w, step_size=step_size, steps=steps, records=records)


def _descent(problem: AbstractProblem, w: Any, protocol: DescentProtocol) -> Job:
    steps = min(max(protocol.max_steps // _DESCENT_SLICES, _RECORDS_PER_SLICE), protocol.max_steps)
    counts, norms = [], []
    for done in range(0, protocol.max_steps, steps):
        piece = yield Request(_descend, (problem, w, np.asarray(protocol.step_size, float), steps))
        counts.append(done + np.round(piece.times / protocol.step_size))
        norms.append(piece.gradient_norms)
        w = piece.weights
        if piece.status or norms[-1].min() < protocol.tolerance:
            break
    count, norm = np.concatenate(counts), np.concatenate(norms)
    last = int(np.argmax(~(norm >= protocol.tolerance) | (count >= protocol.max_steps)))
    if piece.status or not (norm[last] < protocol.tolerance or protocol.tolerance == 0):
        status = int(piece.status) or int(Status.MAX_STEPS)
        return {"statuses": [status], "descent": math.nan, "descent_steps": int(count[last])}
    # Padded by repeats, as a flow's records are, so that one compilation serves every length.
    taken = np.minimum(np.arange(2 * _DESCENT_SLICES * (_RECORDS_PER_SLICE + 1)), last)
    times = (protocol.step_size * count[taken]).astype(norm.dtype)
    whole = dataclasses.replace(
        jax.device_put(piece),
        times=jax.device_put(times),
        gradient_norms=jax.device_put(norm[taken]),
    )
    fit = window_fit(whole, fraction=protocol.window, throw=False)
    return {
        "statuses": [int(fit.status)],
        "descent": float(fit.value),
        "descent_steps": int(count[last]),
    }


def measure(target: Any, moments: Any, run: Run, model: Model, grid: Grid) -> Job:
    """The row of this run, as a dictionary."""
    row: dict[str, Any] = run._asdict() | model._asdict()
    if model.shallow:
        # DropConnect's risk is Dropout's at the squared keep probability, so they share kernels.
        survival = run.keep_prob ** FILTERS[run.filter].masks_per_path
        run = run._replace(filter=FilterName.DROPOUT, keep_prob=survival)
    problem, w0, key = run.posed(target, moments, model)
    row["explicit"] = float(explicit_rate(problem)) if model.shallow else math.nan
    parts = [_flow(problem, w0, key, grid)] if grid.rates != [Measure.DESCENT] else []
    parts += [_descent(problem, w0, grid.descent)] if grid.descent else []
    statuses: list[int] = []
    for part in parts:
        row |= yield from part
        statuses += row.pop("statuses")
    failures = [status for status in statuses if status > Status.EXTRA_ZEROS]
    return row | {"status": Status(failures[0] if failures else max(statuses)).name.lower()}
