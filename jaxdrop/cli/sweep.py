"""`jaxdrop sweep`: rates over a grid of settings."""

__lazy_modules__ = [
    "jaxdrop",
    "jaxdrop.sweeps.folder",
    "jaxdrop.sweeps.grid",
    "jaxdrop.sweeps.runner",
    "matplotlib.figure",
]

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from matplotlib.figure import Figure

import jaxdrop as jd
from jaxdrop import plots
from jaxdrop.cli import options
from jaxdrop.cli.terminal import DISAGREE, one_line_errors, printable, progress_line
from jaxdrop.rates.runs import Inputs, Task
from jaxdrop.rates.verification import DEFAULT_TOLERANCE
from jaxdrop.sweeps.folder import FIGURES, replace_file
from jaxdrop.sweeps.grid import Grid
from jaxdrop.sweeps.runner import run_grid

_MOST_CPU_DEVICES = 16


def _list_option(help: str) -> Any:
    return typer.Option(metavar="A,B,...", help=help)


def _split(option: str, text: str, convert: Callable[[str], Any]) -> list[Any]:
    try:
        return [convert(item) for item in text.replace(",", " ").split()]
    except ValueError:
        kind = "whole numbers" if convert is int else "numbers"
        raise ValueError(f"{option} takes {kind} between commas, not {text!r}") from None


def _start_devices(coordinator: str | None, processes: int | None, index: int | None) -> None:
    """A device for each core, unless JAX has been told otherwise; then the other machines."""
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.getenv(
        "XLA_FLAGS", ""
    ):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # JAX is already running
            jax.config.update("jax_num_cpu_devices", min(cores or 1, _MOST_CPU_DEVICES))
    if (coordinator, processes, index) == (None, None, None):
        return
    if coordinator is None or processes is None or index is None or not 0 <= index < processes:
        raise ValueError(
            "several machines need --coordinator HOST:PORT, --processes N and --process-id 0..N-1"
        )
    # By default the coordinator would listen on every interface.
    jax.distributed.initialize(coordinator, processes, index, coordinator_bind_address=coordinator)


def _save_figures(table: Any, out: Path) -> None:
    panels = list(table.groupby(["filter", "start", "std"]))
    drawers = {
        "width": plots.plot_rate_against_width,
        "keep_prob": plots.plot_rate_against_keep_prob,
    }
    if "depth" in table and table["depth"].nunique() > 1:
        drawers["depth"] = plots.plot_rate_against_depth
    if "weight_decay" in table and table["weight_decay"].nunique() > 1:
        drawers["weight_decay"] = plots.plot_rate_against_weight_decay
    for along, draw in drawers.items():
        figure = Figure(figsize=(7.5, 4 * len(panels)), layout="constrained")
        for ax, ((filter, start, std), rows) in zip(
            figure.subplots(len(panels), squeeze=False).flat, panels, strict=True
        ):
            draw(rows, ax).set_title(f"{filter}, {start} start, spread {std:g}")
        figure.savefig(image := io.BytesIO(), format="png", dpi=150 if len(panels) < 20 else 50)
        replace_file(out / FIGURES[along], image.getvalue())


def _summary(table: Any, out: Path) -> str:
    counts = table["status"].value_counts()
    lines = [f"{len(table):,} runs: " + ", ".join(f"{n:,} {name}" for name, n in counts.items())]
    if "agrees" in table:
        both = table["difference"].notna().sum()
        lines.append(
            f"the two rates agree in {table['agrees'].sum():,} of the {both:,} that have both"
        )
    for name in counts.index.drop("ok", errors="ignore"):
        lines.append(f"{name}: {jd.Status[name.upper()].message}")
    return "\n".join([*lines, f"the table and its figures are in {printable(str(out))}"])


def sweep(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for results.csv and the figures.")
    ],
    data: options.Data = None,
    width: Annotated[str, _list_option("The numbers of hidden units.")] = "10,20,40",
    keep_prob: Annotated[str, _list_option("The keep probabilities, in (0, 1].")] = "0.5,0.7",
    seeds: Annotated[int, typer.Option(help="How many seeds, counting from 0.")] = 8,
    filter: Annotated[str, _list_option("dropout, dropconnect or both.")] = "dropout",
    rescale: options.Rescale = True,
    inputs: options.Scaling = Inputs.WHITENED,
    bias: options.Bias = False,
    weight_decay: Annotated[str, _list_option("The factors on the matrices' squared norms.")] = "0",
    depth: Annotated[str, _list_option("The numbers of matrices.")] = "2",
    start: Annotated[
        str | None, _list_option("Among gaussian, near and uniform. Default: as in verify.")
    ] = None,
    std: Annotated[str | None, _list_option(f"The start's spreads. {options.STDS}")] = None,
    rates: Annotated[
        str, _list_option("Among eigenvalue, simulated and descent.")
    ] = "eigenvalue,simulated",
    target: options.Target = None,
    ignore: options.Ignore = None,
    classes: options.Classes = None,
    drop_incomplete: options.DropIncomplete = False,
    header: options.Header = None,
    grey: options.Grey = False,
    center: options.Center = False,
    tolerance: options.Tolerance = DEFAULT_TOLERANCE,
    lanes: Annotated[
        int | None, typer.Option(help="Runs in each device's batch. Default: 1 on a CPU, else 64.")
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Process 0's address, for several machines."),
    ] = None,
    processes: Annotated[int | None, typer.Option(help="The number of processes.")] = None,
    process_id: Annotated[int | None, typer.Option(help="This one's number, from 0.")] = None,
) -> None:
    """Get the rates at every combination of settings. The same command resumes after a kill.

    Exit status: 0 if no two rates differ, 1 if some do, 2 for bad input.
    """

    with one_line_errors():
        grid = Grid.checked(
            widths=_split("--width", width, int),
            keep_probs=_split("--keep-prob", keep_prob, float),
            seeds=seeds,
            filters=_split("--filter", filter, str),
            rescale=rescale,
            starts=None if start is None else _split("--start", start, str),
            stds=None if std is None else _split("--std", std, float),
            rates=_split("--rates", rates, str),
            tolerance=tolerance,
            descent=None,
            inputs=inputs,
            bias=bias,
            weight_decays=_split("--weight-decay", weight_decay, float),
            depths=_split("--depth", depth, int),
        )
        _start_devices(coordinator, processes, process_id)
        with progress_line() as progress:
            progress("reading the data")
            given = options.read_data(
                data, target, ignore, classes, drop_incomplete, header, grey, inputs
            )
            task, source = Task.of(given.x, given.y, grid.models(), center), given.source
            del given
            source += ", centred" * center
            table = run_grid(task, grid, out=out, lanes=lanes, progress=progress, data=source)
        if jax.process_index() == 0:
            _save_figures(table, out)
            print(f"{_summary(table, out)}\ndata: {printable(source)}")
    if "agrees" in table and (table["difference"].notna() & ~table["agrees"]).any():
        raise typer.Exit(DISAGREE)
