"""A user's choices for a flow."""

from typing import Any

import diffrax
import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.dynamics.constraints import AbstractConstraint, as_constraint
from jaxdrop.dynamics.integrator import Integrator, Run
from jaxdrop.dynamics.projected import Confined, ProjectedIntegrator
from jaxdrop.numerics import trees
from jaxdrop.numerics.chebyshev import Chebyshev
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.problems.coordinates import plain_coordinates
from jaxdrop.problems.interface import AbstractProblem

DEFAULT_MAX_STEPS = 1_000_000


class Settings(eqx.Module):
    """The choices, before the flow's coordinates and dtype are known."""

    solver: Any
    rtol: Any
    max_steps: Any
    constraint: AbstractConstraint | None

    def __init__(
        self,
        solver: Any = None,
        rtol: ArrayLike | None = None,
        max_steps: Any = DEFAULT_MAX_STEPS,
        constraint: Any = None,
    ) -> None:
        if not isinstance(solver, diffrax.AbstractSolver | None):
            raise ValueError(f"solver must be an instance such as diffrax.Tsit5(), not {solver!r}")
        self.solver = solver
        self.rtol = None if rtol is None else as_scalar("rtol", rtol, 0, 1)
        self.max_steps = np.int32(min(as_count("max_steps", max_steps), 2**30))
        self.constraint = as_constraint(constraint)

    def tolerance(self, dtype: np.dtype) -> Float[Array, ""]:
        default = 3e-7 if dtype == jnp.float64 else 1e-5
        return jnp.asarray(default if self.rtol is None else self.rtol, dtype)

    def start(self, problem: AbstractProblem, w0: Any) -> tuple[Integrator, Run]:
        solver = Chebyshev() if self.solver is None else self.solver
        choices = solver, self.tolerance(trees.dtype_of(w0)), jnp.int32(self.max_steps)
        if self.constraint is None:
            coordinates, state = problem.reduce(w0)
            integrator = Integrator(coordinates, *choices)
            return integrator, integrator.start(state)
        free, state = plain_coordinates(problem, w0)
        integrator = ProjectedIntegrator(Confined(free, self.constraint), *choices)
        return integrator, integrator.start(self.constraint.project(state))
