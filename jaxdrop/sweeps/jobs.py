"""One row of a sweep, as a job in slices."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxdrop.dynamics.convergence import begin, next_piece
from jaxdrop.dynamics.descent import gradient_descent
from jaxdrop.dynamics.settings import Settings
from jaxdrop.dynamics.trajectory import DEFAULT_RECORDS, Trajectory
from jaxdrop.numerics.status import Status
from jaxdrop.problems.results import Part
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.rates.eigenvalue import sharp_rate_kernel
from jaxdrop.rates.published import explicit_rate, window_fit, window_fit_kernel
from jaxdrop.rates.runs import FILTERS, FilterName, Run
from jaxdrop.rates.simulation import rate_at_limit
from jaxdrop.rates.verification import compare
from jaxdrop.sweeps.fleet import Job, Request
from jaxdrop.sweeps.grid import DescentProtocol, Grid, Measure

_GRADIENTS_PER_SLICE = 10_000
_DESCENT_SLICES, _RECORDS_PER_SLICE = 50, 1000


def _rates(
    flow: Any, key_data: Array, tolerance: Array, reduce: Any, *measures: str
) -> dict[str, Any]:
    run = flow.trajectory()
    row: dict[str, Any] = {"statuses": [run.status], "window_fit": window_fit_kernel(run).value}
    if Measure.EIGENVALUE in measures:
        rate = sharp_rate_kernel(flow.problem, run.weights)
        row["statuses"].append(rate.status)
        row |= {"eigenvalue": rate.value, "part": rate.part}
    if Measure.SIMULATED in measures:
        simulated = rate_at_limit(jax.random.wrap_key_data(key_data), flow.problem, run, reduce)
        row["statuses"].append(simulated.status)
        row |= {"simulated": simulated.value, "simulated_error": simulated.error}
    if len(measures) == 2:
        both = compare(run, rate, simulated, tolerance)
        row |= {"difference": both.difference, "agrees": both.agrees}
    return row


def _flow(problem: ShallowLinear, w0: Any, key: Array, grid: Grid, measures: list[str]) -> Job:
    flow, finished = (yield Request(begin, (problem, w0, Settings(), DEFAULT_RECORDS, None))), False
    while not finished:
        flow, finished = yield Request(next_piece, (flow, _GRADIENTS_PER_SLICE))
    reduce = problem.limit_reduction()
    arguments = flow, jax.random.key_data(key), np.asarray(grid.tolerance), reduce, *measures
    # The simulation is as stiff as the flow was.
    row = yield Request(_rates, arguments, float(flow.run.time * flow.run.curvature))
    row = jax.tree.map(lambda value: value.item(), row)
    if "part" in row:
        row["part"] = Part(row["part"]).name.lower() if math.isfinite(row["eigenvalue"]) else None
    return row


def _descend(problem: ShallowLinear, w: Any, step_size: Array, steps: int) -> Trajectory:
    records = _RECORDS_PER_SLICE + 1
    return gradient_descent(problem, w, step_size=step_size, steps=steps, records=records)


def _descent(problem: ShallowLinear, w: Any, protocol: DescentProtocol) -> Job:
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


def measure(target: Any, run: Run, grid: Grid) -> Job:
    """The row of this run, as a dictionary."""
    # DropConnect's risk is Dropout's at the squared keep probability, so they share their kernels.
    survival = run.keep_prob ** FILTERS[run.filter].masks_per_path
    problem = run._replace(filter=FilterName.DROPOUT, keep_prob=survival).problem(target)
    w0, key = run.draw(problem)
    row: dict[str, Any] = run._asdict() | {"explicit": float(explicit_rate(problem))}
    measures = [measure for measure in grid.rates if measure != Measure.DESCENT]
    parts = [_flow(problem, w0, key, grid, measures)] if measures else []
    parts += [_descent(problem, w0, grid.descent)] if grid.descent else []
    statuses: list[int] = []
    for part in parts:
        row |= yield from part
        statuses += row.pop("statuses")
    failures = [status for status in statuses if status > Status.EXTRA_ZEROS]
    return row | {"status": Status(failures[0] if failures else max(statuses)).name.lower()}
