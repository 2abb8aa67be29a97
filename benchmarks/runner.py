"""Run the cases and print their table, or write the report on a device."""

import argparse
import functools
from pathlib import Path

from benchmarks import (
    clustering,
    commands,
    device,
    diagnostics,
    networks,
    raw,
    reading,
    shallow,
    training,
    waits,
)
from benchmarks.measure import HEADER, empty_row, in_new_process, measure, row, verdict
from benchmarks.report import describe_machine, write_report

_SUBJECTS = (
    shallow,
    commands,
    waits,
    raw,
    training,
    networks,
    diagnostics,
    clustering,
    reading,
)
CASES = {name: case for subject in _SUBJECTS for name, case in subject.CASES.items()}


def _measure(name: str, given: object) -> object:
    return measure(CASES[name], given)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: the quick ones of {', '.join(CASES)}")
    parser.add_argument("--all", action="store_true", help="also the cases that take minutes")
    parser.add_argument("--fashion-mnist", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--polblogs", metavar="FILE", help="Adamic and Glance's polblogs.gml")
    parser.add_argument("--release", metavar="FOLDER", help="a checkout of jaxdrop 0.3.1")
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help=f"write a report on JAX's device; its cases are {', '.join(device.CASES)}",
    )
    parser.add_argument("--minutes", type=float, default=8, help="the report's time budget")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(device.CASES if options.report else CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.report:
        return write_report(options.report, options.cases or list(device.CASES), options.minutes)
    names = options.cases or [name for name, case in CASES.items() if options.all or not case.slow]
    prepared = functools.cache(in_new_process)

    print(f"{in_new_process(describe_machine)}\n\n{HEADER}")
    verdicts = []
    for name in names:
        case = CASES[name]
        if (path := getattr(options, case.source)) is None:
            print(empty_row(name, f"not run: needs --{case.source}"))
            continue
        result = in_new_process(_measure, name, prepared(case.prepare, path))
        verdicts.append(verdict(case, result))
        print(row(name, case, result), flush=True)
    return any(text.startswith("FAILED") for text in verdicts)
