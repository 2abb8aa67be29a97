"""The report on a device: as many cases as fit a time budget, saved after each."""

import os
import platform
import time
from pathlib import Path

import diffrax
import jax

from benchmarks.device import CASES
from benchmarks.measure import HEADER, Measurement, empty_row, in_new_process, measure, row, verdict

# Rounds after the first would take the time of the cases that are still to come.
_ROUNDS_SECONDS = 4


def describe_machine() -> str:
    return (
        f"Device: {jax.devices()[0].device_kind}, with {os.cpu_count()} processor cores. "
        f"Python {platform.python_version()}, JAX {jax.__version__}, diffrax {diffrax.__version__}."
    )


def _measure(name: str) -> Measurement:
    return measure(CASES[name], jax.default_backend() != "cpu", _ROUNDS_SECONDS)


def write_report(path: Path, names: list[str], minutes: float) -> bool:
    """Whether a case failed. One that fails, or runs out of time, gets a row that says so."""
    end = time.monotonic() + 60 * minutes
    path.write_text("")  # so that a bad path is found before any time is spent
    heading, failed = f"{in_new_process(describe_machine)}\n\n{HEADER}", False
    rows = {name: empty_row(name, "not reached") for name in names}

    def save() -> None:
        path.write_text("\n".join([heading, *rows.values(), ""]))

    print(heading, flush=True)
    save()
    for name in names:
        if (left := end - time.monotonic()) <= 0:
            break
        try:
            result = in_new_process(_measure, name, timeout=left)
            rows[name] = row(name, CASES[name], result)
            failed |= verdict(CASES[name], result).startswith("FAILED")
        except TimeoutError:
            rows[name] = empty_row(name, f"stopped after {left:.0f} s, at the end of the budget")
        except Exception as fault:  # such as a device that has no float64, or too little memory
            reason = " ".join(str(fault).replace("|", "/").split())[:200]
            rows[name], failed = empty_row(name, f"FAILED: {type(fault).__name__}: {reason}"), True
        print(rows[name], flush=True)
        save()
    return failed
