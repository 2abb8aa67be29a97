"""A user's choices for a flow."""

from typing import Any

import diffrax
import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.dynamics.constraints import AbstractConstraint, as_constraint
from jaxdrop.dynamics.implicit import ImplicitIntegrator, break_even_stages, is_cheap
from jaxdrop.dynamics.integrator import Integrator, Run
from jaxdrop.dynamics.projected import Confined, ProjectedIntegrator
from jaxdrop.numerics import trees
from jaxdrop.numerics.chebyshev import Chebyshev
from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.coordinates import Span
from jaxdrop.problems.interface import AbstractProblem

DEFAULT_MAX_STEPS = 1_000_000
# Implicit steps are so few that this leaves the rate at their limit right to about 1e-5.
_IMPLICIT_RTOL_TO_LIMIT = 1e-5


class Settings(eqx.Module):
    """The choices, before the flow's coordinates and dtype are known.

    A flow to its limit ends early once what it observes has fallen to the `goal`, if it has one.
    """

    solver: Any
    rtol: Any
    max_steps: Any
    constraint: AbstractConstraint | None
    goal: Float[Array, ""] | None

    def __init__(
        self,
        solver: Any = None,
        rtol: ArrayLike | None = None,
        max_steps: Any = DEFAULT_MAX_STEPS,
        constraint: Any = None,
        goal: Array | None = None,
    ) -> None:
        if not isinstance(solver, diffrax.AbstractSolver | None):
            raise ValueError(f"solver must be an instance such as diffrax.Tsit5(), not {solver!r}")
        self.solver = solver
        self.rtol = None if rtol is None else as_scalar("rtol", rtol, 0, 1)
        self.max_steps = np.int32(min(as_count("max_steps", max_steps), 2**30))
        self.constraint, self.goal = as_constraint(constraint), goal

    def tolerance(self, like: Any) -> Float[Array, ""]:
        rtol = tolerances(like).step if self.rtol is None else self.rtol
        return jnp.asarray(rtol, trees.dtype_of(like))

    def start(
        self, problem: AbstractProblem, w0: Any, *, to_limit: bool = False
    ) -> tuple[Integrator | None, ImplicitIntegrator | None, Run]:
        """What takes the steps until the run is stiff, what takes them after, and the run."""
        solver, dtype = Chebyshev() if self.solver is None else self.solver, trees.dtype_of(w0)
        choices = self.tolerance(w0), jnp.int32(self.max_steps), solver
        if self.constraint is not None:
            free, state = problem.coordinates(w0, Span.ALL)
            confined = ProjectedIntegrator(Confined(free, self.constraint), *choices)
            return confined, None, confined.start(self.constraint.project(state))
        coordinates, state = problem.coordinates(w0)
        curvature = coordinates.hessian(state) if self.solver is None else None
        if curvature is None:
            explicit = Integrator(coordinates, *choices)
            return explicit, None, explicit.start(state)
        explicit = Integrator(coordinates, *choices, break_even_stages(curvature))
        loose = to_limit and self.rtol is None
        rtol = jnp.asarray(_IMPLICIT_RTOL_TO_LIMIT, dtype) if loose else explicit.rtol
        implicit = ImplicitIntegrator(
            coordinates, rtol, explicit.max_steps, smooth=curvature.structured
        )
        run = explicit.start(state)
        if not is_cheap(curvature):
            return explicit, implicit, run
        return None, implicit, run._replace(stiff=jnp.array(True))
