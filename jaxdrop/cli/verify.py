"""`jaxdrop verify`: both rates on a data set."""

__lazy_modules__ = ["jaxdrop.plots", "matplotlib.backend_bases", "matplotlib.figure"]

import json
import math
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

import jaxdrop as jd
from jaxdrop.cli import options, training
from jaxdrop.cli.terminal import (
    DISAGREE,
    as_numbers,
    one_line_errors,
    printable,
    progress_line,
    two_columns,
)
from jaxdrop.data import Dataset
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.plots import plot_convergence, plot_training
from jaxdrop.rates.runs import (
    DEFAULT_STD,
    MAX_WIDTH,
    FilterName,
    Inputs,
    Model,
    Run,
    Start,
    Task,
    default_start,
)
from jaxdrop.rates.verification import DEFAULT_TOLERANCE


def _check_plot_path(path: Path) -> None:

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {path}: the name must end in a format such as .png, .pdf or .svg")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: the folder {path.parent} does not exist")


def _save_plot(result: jd.Verification, sgd: dict[str, Any] | None, path: Path) -> None:
    panels = 1 if sgd is None else 2
    figure = Figure(figsize=(6, 3.6 * panels), layout="constrained")
    axes = figure.subplots(panels, squeeze=False)[:, 0]
    plot_convergence(result, axes[0])
    if sgd is not None:
        plot_training(**sgd, ax=axes[1])
    figure.savefig(path, dpi=150)


def _describe_data(data: Dataset, whitening: jd.Whitening | None) -> dict[str, Any]:
    return {
        "data": data.source,
        "samples": len(data.x),
        "dropped": data.dropped,
        "one_hot": data.one_hot,
        "inputs": data.x.shape[1],
        "input_rank": whitening and int(whitening.rank),
        "outputs": data.y.shape[1],
        "classes": data.classes,
        "target_scale": whitening and float(whitening.scale),
    }


def _describe_rates(problem: Any, model: Model, result: jd.Verification) -> dict[str, Any]:
    descent = jd.descent_rate(problem, result.weights)
    figures = {
        "eigenvalue": result.eigenvalue,
        "eigenvalue_error": result.rate.error,
        "simulated": result.simulated,
        "simulated_error": result.simulated_error,
        "difference": result.difference,
        "window_fit": result.window_fit,
        "explicit": jd.explicit_rate(problem) if model.shallow else math.nan,
        "risk": jd.risk(problem, result.weights),
        "best_step": descent.best_step,
        "stability_limit": descent.stability_limit,
    }
    return as_numbers(figures) | {
        "weights": sum(leaf.size for leaf in jax.tree.leaves(result.weights)),
        "linearised": bool(result.linearised),
        "agrees": bool(result.agrees),
        "part": jd.Part(int(result.part)).name.lower(),
        "extra_zeros": int(result.rate.extra_zeros),
    }


def _setting_rows(report: dict[str, Any], model: Model) -> list[tuple[str, str]]:
    outputs = f"{report['outputs']} " + ("classes" if report["classes"] else "numeric output(s)")
    inputs = model.inputs + ", centred" * report["center"]
    if model.inputs == Inputs.WHITENED:
        inputs += f"; norm {report['target_scale']:.6g} scaled to 1"
    network = f"linear, width {report['width']}"
    if not model.shallow:
        network = f"{network}, depth {model.depth}" if model.depth > 1 else "one linear layer"
        network += ", biases" * model.bias + f", weight decay {model.weight_decay:g}"
        network += f"; {report['weights']:,} weights"
    masks = "masks divided by it (risk I)" if report["rescale"] else "0/1 masks (risk J)"
    if (model.depth, report["filter"]) == (1, FilterName.DROPOUT):
        masks = "but there are no hidden units to drop"
    start = {
        Start.GAUSSIAN: "normal around zero, std {:g}",
        Start.NEAR: "normal around a balanced minimizer, std {:g}",
        Start.UNIFORM: "uniform within {:g} / sqrt(a layer's inputs)",
    }[report["start"]].format(report["std"])
    return [
        ("data", printable(report["data"])),
        ("", f"{report['samples']:,} samples, {report['inputs']} inputs, {outputs}"),
        ("", inputs),
        ("network", network),
        ("filter", f"{report['filter']}, keep probability {report['keep_prob']:g}, {masks}"),
        ("start", f"{start}, seed {report['seed']}"),
    ]


