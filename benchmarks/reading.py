"""Reading a table and a graph, against the libraries' readers with no checks."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from benchmarks.cases import Case, Claim, Job, best_seconds
from jaxdrop.data import load, load_graph

# Rows of 20 numbers with 6 decimals make 100 MB.
_ROWS, _COLUMNS, _LINKS = 526_000, 20, 1_000_000
_GOAL = 0.67  # within 1.5 times
# Linear time would be 4; caches add some.
_SHARE, _MOST_GROWTH = 4, 6


def _linear(read: Callable[[], Any], read_part: Callable[[], Any]) -> Callable[[Any], Claim]:
    def claim(_: Any) -> Claim:
        growth = best_seconds(read) / best_seconds(read_part)
        return f"{growth:.1f}x the time for {_SHARE}x the size", growth <= _MOST_GROWTH

    return claim


def _saved(frame: pd.DataFrame, **options: Any) -> Callable[[str], Path]:
    """The paths of the "whole" frame and of a "part", which last as long as the function."""
    folder = tempfile.TemporaryDirectory()
    for name, rows in ("whole", len(frame)), ("part", len(frame) // _SHARE):
        frame[:rows].to_csv(Path(folder.name, name), index=False, **options)
    return lambda name: Path(folder.name, name)


def table(rows: int, _: None) -> Job:
    numbers = np.random.default_rng(0).normal(size=(rows, _COLUMNS)).round(6)
    path = _saved(pd.DataFrame(numbers).add_prefix("x"))

    def read(name: str = "whole") -> tuple[np.ndarray, np.ndarray]:
        data = load(path(name))
        return data.x, data.y

    return Job(
        read,
        lambda: pd.read_csv(path("whole")),
        accuracy=0,
        gap=lambda ours, theirs: float(np.abs(np.hstack(ours) - theirs.to_numpy()).max()),
        claim=_linear(read, lambda: read("part")),
    )


def _by_pandas(path: Path) -> Any:
    """The least that makes the same matrix from numbered nodes. NetworkX is far slower."""
    names = pd.read_csv(path, sep=" ", header=None).to_numpy().ravel()
    ends, nodes = pd.factorize(names, size_hint=len(names) // 16)
    pairs, shape = (ends[0::2], ends[1::2]), (len(nodes), len(nodes))
    listed = scipy.sparse.csr_array((np.ones(len(ends) // 2), pairs), shape)
    return listed + listed.T


def graph(links: int, _: None) -> Job:
    rng, nodes = np.random.default_rng(0), links // 10
    first = rng.integers(nodes, size=links)
    second = (first + rng.integers(1, nodes, size=links)) % nodes
    path = _saved(pd.DataFrame({"first": first, "second": second}), sep=" ", header=False)

    def read(name: str = "whole") -> Any:
        return load_graph(path(name)).adjacency

    def gap(ours: Any, theirs: Any) -> float:
        return float(abs(ours - theirs).max())

    claim = _linear(read, lambda: read("part"))
    return Job(read, lambda: _by_pandas(path("whole")), accuracy=0, gap=gap, claim=claim)


def _no_input(_: str) -> None:
    return None


CASES = {
    "read-table": Case(_no_input, functools.partial(table, _ROWS), _GOAL),
    "read-graph": Case(_no_input, functools.partial(graph, _LINKS), _GOAL),
}
