"""The wait for a first call, against an earlier release's; and many shapes in one process."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import first_call
from benchmarks.cases import Case, Claim, Job

_ROUNDS, _GOAL, _WIDTHS = 3, 3, 200


def against_release(name: str, release: str) -> Job:
    """Each call has a process of its own, in which only the call is timed."""

    def timed(source: str | Path) -> list[float]:
        environment = {"PYTHONPATH": str(source), "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, first_call.__file__, name]
        return json.loads(subprocess.check_output(command, env=os.environ | environment))

    def claim(_: None) -> Claim:
        sources = Path(__file__).parents[1], release
        found = np.array([list(map(timed, sources)) for _ in range(_ROUNDS)])
        ours, theirs = found[..., 0].min(axis=0)
        met = theirs >= _GOAL * ours and np.isfinite(found).all()
        return f"{ours:.1f} s against {theirs:.1f} s: {theirs / ours:.2f}x, goal {_GOAL}x", met

    return Job(lambda: None, None, 0.0, claim=claim)


def many_widths(_: str) -> Job:
    def rates() -> list[float]:
        return [first_call.first_call("verify", width)[1] for width in range(1, _WIDTHS + 1)]

    return Job(rates, None, 0.0, claim=lambda found: (f"{len(found)} widths", min(found) > 0))


CASES = {
    **{
        f"first-{name}": Case(
            str, functools.partial(against_release, name), None, slow=True, source="release"
        )
        for name in first_call.CALLS
    },
    "many-widths": Case(str, many_widths, None, slow=True),
}