def _table(report: dict[str, Any], model: Model) -> str:
    def number(name: str) -> str:
        return "none" if report[name] is None else f"{report[name]:.6g}"

    verdict = "yes" if report["agrees"] else "NO"
    simulated = f"{number('simulated')} +/- {report['simulated_error']:.0e}"
    part = "set by", f"{report['part']}: {jd.Part[report['part'].upper()].description}"
    explicit = (
        "explicit term",
        f"{number('explicit')} (of the published bound, for a balanced limit)",
    )
    rows = [
        *_setting_rows(report, model),
        ("", ""),
        ("rate by eigenvalue", number("eigenvalue")),
        ("rate by simulation", simulated + " (of the linearised flow)" * report["linearised"]),
        ("agree", f"{verdict}: {report['difference']:.1e} apart, {report['tolerance']:g} allowed"),
        *[part] * model.shallow,
        *[("cause", report.get("cause", ""))] * ("cause" in report),
        *[("final risk", number("risk"))] * (not model.shallow),
        ("best step size", f"{number('best_step')} (diverges above {number('stability_limit')})"),
        ("", "that is without noise; SGD under random masks needs less: see --batch-size"),
        ("", ""),
        ("window fit", f"{number('window_fit')} (slope over the last tenth of the run)"),
        *[explicit] * model.shallow,
    ]
    if report["extra_zeros"]:
        rows.append(("caveat", jd.Status.EXTRA_ZEROS.message))
    return two_columns(rows + (training.rows(report) if "batch_size" in report else []))


def verify(
    data: options.Data = None,
    width: Annotated[int, typer.Option(help="The number of hidden units.")] = 40,
    keep_prob: Annotated[float, typer.Option(help="The keep probability, in (0, 1].")] = 0.7,
    filter: Annotated[
        FilterName, typer.Option(help="What is dropped: units or weights.", case_sensitive=False)
    ] = FilterName.DROPOUT,
    rescale: options.Rescale = True,
    inputs: options.Scaling = Inputs.WHITENED,
    bias: options.Bias = False,
    weight_decay: Annotated[
        float, typer.Option(help="The factor on the matrices' squared norms.")
    ] = 0.0,
    depth: Annotated[int, typer.Option(help="The number of matrices.")] = 2,
    batch_size: Annotated[
        str | None,
        typer.Option(metavar="N|full", help="Also predict dropout SGD with batches of this size."),
    ] = None,
    step_size: Annotated[
        float | None, typer.Option(help="SGD's step. Default: one that settles within 1%.")
    ] = None,
    start: Annotated[
        Start | None,
        typer.Option(
            help="Normal around zero, near a minimizer, or uniform as in PyTorch. "
            "Default: gaussian for whitened inputs or with --std, or else uniform.",
            case_sensitive=False,
        ),
    ] = None,
    std: Annotated[float | None, typer.Option(help=f"The start's spread. {options.STDS}")] = None,
    seed: options.Seed = 0,
    target: options.Target = None,
    ignore: options.Ignore = None,
    classes: options.Classes = None,
    drop_incomplete: options.DropIncomplete = False,
    header: options.Header = None,
    grey: options.Grey = False,
    center: options.Center = False,
    tolerance: options.Tolerance = DEFAULT_TOLERANCE,
    as_json: options.Json = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a plot of the run.")
    ] = None,
) -> None:
    """Train a linear network with dropout, and get its rate in two independent ways.

    Exit status: 0 if the rates agree, 1 if they differ, 2 for bad input, 3 if there is no rate.
    """
    start = start or default_start(inputs, std is not None)
    std = DEFAULT_STD[start] if std is None else std
    run = Run(width, keep_prob, filter, rescale, start, std, seed)
    model = Model(inputs, bias, weight_decay, depth)
    settings = run._asdict() | model._asdict() | {"center": center, "tolerance": tolerance}
    settings["input_scaling"] = settings.pop("inputs")  # the report's `inputs` is their number
    with one_line_errors():
        # Options are checked first, since the data may take a while.
        as_count("--width", width, most=MAX_WIDTH)
        as_scalar("--keep-prob", keep_prob, 0, 1, "(]")
        as_scalar("--std", std, ends="[)")
        as_scalar("--seed", seed, 0, 2**63, "[)")
        as_scalar("--tolerance", tolerance)
        model.check([start])
        batch = None if batch_size is None else training.as_batch(batch_size)
        if step_size is not None:
            as_scalar("--step-size", step_size)
            if batch_size is None:
                raise ValueError("--step-size is for SGD, so it needs --batch-size")
        if plot is not None:
            _check_plot_path(plot)

        with progress_line() as progress:
            progress("reading the data")
            given = options.read_data(
                data, target, ignore, classes, drop_incomplete, header, grey, inputs
            )
            if batch and batch > len(given.x):
                raise ValueError(
                    f"--batch-size is {batch:,}, but there are only {len(given.x):,} samples"
                )
            whitening, moments = Task.of(given.x, given.y, [model], center, batch_size is not None)
            report = _describe_data(given, whitening) | settings
            del given
            problem, w0, key = run.posed(whitening and whitening.target, moments, model)
            result = jd.verify(key, problem, w0, tolerance=tolerance, progress=progress)
            progress("best step size")
            report |= _describe_rates(problem, model, result)

        sgd = None
        try:
            if moments is not None and batch_size is not None:
                trained = run.on_samples(moments, model), tuple(w0), tuple(result.weights)
                advice, sgd = training.advise(key, *trained, batch, step_size, plot is not None)
                report |= advice
        finally:  # the rates stand, whatever becomes of the advice
            print(json.dumps(report, indent=2) if as_json else _table(report, model))
        if plot is not None:
            _save_plot(result, sgd, plot)
    if not report["agrees"]:
        raise typer.Exit(DISAGREE)
