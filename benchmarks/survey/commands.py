"""Each command as a whole process, with an empty compilation cache and then with a filled one."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import networkx as nx
import numpy as np

from benchmarks.survey import clustering, inputs


def _arguments(size: str, folder: Path) -> dict[str, list[str]]:
    """Writes the survey's table, path and graph as users' files."""
    shallow, clustered = inputs.Inputs(size, 0), clustering.Inputs(size, 0)
    x, y = map(np.asarray, shallow.table)
    table, symbols, edges = (str(folder / name) for name in ("table.csv", "symbols", "edges"))
    np.savetxt(table, np.column_stack([x, y.argmax(axis=1)]), delimiter=",")
    np.savetxt(symbols, clustered.path, "s%d")
    nx.write_edgelist(clustered.networkx, edges, data=False)
    width = ["--width", str(shallow.pick(11, 53))]
    return {
        "verify": [table, *width],
        "sweep": [table, *width, "--keep-prob", "0.45,0.85", "--seeds", "3"],
        "markov": [symbols, "--clusters", "4"],
        "cut": [edges, "--groups", "3"],
    }


def _seconds(arguments: list[str], cache: Path) -> float:
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "jaxdrop", *arguments]
        command += ["--out", out] * (arguments[0] == "sweep")
        start = time.perf_counter()
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start


def rows(size: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in _arguments(size, Path(folder)).items():
            cold, cached = (_seconds([name, *arguments], Path(folder, name)) for _ in range(2))
            yield f"| `jaxdrop {name}` | {size} | {cold:.1f} s | {cached:.1f} s |"
