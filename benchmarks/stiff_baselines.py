"""The shallow flow by the stiff solvers of SciPy and diffrax. Nothing here imports jaxdrop."""

from typing import Any

import diffrax
import jax
import lineax
import numpy as np
import optimistix
import scipy.integrate
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from benchmarks.shallow_baselines import Pair, last, risk


def _field(w: Pair, target: Array, penalty: float) -> Pair:
    return jax.tree.map(lambda slope: -slope, jax.grad(risk)(w, target, penalty))


def scipy_flow(method: str, w0: Pair, target: Array, penalty: float) -> Any:
    """A function of `t1` and `rtol`, on a jitted gradient and a jitted dense Hessian."""
    start, unravel = ravel_pytree(w0)

    def flat(vector: Array) -> Array:
        return ravel_pytree(_field(unravel(vector), target, penalty))[0]

    field, jacobian = jax.jit(flat), jax.jit(jax.jacfwd(flat))

    def solve(t1: float, rtol: float) -> Pair:
        options = {"rtol": rtol, "atol": rtol / 100, "jac": lambda t, y: np.asarray(jacobian(y))}
        solution = scipy.integrate.solve_ivp(
            lambda t, y: np.asarray(field(y)), (0, t1), start, method, t_eval=[t1], **options
        )
        return unravel(solution.y[:, -1])

    return solve


@jax.jit
def kvaerno_flow(w0: Pair, target: Array, penalty: float, t1: float, rtol: float) -> Pair:
    """Kvaerno5, whose Newton steps are by GMRES, so that no Hessian is formed."""
    linear = lineax.GMRES(rtol=1e-3, atol=1e-30, restart=30, max_steps=10)
    newton = diffrax.with_stepsize_controller_tols(optimistix.Newton)(linear_solver=linear)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, w, _: _field(w, target, penalty)),
        diffrax.Kvaerno5(root_finder=newton),
        t0=0.0,
        t1=t1,
        dt0=None,
        y0=w0,
        stepsize_controller=diffrax.PIDController(rtol=rtol, atol=rtol / 100),
        max_steps=None,
        adjoint=diffrax.ForwardMode(),
    )
    return last(solution.ys)
