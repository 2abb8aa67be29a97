"""The simulation by Chebyshev steps.

In float32 the difference of two gradients near the limit is mostly rounding. The displacement then
moves under the gradient's derivative, in which nothing cancels, and the result is `linearised`.
"""

import dataclasses
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxdrop.numerics import trees
from jaxdrop.numerics.chebyshev import Chebyshev
from jaxdrop.numerics.lanczos import top_eigenpair
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.coordinates import AbstractCoordinates
from jaxdrop.rates.simulation.neighbourhood import AbstractNeighbourhood, Estimate

# Displacements, relative to the problem's unit of length.
_PILOT_SIZE, _PROBE_SIZE = 3e-3, 1e-6
# The slowest rate that a window can cover, relative to the largest curvature.
_LEAST_RATE = 1e-9
# A window lasts this many decay times of the slowest mode.
_DECAY_TIMES = 3.0
# Equal steps make a window one fixed function of the Hessian, with exactly its eigenvectors.
# By the last quarter they have shrunk each stiff mode to 0.39^21 = 3e-9 of its size, or to
# 0.59^21 where the problem is so mild that two stages do.
_STEPS_PER_QUARTER = 7
_REFINEMENT = 4
# With fewer than about ten stages, the solver's error depends on their number. That would spoil
# the extrapolation of the measured slope, but not the search for the mode.
_LEAST_STIFFNESS = 40.0
_MAX_WINDOWS = 200
# A gradient is trusted down to this many times its rounding.
_ABOVE_NOISE = 30


class _Window(NamedTuple):
    displacement: Any
    gradient: Any
    norms: Float[Array, " 4"]
    slopes: Float[Array, " 3"]


