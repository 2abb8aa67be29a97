"""The spectrum along a run of gradient descent."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32

from jaxdrop.diagnostics.objective import as_objective, flatten
from jaxdrop.diagnostics.spectrum import Search
from jaxdrop.dynamics.stepping import take_steps
from jaxdrop.dynamics.trajectory import DEFAULT_RECORDS
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.problems.curvature.dense import check_dense_size
from jaxdrop.problems.curvature.products import dense_hessian
from jaxdrop.problems.interface import AbstractProblem


class SpectrumTrace(Result):
    """Records of a run. A failed run keeps them, with NaN where a search failed.

    Attributes:
        counts: the step at which each record was taken.
        values: the Hessian's largest eigenvalues there, descending.
        edge_ratios: `step_size * largest / 2`. Above 1, a step is unstable.
        negatives: how many eigenvalues are below rounding's zero; `None` unless `dense`.
        steps: the number of steps taken, or the step at which the run diverged.
    """

    weights: Any
    counts: Int32[Array, " records"]
    losses: Float[Array, " records"]
    values: Float[Array, "records count"]
    edge_ratios: Float[Array, " records"]
    negatives: Int32[Array, " records"] | None
    steps: Int32[Array, ""]

    def detail(self) -> str:
        return f"at step {self.steps}" if self.status == int(Status.DIVERGED) else ""


def _spectrum_trace(
    problem: AbstractProblem,
    w0: Any,
    step_size: Any,
    search: Search | None,
    steps: int,
    records: int,
) -> SpectrumTrace:
    flat = flatten(problem, w0)
    step_size = jnp.asarray(step_size, flat.point.dtype)
    if search is None:
        check_dense_size(len(flat.point), "leave out dense=True")

    def step(_: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        return flat.descend(carry[0], step_size), carry[1]

    def record(count: Array, carry: tuple[Array, Any]) -> tuple[tuple[Array, Any], Any]:
        point, earlier = carry
        if search is not None:
            found, vectors = search.at(flat, point, earlier)
            figures = count, flat.loss(point), found.values, None, found.status
            return (point, jnp.where(found.ok, vectors, 0)), figures
        values = jnp.linalg.eigvalsh(dense_hessian(flat.gradient, point))
        zero = 100 * trees.epsilon(values) * jnp.max(jnp.abs(values))
        negatives = jnp.sum(values < -zero, dtype=jnp.int32)
        return carry, (count, flat.loss(point), values[::-1], negatives, jnp.int32(Status.OK))

    start = flat.point, None if search is None else search.no_vectors(flat.point)
    run = take_steps(
        step, record, lambda carry: trees.all_finite(carry[0]), start, steps=steps, records=records
    )
    counts, losses, values, negatives, statuses = run.records
    status = first_status(
        (~jnp.isfinite(losses[0]), Status.INVALID_INPUT),
        (~run.sound | ~jnp.isfinite(losses).all(), Status.DIVERGED),
        (True, jnp.max(statuses)),
    )
    weights, ratios = flat.expand(nan_if_failed(status, run.carry[0])), step_size * values[:, 0] / 2
    return SpectrumTrace(
        weights, counts, losses, values, ratios, negatives, run.steps, status=status
    )


def spectrum_trace(
    loss: Any,
    w0: Any,
    *,
    step_size: ArrayLike,
    steps: int,
    records: int = DEFAULT_RECORDS,
    count: int = 5,
    tolerance: Any = None,
    dense: bool = False,
    throw: bool = True,
) -> SpectrumTrace:
    """Run gradient descent on `loss`, a function or a problem, and record `top_eigenvalues`.

    Args:
        dense: form the Hessian, for all its eigenvalues and the count of negative ones.

    >>> trace = spectrum_trace(problem, w, step_size=0.1, steps=100, records=3, count=2)
    >>> trace.values.shape, bool(trace.edge_ratios[-1] < 1)
    ((3, 2), True)
    """
    problem, w0 = as_objective(loss, w0)
    return call(
        _spectrum_trace,
        problem,
        w0,
        as_scalar("step_size", step_size),
        None if dense else Search(count, tolerance, problem, w0),
        as_count("steps", steps, least=0),
        as_count("records", records, least=2),
        throw=throw,
    )
