"""Text for a terminal: tables, and errors and progress on standard error."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from jaxdrop.numerics.status import Status, StatusError

DISAGREE, BAD_INPUT, NO_RATE = 1, 2, 3
_INPUT_FAULTS = Status.INVALID_INPUT, Status.ZERO_TARGET
_LOG_SECONDS = 10


def printable(text: str) -> str:
    """`text` on one line, with a file's or a column's control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.strip())


def as_numbers(figures: dict[str, Any]) -> dict[str, float | None]:
    """For JSON, which has no NaN."""
    return {name: float(x) if math.isfinite(x) else None for name, x in figures.items()}


def two_columns(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<20}{text}".rstrip() for name, text in rows)


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn a fault of the input, or a failed status, into one line and an exit code."""
    try:
        yield
    except (ValueError, OSError, StatusError) as fault:
        print_error(str(fault))
        no_rate = isinstance(fault, StatusError) and fault.status not in _INPUT_FAULTS
        raise typer.Exit(NO_RATE if no_rate else BAD_INPUT) from None


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. Elsewhere a line now and then, so that a short run is silent."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = (
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=console, transient=True) as display:
            task = display.add_task("", total=None)
            yield lambda text: display.update(task, description=text)
        return
    last = time.monotonic()

    def log(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _LOG_SECONDS:
            last = time.monotonic()
            print(text, file=sys.stderr)

    yield log
