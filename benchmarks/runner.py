"""Run the cases, each in a process of its own so that compile time and peak memory are its own."""

import argparse
import concurrent.futures
import functools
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

from benchmarks import clustering, commands, diagnostics, networks, raw, shallow, sweep
from benchmarks.cases import Case

_SUBJECTS = shallow, commands, raw, networks, sweep, diagnostics, clustering
CASES = {name: case for subject in _SUBJECTS for name, case in subject.CASES.items()}
_ROUNDS = 5
_ROUND_SECONDS = 0.3
# In a slow case, a side that takes this long runs once, compilation included.
_LONG_SECONDS = 30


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
    while sum(times) < _ROUND_SECONDS:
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


def _measure(name: str, given: Any) -> Measurement:
    case = CASES[name]
    job = case.job(given)
    ours, cold = _timed(job.ours)
    gigabytes = _peak_gigabytes()
    sides, gap = [(job.ours, cold)], 0.0
    if job.baseline is not None:
        theirs, first = _timed(job.baseline)
        sides, gap = [*sides, (job.baseline, first)], job.gap(ours, theirs)
    # The two take turns and each keeps its best round, as a machine's speed comes and goes.
    rounds = [
        [once if case.slow and once > _LONG_SECONDS else _round(side) for side, once in sides]
        for _ in range(_ROUNDS)
    ]
    warm, baseline = np.append(np.min(rounds, axis=0), np.nan)[:2] / (1, job.baseline_share)
    claim = job.claim(ours) if callable(job.claim) else job.claim
    return Measurement(warm, baseline, cold - warm, gigabytes, gap, gap <= job.accuracy, claim)


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(function, *args).result()


def _verdict(case: Case, result: Measurement) -> str:
    if np.isnan(result.gap):
        return "the baseline did not converge"
    if not result.agrees:
        return "FAILED: the answers differ"
    if not result.claim[1]:
        return "FAILED"
    if result.gigabytes > case.max_gigabytes:
        return "FAILED: too much memory"
    return "FAILED: too slow" if result.baseline < (case.least_ratio or 0) * result.ours else "ok"


def _device() -> str:
    return jax.devices()[0].device_kind


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: the quick ones of {', '.join(CASES)}")
    parser.add_argument("--all", action="store_true", help="also the cases that take minutes")
    parser.add_argument("--fashion-mnist", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--polblogs", metavar="FILE", help="Adamic and Glance's polblogs.gml")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    names = options.cases or [name for name, case in CASES.items() if options.all or not case.slow]
    prepared = functools.cache(_in_new_process)

    print(f"JAX {jax.__version__} on {_in_new_process(_device)}\n")
    print("| case | jaxdrop | baseline | ratio | goal | compile | peak memory | gap | verdict |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    verdicts = []
    for name in names:
        case = CASES[name]
        if (path := getattr(options, case.source)) is None:
            print(f"| {name} | | | | | | | | not run: needs --{case.source} |")
            continue
        result = _in_new_process(_measure, name, prepared(case.prepare, path))
        verdicts.append(_verdict(case, result))
        against = f"{1e3 * result.baseline:,.1f} ms | {result.baseline / result.ours:,.2f}x"
        print(
            f"| {name} | {1e3 * result.ours:,.1f} ms "
            f"| {'- | -' if np.isnan(result.baseline) else against} | {case.least_ratio or '-'} "
            f"| {result.compile:.1f} s | {result.gigabytes:.2f} GB | {result.gap:.0e} "
            f"| {'; '.join(filter(None, (verdicts[-1], result.claim[0])))} |",
            flush=True,
        )
    return any(verdict.startswith("FAILED") for verdict in verdicts)
