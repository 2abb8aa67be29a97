"""The part of `jaxdrop verify` that is about SGD: its rows, and its runs for the plot."""

import math
from typing import Any

import jax

import jaxdrop as jd
from jaxdrop.numerics.checks import as_count
from jaxdrop.training.forecast import NEAR, Forecast

_RUNS = 8
# A plot's runs last twice the predicted steps, within these bounds.
_LEAST_STEPS, _MOST_STEPS = 100, 50_000


def as_batch(text: str) -> int | None:
    if text.strip().lower() == "full":
        return None
    if not text.strip().isdecimal():
        raise ValueError(f"--batch-size takes a whole number or 'full', not {text!r}")
    return as_count("--batch-size", int(text))


def describe(forecast: Forecast) -> dict[str, Any]:
    stable, time = forecast.stable, forecast.time
    return {
        "stable_step": stable.value,
        "stable_step_error": stable.error,
        "step_size": forecast.step_size,
        "noise_floor": time.floor,
        "excess": forecast.excess,
        "steps": time.steps,
    }


def rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    floor, steps, status = report["noise_floor"], report["steps"], report["steps_status"]
    done = f"{steps or 0:,.0f} to come within {NEAR:.0%} of the final risk"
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


def to_plot(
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