@dataclasses.dataclass(frozen=True)
class ExplicitNeighbourhood(AbstractNeighbourhood):
    coordinates: AbstractCoordinates
    limit: Any
    # The limit's own tiny gradient. Taking it off makes the limit an exact equilibrium.
    residual: Any
    curvature: Float[Array, ""]
    noise: Float[Array, ""]
    length: Float[Array, ""]
    least_rate: Float[Array, ""]

    @classmethod
    def of(
        cls,
        coordinates: AbstractCoordinates,
        limit: Any,
        units: tuple[Array, Array],
        most_stages: Array | None,
        active: Array,
    ) -> "ExplicitNeighbourhood":
        """It gives up on a rate whose steps would take over `most_stages` gradients."""
        length, gradient_unit = units
        noise = coordinates.gradient_noise(limit) + trees.epsilon(limit) * gradient_unit
        curvature = 1.05 * coordinates.curvature_bound(limit)
        # A step of a window takes about `sqrt(curvature / rate) / 2` gradients.
        share = (
            _LEAST_RATE
            if most_stages is None
            else jnp.maximum(_LEAST_RATE, (2 * most_stages) ** -2)
        )
        least_rate = jnp.where(active, share * curvature, jnp.inf)
        if not tolerances(limit).differences:
            noise += optax.tree.norm(coordinates.gradient(limit))
        return cls(
            coordinates, limit, coordinates.gradient(limit), curvature, noise, length, least_rate
        )

    @property
    def linearised(self) -> bool:
        return not tolerances(self.limit).differences

    def force(self, displacement: Any) -> Any:
        if self.linearised:
            return self.coordinates.hessian_times(self.limit, displacement)
        gradient = self.coordinates.gradient(optax.tree.add(self.limit, displacement))
        return optax.tree.sub(gradient, self.residual)

    def force_noise(self, displacement: Any) -> Float[Array, ""]:
        """A derivative's rounding shrinks with the displacement, as its pull along zeros does."""
        if not self.linearised:
            return self.noise
        size = jnp.maximum(
            optax.tree.norm(displacement) / self.length, trees.epsilon(self.noise) ** 2
        )
        return self.noise * size

    def covers(self, rate: Array) -> Bool[Array, ""]:
        return rate > self.least_rate

    def displaced(self, direction: Any, size: float) -> Any:
        return optax.tree.scale(size * self.length / optax.tree.norm(direction), direction)

    def window(
        self, displacement: Any, duration: Array, refinement: Array | int = 1, stiffness: float = 0
    ) -> _Window:
        """Run for `duration`, with the stages that a step of at least this `stiffness` needs.

        The gradient is averaged over each quarter, to quiet its rounding.
        """

        def field(t: Any, y: Any, args: Any) -> Any:
            return optax.tree.scale(-1, self.force(y))

        term, solver, steps = diffrax.ODETerm(field), Chebyshev(), _STEPS_PER_QUARTER * refinement
        size = duration / jnp.asarray(4 * steps, duration.dtype)
        radius = jnp.maximum(self.curvature, stiffness / size)

        # The solver's last evaluation is dropped, which leaves one copy fewer to compile.
        def step(index: Array, y: Any) -> Any:
            return solver.step(term, 0, size, y, radius, field(0, y, None), False)[0]

        def quarter(y: Any, _: None) -> tuple[Any, Any]:
            later = jax.lax.fori_loop(0, steps, step, y)
            return later, optax.tree.scale(4 / duration, optax.tree.sub(y, later))

        displacement, gradients = jax.lax.scan(quarter, displacement, length=4)
        norms = jax.vmap(optax.tree.norm)(gradients)
        slopes = -jnp.diff(jnp.log(norms)) * 4 / duration
        return _Window(displacement, jax.tree.map(lambda x: x[-1], gradients), norms, slopes)

    def pilot_run(self, key: PRNGKeyArray) -> tuple[Estimate, Bool[Array, ""]]:
        # A symmetric displacement would never excite some modes.
        start = optax.tree.random_like(key, self.limit)
        # With no part along the minimizers, its rounding goes on falling.
        start = self.displaced(self.force(start) if self.linearised else start, _PILOT_SIZE)
        # The true flow: far from the limit, its residual would be a drift that never decays.
        near = dataclasses.replace(self, residual=optax.tree.scale(0, self.residual))

        def escaped(displacement: Any) -> Bool[Array, ""]:
            return ~(optax.tree.norm(displacement) < 10 * _PILOT_SIZE * near.length)

        def going(carry: tuple[Any, Estimate, Array, Array]) -> Bool[Array, ""]:
            displacement, estimate, above_noise, windows = carry
            covered = near.covers(estimate.rate) & (windows < _MAX_WINDOWS)
            return above_noise & ~escaped(displacement) & covered

        def advance(
            carry: tuple[Any, Estimate, Array, Array],
        ) -> tuple[Any, Estimate, Array, Array]:
            displacement, estimate, _, windows = carry
            window = near.window(displacement, _duration(estimate, going(carry)))
            above_noise = window.norms[-1] > _ABOVE_NOISE * near.force_noise(window.displacement)
            rate = jnp.clip(window.slopes[-1], estimate.rate / 8, estimate.rate)
            latest = estimate._replace(direction=window.gradient, rate=rate)
            estimate = optax.tree.where(above_noise, latest, estimate)
            return window.displacement, estimate, above_noise, windows + 1

        unknown = jnp.full_like(near.curvature, jnp.inf)
        carry = (
            start,
            Estimate(start, near.curvature, unknown, jnp.array(self.linearised)),
            jnp.array(True),
            jnp.array(0),
        )
        displacement, estimate, _, _ = jax.lax.while_loop(going, advance, carry)
        return estimate, escaped(displacement)

    def measure(self, estimate: Estimate, active: Bool[Array, ""]) -> Estimate:
        size, duration = _PROBE_SIZE * self.length, _duration(estimate, active)
        mode = top_eigenpair(
            lambda direction: self.window(optax.tree.scale(size, direction), duration).gradient,
            estimate.direction,
            tolerance=tolerances(duration).ritz_vector,
            size=10,
            max_cycles=30,
        )
        start = self.displaced(mode.vector, _PROBE_SIZE)
        refinements = jnp.array([1, _REFINEMENT])
        windows = jax.lax.map(
            lambda n: self.window(start, duration, n, _LEAST_STIFFNESS), refinements
        )
        coarse, fine = windows.slopes[:, -1]
        # The solver is of second order, which gives the error of the finer run.
        stepping = (fine - coarse) / (_REFINEMENT**2 - 1)
        drift = jnp.abs(fine - windows.slopes[1, -2])
        error = jnp.abs(stepping) + drift + mode.residual / jnp.abs(mode.value) * fine
        return Estimate(mode.vector, fine + stepping, error, estimate.linearised)


def _duration(estimate: Estimate, active: Bool[Array, ""]) -> Float[Array, ""]:
    """Under vmap a finished lane runs on; with no time to cover, it holds up no other."""
    return jnp.where(active, _DECAY_TIMES / estimate.rate, 0)
