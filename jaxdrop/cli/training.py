"""The part of `jaxdrop verify` that is about SGD: its rows, and its runs for the plot."""

import math
from typing import Any

import jax

import jaxdrop as jd
from jaxdrop.cli.terminal import as_numbers, progress_line
from jaxdrop.numerics.checks import as_count
from jaxdrop.training.forecast import Forecast, cause_of_rate, forecast

_RUNS = 8
# A plot's runs last twice the predicted steps, within these bounds.
_LEAST_STEPS, _MOST_STEPS = 100, 50_000


def as_batch(text: str) -> int | None:
    if text.strip().lower() == "full":
        return None
    if not text.strip().isdecimal():
        raise ValueError(f"--batch-size takes a whole number or 'full', not {text!r}")
    return as_count("--batch-size", int(text))


def _figures(forecast: Forecast) -> dict[str, Any]:
    stable, time = forecast.stable, forecast.time
    return {
        "stable_step": stable.value,
        "stable_step_error": stable.error,
        "step_size": forecast.step_size,
        "noise_floor": time.floor,
        "excess": forecast.excess,
        "steps": time.steps,
        "steps_error": time.steps_error,
    }


def rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    floor, steps, status = report["noise_floor"], report["steps"], report["steps_status"]
    most = (steps or 0) + (report["steps_error"] or 0)
    done = (
        f"{steps or 0:,.0f} to {most:,.0f}, to come within {report['excess']:.2g} of the final risk"
    )
    return [
        ("", ""),
        ("dropout SGD", f"batch size {report['batch_size']}, one mask a batch"),
        (
            "largest stable step",
            f"{report['stable_step']:.3g} +/- {report['stable_step_error']:.1g}",
        ),
        ("at step size", f"{report['step_size']:.3g}"),
        ("steps", f"none: {jd.Status[status.upper()].message}" if steps is None else done),
        ("noise floor", "none" if floor is None else f"{floor:.3g} above the final risk"),
    ]


def _to_plot(
    key: Any, problem: jd.DeepLinear, w0: Any, forecast: Forecast, batch_size: int | None
) -> dict[str, Any]:
    """The arguments of `plot_training`."""
    needed = 2 * float(forecast.time.value) / forecast.step_size
    steps = _MOST_STEPS if math.isnan(needed) else int(min(max(needed, _LEAST_STEPS), _MOST_STEPS))
    options: dict[str, Any] = {"step_size": forecast.step_size, "batch_size": batch_size}

    def run(key: Any) -> jd.Training:
        return jd.dropout_sgd(key, problem, w0, steps=steps, observe=jd.risk, **options)

    flow = jd.gradient_flow(problem, w0, t1=steps * forecast.step_size, observe=jd.risk)
    runs = jax.vmap(run)(jax.random.split(key, _RUNS))
    return {"runs": runs, "flow": flow, "time": forecast.time, "step_size": forecast.step_size}


def advise(
    key: Any,
    problem: jd.DeepLinear,
    w0: Any,
    limit: Any,
    batch_size: int | None,
    step_size: float | None,
    plot: bool,
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """What the report gains, and what there is to `plot`."""
    with progress_line() as progress:
        progress("predicting SGD")
        predicted = forecast(key, problem, w0, batch_size, step_size)
        report = as_numbers(_figures(predicted)) | {
            "batch_size": batch_size or "full",
            "steps_status": jd.Status(int(predicted.time.status)).name.lower(),
            "cause": cause_of_rate(problem, limit),
        }
        if not plot:
            return report, None
        progress("running SGD")
        return report, _to_plot(key, problem, w0, predicted, batch_size)
