"""`jaxdrop sweep` on Fashion-MNIST as a whole process, from an empty compilation cache."""

import functools
import os
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np

import jaxdrop as jd
from benchmarks import shallow_baselines as baselines
from benchmarks.cases import Case, Job, relative_gap
from benchmarks.shallow import whitened
from jaxdrop.rates.runs import DEFAULT_STD, Run

WIDTHS, KEEP_PROBS, SEEDS = (5, 10, 20, 40, 80), [tenths / 10 for tenths in range(1, 10)], 8


def _prepare(folder: str) -> tuple[str, np.ndarray]:
    return folder, whitened(folder)


def sweep(start: str, sampled_keep_probs: list[float], given: tuple[str, np.ndarray]) -> Job:
    """The baseline runs one seed at each width and these keep probabilities, and is scaled up."""
    folder, target = given
    sample = [
        Run(width, keep_prob, "dropout", False, start, DEFAULT_STD[start], 0)
        for width in WIDTHS
        for keep_prob in sampled_keep_probs
    ]
    problems = [run.problem(target) for run in sample]
    starts = [tuple(run.draw(problem)[0]) for run, problem in zip(sample, problems, strict=True)]

    def ours() -> Any:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "jaxdrop", "sweep", folder, "--out", out]
            command += ["--width", ",".join(map(str, WIDTHS)), "--seeds", str(SEEDS)]
            command += ["--keep-prob", ",".join(map(str, KEEP_PROBS))]
            command += ["--no-rescale", "--start", start]
            cold = {
                "JAX_ENABLE_COMPILATION_CACHE": "false",
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            }
            subprocess.run(command, env=os.environ | cold, check=True, stdout=sys.stderr)
            return jd.sweeps.load_sweep(out)

    def baseline() -> list[Any]:
        pairs = zip(starts, sample, strict=True)
        return [baselines.descent_protocol(w0, target, run.keep_prob) for w0, run in pairs]

    def gap(table: Any, ends: list[Any]) -> float:
        """The protocol gives no exact rate, so each side is checked by a witness of its own."""
        end, steps = ends[0]
        descended = jd.gradient_descent(problems[0], starts[0], step_size=0.01, steps=int(steps))
        differences = table["difference"].to_numpy()
        return float(np.max([*differences, relative_gap(descended.weights, end)]))

    total = len(WIDTHS) * len(KEEP_PROBS) * SEEDS
    claim = f"the baseline is scaled up from {len(sample)} of the {total} runs", True
    return Job(ours, baseline, 1e-3, gap, claim, len(sample) / total)


CASES = {
    "sweep": Case(_prepare, functools.partial(sweep, "gaussian", [0.3, 0.7]), 20, slow=True),
    "sweep-near": Case(_prepare, functools.partial(sweep, "near", KEEP_PROBS), None, slow=True),
}
