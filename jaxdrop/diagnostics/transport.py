"""How the final loss curves as a function of the start: Lemma 2.2 of the thesis, corrected."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.diagnostics.objective import as_objective, flatten
from jaxdrop.dynamics.stepping import take_steps
from jaxdrop.numerics import models, trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_floats, as_scalar
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.problems.interface import AbstractProblem


class Transport(Result):
    """Three matrices times one direction, for the map phi from a run's start to its end.

    Attributes:
        moved: `M = D phi = (I - step H_(T-1)) ... (I - step H_0)`.
        pulled_back: `M' H_T M`.
        hessian: that of `loss(phi(w0))`, which is `M' H_T M + sum_k g_k Hess(phi_k)`.
    """

    moved: Any
    pulled_back: Any
    hessian: Any


def _transport(
    problem: AbstractProblem, w0: Any, direction: Any, step_size: Any, steps: int
) -> Transport:
    flat = flatten(problem, w0)

    def end_of(start: Array) -> Array:
        # Reverse mode keeps the records and one stretch, so this many of them need least memory.
        return take_steps(
            lambda _, point: flat.descend(point, step_size),
            lambda _, point: (point, None),
            trees.all_finite,
            start,
            steps=steps,
            records=math.isqrt(steps) + 2,
        ).carry

    vector = ravel_pytree(direction)[0]
    (end, moved), pull = jax.vjp(lambda w, v: jax.jvp(end_of, (w,), (v,)), flat.point, vector)
    slope, bent = jax.jvp(flat.gradient, (end,), (moved,))
    # `moved` is linear in the direction, so its cotangent there is M'; in the start, Hess(phi).
    pairs = jnp.stack([0 * bent, bent]), jnp.stack([bent, slope])
    (_, hessian), (pulled_back, _) = jax.lax.map(pull, pairs)
    status = first_status((~trees.all_finite((moved, pulled_back, hessian)), Status.DIVERGED))
    return Transport(
        *map(flat.unravel, nan_if_failed(status, (moved, pulled_back, hessian))), status=status
    )


def transport(
    loss: Any, w0: Any, direction: Any, *, step_size: ArrayLike, steps: int, throw: bool = True
) -> Transport:
    """Carry `direction` through `steps` steps of descent. For whole matrices, `vmap` over it.

    >>> print(transport(lambda w: w**2, 1.0, 1.0, step_size=0.25, steps=2).hessian)  # 2 (1/4)^2
    0.125
    """
    problem, w0 = as_objective(loss, w0)
    run = as_scalar("step_size", step_size), as_count("steps", steps, least=0)
    direction = models.as_direction(direction, problem.partition(w0)[0], w0)
    return call(_transport, problem, w0, direction, *run, throw=throw)


def _printed_prediction(values: Array, step_size: Any, steps: int) -> Array:
    def bend(values: Array, _: None) -> tuple[Array, Array]:
        return values / (1 - jnp.asarray(step_size, values.dtype) * values) ** 2, values

    return jax.lax.scan(bend, values, length=steps + 1)[1]


def printed_prediction(values: Any, *, step_size: ArrayLike, steps: int) -> Float[Array, "..."]:
    """The thesis's claim that a step sends an eigenvalue to `value / (1 - step_size value)^2`.

    The claim is false: a quadratic loss has a constant Hessian. This is only for comparison with a
    measured `spectrum_trace`. Returns the values after 0 to `steps` steps.

    >>> print(printed_prediction([1.0], step_size=0.5, steps=1).T)
    [[1. 4.]]
    """
    run = as_scalar("step_size", step_size), as_count("steps", steps, least=0)
    return call(_printed_prediction, as_floats("values", values), *run)
