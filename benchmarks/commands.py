"""`jaxdrop verify` on digits as a whole process, against a plain script from the same start."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxdrop as jd
from benchmarks.cases import KEEP_PROB, Case, Job
from jaxdrop.data import load_digits
from jaxdrop.rates.runs import Run


def _start(_: str) -> tuple[np.ndarray, ...]:
    data, run = load_digits(), Run(40, KEEP_PROB, "dropout", True, "gaussian", 0.1, 0)
    return tuple(map(np.asarray, run.draw(run.problem(jd.whiten(data.x, data.y).target))[0]))


def verify(cached: bool, start: tuple[np.ndarray, ...]) -> Job:
    """Both sides may keep their compilations, or neither. The script's slope is the rougher."""
    folder = tempfile.TemporaryDirectory()
    np.savez(Path(folder.name, "start.npz"), w1=start[0], w2=start[1])
    cache = {
        "JAX_ENABLE_COMPILATION_CACHE": str(cached),
        "JAX_COMPILATION_CACHE_DIR": folder.name,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }

    def rates(*arguments: str) -> list[float]:
        command = [sys.executable, "-m", *arguments]
        report = json.loads(subprocess.check_output(command, env=os.environ | cache))
        return [report["eigenvalue"], report["simulated"]]

    return Job(
        lambda: rates("jaxdrop", "verify", "--json"),
        lambda: rates("benchmarks.plain_verify", str(Path(folder.name, "start.npz"))),
        accuracy=3e-2,
    )


CASES = {
    "verify-cold": Case(_start, functools.partial(verify, False), 2, slow=True),
    "verify-cached": Case(_start, functools.partial(verify, True), 3, slow=True),
}
