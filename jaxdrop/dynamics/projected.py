"""The gradient flow confined to a convex set.

Its field jumps where a wall is met. A step therefore keeps the walls that hold its start, which is
smooth, and what that misses counts towards the step's error.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxdrop.dynamics.constraints import AbstractConstraint
from jaxdrop.dynamics.integrator import Attempt, Integrator, Run
from jaxdrop.numerics import trees
from jaxdrop.problems.coordinates import AbstractCoordinates


class Confined(AbstractCoordinates):
    """Coordinates whose gradient is the projected one."""

    free: AbstractCoordinates
    constraint: AbstractConstraint

    def gradient(self, state: Any) -> Any:
        gradient = self.free.gradient(state)
        return self.constraint.along(self.constraint.face(state, gradient), state, gradient)

    def expand(self, state: Any) -> Any:
        return self.free.expand(state)

    def units(self, state: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return self.free.units(state)

    def scales(self, state: Any) -> Any:
        return self.free.scales(state)

    def gradient_noise(self, state: Any) -> Float[Array, ""]:
        size = optax.tree.norm(self.free.gradient(state))
        return self.free.gradient_noise(state) + trees.epsilon(state) * size

    def curvature_bound(self, state: Any) -> Float[Array, ""]:
        return self.free.curvature_bound(state) + self.constraint.bending(self.free.gradient(state))


class ProjectedIntegrator(Integrator):
    coordinates: Confined

    def attempt(self, run: Run, size: Array, curvature: Array) -> Attempt:
        free, constraint = self.coordinates.free, self.coordinates.constraint
        face = constraint.face(run.state, free.gradient(run.state))
        terms = self.terms(lambda y: constraint.along(face, y, free.gradient(y)))
        fresh = self.adaptive_solver().init(terms, 0 * size, size, run.state, curvature)
        tried = self.solve(terms, run._replace(solver_state=fresh), size, curvature)

        state = constraint.settle(face, tried.state)
        overshoot = optax.tree.norm(optax.tree.sub(state, tried.state))
        gradient = free.gradient(state)
        still = jax.tree.map(jnp.logical_and, face, constraint.face(state, gradient))
        held_back = optax.tree.sub(*(constraint.along(f, state, gradient) for f in (still, face)))
        missed = overshoot * jnp.minimum(size * curvature, 1) + size / 2 * optax.tree.norm(
            held_back
        )
        return tried._replace(state=state, error=tried.error + missed)
