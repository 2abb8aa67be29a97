"""Predictions of dropout SGD in float64, against runs of it that are written without jaxdrop."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_iris, load_wine

import jaxdrop as jd
from benchmarks import raw
from benchmarks import training_baselines as baselines
from benchmarks.cases import KEEP_PROB, Case, Claim, Job
from benchmarks.training_baselines import RUNS, Setting
from jaxdrop.data import load, load_digits

_KEY = jax.random.key(0)


def table(inputs: str) -> tuple[np.ndarray, np.ndarray]:
    """Wine, whitened or standardised; or iris as it comes."""
    x, labels = (load_iris if inputs == "raw" else load_wine)(return_X_y=True)
    if inputs == "whitened":
        x = np.linalg.qr(x - x.mean(0))[0] * len(x) ** 0.5
    return (x - x.mean(0)) / x.std(0) if inputs == "standardised" else x, np.eye(3)[labels]


def posed(given: Setting, width: int = 6, **options: Any) -> tuple[jd.DeepLinear, Any, Any]:
    """The problem, its start and its limit."""
    dropout = jd.Dropout(keep_prob=given.keep_prob)
    problem = jd.DeepLinear(given.x, given.y, dropout, weight_decay=given.decay, **options)
    w0 = problem.check(raw.start(given.x.shape[1], width, given.y.shape[1]))
    return problem, w0, jd.gradient_flow(problem, w0).weights


def brackets(inputs: str, _: str) -> Job:
    """No run may diverge at half of the stable step, and most must at twice it."""

    def counts() -> np.ndarray:
        found = []
        for keep_prob, batch_size in itertools.product((0.3, 0.6, 0.9), (1, 32, None)):
            problem, _, w = posed(given := Setting(*table(inputs), keep_prob))
            step = jd.stable_step(_KEY, problem, w, batch_size=batch_size).value
            found.append([baselines.diverged(w, given, x * step, batch_size) for x in (0.5, 2)])
        return np.transpose(found)

    def claim(found: np.ndarray) -> Claim:
        text = (
            f"of {RUNS} runs, {found[0].tolist()} diverge at half and {found[1].tolist()} at twice"
        )
        return text, found[0].max() == 0 and 2 * found[1].min() > RUNS

    return Job(counts, None, 0.0, claim=claim)


def against_bisection(batch_size: int | None, _: str) -> Job:
    problem, _, w = posed(given := Setting(*table("standardised"), KEEP_PROB))
    high = 1.5 * float(jd.descent_rate(problem, w).stability_limit)
    return Job(
        lambda: jd.stable_step(_KEY, problem, w, batch_size=batch_size).value,
        lambda: baselines.limit_by_bisection(w, given, batch_size, high),
        accuracy=0.3,
    )


def _fashion(folder: str) -> Any:
    data = load(folder)
    given = Setting(data.x / data.full_scale, data.y, KEEP_PROB, 1e-4)
    return folder, jax.device_get(posed(given, 40)[2])


def on_fashion(prepared: Any) -> Job:
    data, w = load(prepared[0]), prepared[1]
    dropout = jd.Dropout(keep_prob=KEEP_PROB)
    problem = jd.DeepLinear(data.x / data.full_scale, data.y, dropout, weight_decay=1e-4)
    del data

    def claim(step: Any) -> Claim:
        given = Setting(problem.x, problem.y, KEEP_PROB, 1e-4)
        half, twice = (baselines.diverged(w, given, x * step, 32) for x in (0.5, 2))
        text = f"{step:.4f}; {half} runs diverge at half and {twice} at twice"
        return text, half == 0 and 2 * twice > RUNS

    return Job(lambda: jd.stable_step(_KEY, problem, w, batch_size=32).value, None, 0, claim=claim)


def steps_to(_: str) -> Job:
    problem, w0, w = posed(given := Setting(*table("standardised"), 0.6))
    excess, step, steps, observe = 0.02, 0.002, 10_000, functools.partial(jd.risk, problem)
    goal = jd.risk(problem, w) + excess

    def by_runs() -> Any:
        _, risks = baselines.train(w0, given, step, batch_size=32, steps=steps, observe=observe)
        return jnp.interp(-goal, -risks.mean(axis=0), jnp.linspace(steps / 100, steps, 100))

    return Job(lambda: jd.time_to(problem, w0, excess=excess).value / step, by_runs, accuracy=0.2)


def floor(share: float, per_example: bool, _: str) -> Job:
    """At this share of the stable step, where the runs have settled."""
    problem, _, w = posed(given := Setting(*table("standardised"), 0.6), per_example=per_example)
    step = share * float(jd.stable_step(_KEY, problem, w, batch_size=8).value)
    observe = functools.partial(jd.risk, problem)
    options = {"batch_size": 8, "per_example": per_example, "steps": 20_000, "observe": observe}
    w = jd.balancing_rate(problem, w, step_size=step, batch_size=8).weights

    def by_runs() -> Any:
        return baselines.train(w, given, step, **options)[1][:, 30:].mean() - observe(w)

    return Job(
        lambda: jd.noise_floor(_KEY, problem, w, step_size=step, batch_size=8).value, by_runs, 0.1
    )


def balancing(step: float, _: str) -> Job:
    """On whitened digits at width 20, from a minimizer with a little imbalance."""
    data = load_digits()
    target = jd.whiten(data.x, data.y).target
    problem = jd.ShallowLinear(target, 20, jd.Dropout(keep_prob=KEEP_PROB))
    w = jd.sample_minimizer(_KEY, problem, scale_std=0.2)
    given, steps = Setting(8 * jnp.eye(64), 8 * target.T, KEEP_PROB), 100 * int(0.1 / step**2)

    def by_runs() -> Any:
        ends, _ = baselines.train(
            ((w.w1, None), (w.w2, None)), given, step, batch_size=None, steps=steps
        )
        before, after = jd.imbalance(w), jax.vmap(jd.imbalance)((ends[0][0], ends[1][0])).mean(0)
        return (
            -jnp.mean(jnp.log(after / before), where=jnp.abs(before) > jnp.std(before) / 2) / steps
        )

    return Job(lambda: jd.balancing_rate(problem, w, step_size=step).value, by_runs, accuracy=0.15)


_with = functools.partial
CASES = {
    **{
        f"stable-{inputs}": Case(str, _with(brackets, inputs), None, slow=True)
        for inputs in ("whitened", "standardised", "raw")
    },
    **{
        f"stable-batch-{size or 'full'}": Case(str, _with(against_bisection, size), 10, slow=True)
        for size in (1, 32, None)
    },
    "stable-fashion": Case(_fashion, on_fashion, None, max_gigabytes=2.0, slow=True),
    "time-to": Case(str, steps_to, 2),
    **{
        f"floor-{share}" + "-per-example" * each: Case(str, _with(floor, share, each), 2, slow=True)
        for share, each in itertools.product((0.05, 0.25), (False, True))
    },
    "balancing": Case(str, _with(balancing, 0.05), 2, slow=True),
}
