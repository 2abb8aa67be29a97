"""Time every public function, and check that no second call compiles or loses to a plain way."""

import argparse
import collections
import functools
import gc
import inspect
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from benchmarks.survey import clustering, commands, tables
from benchmarks.survey.inputs import SIZES
from benchmarks.survey.plain import Plain
from benchmarks.survey.tables import Table
from jaxdrop.numerics.calls import Split

TABLES = [*tables.TABLES, clustering.TABLE]
COMPILED = "/jax/core/compile/backend_compile_duration"
TRACED = "/jax/core/compile/jaxpr_trace_duration"
_WARM_SECONDS = 0.05
# Two timings of one kernel differ by up to this share, and dispatch by this many seconds.
_NOISE, _DISPATCH_SECONDS = 0.15, 5e-5
_ROUNDS, _LONG_SECONDS = 3, 1.0
# `jit` saves only the dispatch, so a long call on a large input is not worth a second compilation.
_JIT_UNDER_SECONDS = {"small": math.inf, "large": 0.02}


class Row(NamedTuple):
    """Seconds, and counts of compilations and traces."""

    first: float
    kernels: int
    eager: float
    jitted: float | None
    plain: float | None
    compilations: int
    traces: int

    @property
    def best(self) -> float:
        return min(self.eager, self.jitted or math.inf)

    @property
    def loses(self) -> bool:
        return self.best > (1 + _NOISE) * (self.plain or math.inf) + _DISPATCH_SECONDS


@contextmanager
def counting() -> Iterator[collections.Counter]:
    """How often JAX reports each event, such as `COMPILED` and `TRACED`."""
    counts: collections.Counter = collections.Counter()

    def listener(event: str, duration: float, **_: Any) -> None:
        counts[event] += 1

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield counts
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def _seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _warm(function: Callable[[], Any]) -> float:
    times = [_seconds(function)]
    while sum(times) < _WARM_SECONDS:
        times.append(_seconds(function))
    return min(times)


def _under_jit(call: functools.partial) -> Callable[[], Any]:
    inputs = Split.of((call.args, call.keywords))

    @jax.jit
    def whole(arrays: list[Any]) -> list[Any]:
        args, keywords = Split(arrays, inputs.rest).joined()
        return Split.of(call.func(*args, **keywords)).arrays

    return functools.partial(whole, jax.device_put(inputs.arrays))


def _check(plain: Plain, result: Any) -> None:
    answer = plain.call()
    if plain.ours and not (gap := plain.gap(plain.ours(result), answer)) <= plain.accuracy:
        raise ValueError(f"the plain alternative's answer differs by {gap:.1e}")


def measure(
    first: functools.partial, second: functools.partial, plain: Plain | None, jit_under: float
) -> Row:
    """The calls differ in their values only. One faster than `jit_under` is also jitted."""
    # Makes the first call cold, and keeps the process under Linux's limit on memory maps.
    jax.clear_caches()
    gc.collect()
    with counting() as cold:
        seconds = _seconds(first)
    with counting() as again:
        once = _seconds(second)
    sides = {"eager": second}
    if once < jit_under:
        sides["jitted"] = _under_jit(second)
        sides["jitted"]()
    if plain is not None:
        _check(plain, second())
        sides["plain"] = plain.call
    # The sides take turns and each keeps its best, as a machine's speed comes and goes.
    best = {name: _warm(side) for name, side in sides.items()}
    for name in [name for name in sides if best[name] < _LONG_SECONDS] * (_ROUNDS - 1):
        best[name] = min(best[name], _warm(sides[name]))
    times = best["eager"], best.get("jitted"), plain and best["plain"] / plain.share
    return Row(seconds, cold[COMPILED], *times, again[COMPILED], again[TRACED])


def _function_of(entry: str) -> str:
    return entry.split()[0]


def missing(table: Table) -> list[str]:
    """The public functions that have no entry."""
    public = {
        name
        for module in table.modules
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    return sorted(public - set(map(_function_of, table.calls)))


def _names(entry: str, table: Table) -> set[str]:
    """What selects an entry on the command line."""
    function = _function_of(entry)
    return {entry, function, function.split(".")[0], *(m.__name__ for m in table.modules)}


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:,.2f} ms"


def _survey(table: Table, entries: list[str], size: str, jit: bool) -> Iterator[str]:
    """Print a row for each entry, and yield what is wrong."""
    inputs = [table.inputs(size, seed) for seed in (0, 1)]
    jit_under = _JIT_UNDER_SECONDS[size] if jit else 0
    for entry in entries:
        try:
            calls = jax.block_until_ready([table.calls[entry](each) for each in inputs])
            plain = table.alternatives.get(entry, lambda _: None)(inputs[1])
            row = measure(*calls, plain, 0 if entry in table.eager_only else jit_under)
        except Exception as error:  # One broken entry must not cost the rest of a long run.
            yield f"{entry} ({size}) raised {type(error).__name__}: {error}"
            continue
        ratio = f"{row.plain / row.best:,.2f}x" if row.plain else "-"
        print(
            f"| `{entry}` | {size} | {row.first:.2f} s | {row.kernels} "
            f"| {_milliseconds(row.eager)} | {_milliseconds(row.jitted)} "
            f"| {_milliseconds(row.plain)} | {ratio} "
            f"| {row.compilations} | {row.traces} |",
            flush=True,
        )
        if row.compilations:
            yield f"{entry} ({size}) compiles in its second call"
        if row.loses:
            yield f"{entry} ({size}) has {ratio} the speed of the plain way"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("names", nargs="*", help="functions, classes, modules or `commands`")
    parser.add_argument("--size", choices=SIZES, help="by default both")
    parser.add_argument("--no-jit", action="store_true", help="compile each call once, not twice")
    options = parser.parse_args()
    known = {name for table in TABLES for entry in table.calls for name in _names(entry, table)}
    known.add("commands")
    if unknown := set(options.names) - known:
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    chosen, sizes = set(options.names) or known, [options.size] if options.size else SIZES

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| call | input | first call | kernels | eager | under jit | plain | ratio ", end="")
    print("| recompiled | retraced |")
    print("|---|---|" + "--:|" * 8)
    faults = [f"{name} has no entry" for table in TABLES for name in missing(table)]
    for size in sizes:
        for table in TABLES:
            entries = [entry for entry in table.calls if chosen & _names(entry, table)]
            for fault in _survey(table, entries, size, not options.no_jit):
                faults.append(fault)
                print(fault, file=sys.stderr)
    if "commands" in chosen:
        print("\n| command | input | empty cache | filled cache |\n|---|---|--:|--:|")
        for row in itertools.chain.from_iterable(map(commands.rows, sizes)):
            print(row, flush=True)
    if faults:
        print("\nFAILED:", *faults, sep="\n", file=sys.stderr)
    return bool(faults)
