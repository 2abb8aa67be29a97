"""Time one case, in a process of its own so that compile time and peak memory are its own."""

import concurrent.futures
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.cases import Case

_ROUNDS = 5
_ROUND_SECONDS, _MOST_CALLS = 0.3, 1000
HEADER = (
    "| case | jaxdrop | baseline | ratio | goal | compile | peak memory | gap | verdict |\n"
    "|---|--:|--:|--:|--:|--:|--:|--:|---|"
)


class Measurement(NamedTuple):
    ours: float
    baseline: float
    compile: float
    gigabytes: float
    gap: float
    agrees: bool
    claim: tuple[str, bool]


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - start


def _round(function: Callable[[], Any]) -> float:
    times = [_timed(function)[1]]
    while sum(times) < _ROUND_SECONDS and len(times) < _MOST_CALLS:
        times.append(_timed(function)[1])
    return statistics.median(times)


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":  # there `ru_maxrss` starts from the parent's
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident * (1 if sys.platform == "darwin" else 1024)


def _peak_gigabytes() -> float:
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return (on_device or _peak_resident_bytes()) / 1e9


def measure(case: Case, given: Any, seconds: float = np.inf) -> Measurement:
    """No further round is begun once the rounds have taken `seconds`."""
    job = case.job(given)
    ours, cold = _timed(job.ours)
    gigabytes = _peak_gigabytes()
    sides, gap = [(job.ours, cold)], 0.0
    if job.baseline is not None:
        theirs, first = _timed(job.baseline)
        sides, gap = [*sides, (job.baseline, first)], job.gap(ours, theirs)
    # The two take turns and each keeps its best round, as a machine's speed comes and goes.
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < _ROUNDS and time.perf_counter() < end:
        rounds.append([once if case.runs_once(once) else _round(side) for side, once in sides])
    warm, baseline = np.append(np.min(rounds, axis=0), np.nan)[:2] / (1, job.baseline_share)
    claim = job.claim(ours) if callable(job.claim) else job.claim
    return Measurement(warm, baseline, cold - warm, gigabytes, gap, gap <= job.accuracy, claim)


def in_new_process(function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        try:
            return pool.submit(function, *args).result(timeout)
        except TimeoutError:
            for worker in multiprocessing.active_children():
                worker.kill()
            raise


def verdict(case: Case, result: Measurement) -> str:
    if np.isnan(result.gap):
        return "the baseline did not converge"
    if not result.agrees:
        return "FAILED: the answers differ"
    if not result.claim[1]:
        return "FAILED"
    if result.gigabytes > case.max_gigabytes:
        return "FAILED: too much memory"
    return "FAILED: too slow" if result.baseline < (case.least_ratio or 0) * result.ours else "ok"


def row(name: str, case: Case, result: Measurement) -> str:
    against = f"{1e3 * result.baseline:,.1f} ms | {result.baseline / result.ours:,.2f}x"
    return (
        f"| {name} | {1e3 * result.ours:,.1f} ms "
        f"| {'- | -' if np.isnan(result.baseline) else against} | {case.least_ratio or '-'} "
        f"| {result.compile:.1f} s | {result.gigabytes:.2f} GB | {result.gap:.0e} "
        f"| {'; '.join(filter(None, (verdict(case, result), result.claim[0])))} |"
    )


def empty_row(name: str, reason: str) -> str:
    return f"| {name} | | | | | | | | {reason} |"
