"""The simulation by implicit Euler steps, which may be as long as the slowest mode's time.

Each step is a Newton iteration whose residual is the gradient. The problem's factorisation only
proposes the corrections: a wrong one fails to converge, and cannot give a wrong rate.

A step of length h shrinks a mode by exactly `1 + h rate`, so there is no stepping error. The mode
is sought under the derivative of the gradient, and then timed under the gradient itself, unless
rounding would swamp the difference of two gradients. It is then `linearised` throughout.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxdrop.numerics import trees
from jaxdrop.numerics.lanczos import top_eigenpair
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.coordinates import AbstractCoordinates
from jaxdrop.problems.curvature.hessian import AbstractHessian
from jaxdrop.problems.curvature.products import Operator, Vector
from jaxdrop.problems.curvature.scaling import scaled_length
from jaxdrop.rates.simulation.neighbourhood import AbstractNeighbourhood, Estimate

_NEWTON_STEPS, _NEWTON_TOLERANCE = 6, 1e-5
# The pilot run takes a few steps of each length, and then longer ones.
_PILOT_STEPS, _PILOT_GROWTH, _PILOT_LENGTHS = 4, 16, 64
# It has seen every mode once the displacement has shrunk this far.
_PILOT_DECAY = 1e-12
# Steps and their length in decay times. A window to isolate the mode favours a third of its rate.
_ISOLATING, _TIMING = (3, 1.5), (6, 0.5)
# The nonlinear timing stands if its relative error is under this.
_NONLINEAR_ERROR = 2e-4


class _Window(NamedTuple):
    """Where some steps ended, their moves, and the last Newton correction over its move."""

    displacement: Vector
    moves: Float[Array, "steps n"]
    defect: Float[Array, ""]


@dataclasses.dataclass(frozen=True)
class ImplicitNeighbourhood(AbstractNeighbourhood):
    """It works on flat vectors.

    Attributes:
        residual: the limit's own tiny gradient.
        blur: how far rounding and that gradient move the scaled Hessian's eigenvalues.
    """

    curvature: AbstractHessian
    gradient: Operator
    limit: Vector
    residual: Vector
    scales: Vector
    blur: Float[Array, ""]
    active: Bool[Array, ""]
    unravel: Callable[[Array], Any]

    @classmethod
    def of(
        cls,
        coordinates: AbstractCoordinates,
        state: Any,
        curvature: AbstractHessian,
        active: Array,
    ) -> "ImplicitNeighbourhood":
        gradient, limit, unravel = coordinates.flattened(state)
        scales, residual = curvature.scaling().scales, gradient(limit)
        slope = jnp.linalg.norm(residual / scales) / scaled_length(scales, limit)
        blur = 10 * trees.epsilon(limit) + slope
        return cls(curvature, gradient, limit, residual, scales, blur, active, unravel)

    def covers(self, rate: Array) -> Bool[Array, ""]:
        return self.active & (rate > 0)

    def _size(self, displacement: Vector) -> Float[Array, ""]:
        return jnp.linalg.norm(self.scales * displacement)

    def _linear_force(self, displacement: Vector) -> Vector:
        return jax.jvp(self.gradient, (self.limit,), (displacement,))[1]

    def _solver(self, length: Array) -> Operator:
        return self.curvature.factor(1 / length, self.blur, definite=True).solve

    def _window(
        self, force: Operator, solve: Operator, start: Vector, length: Array, steps: int
    ) -> _Window:
        def step(here: Vector, unused: None) -> tuple[Vector, tuple[Vector, Array]]:
            def correct(carry: tuple[Vector, Array, Array]) -> tuple[Vector, Array, Array]:
                move, _, count = carry
                correction = solve(move / length + force(here + move))
                move -= correction
                return move, jnp.linalg.norm(correction) / jnp.linalg.norm(move), count + 1

            move, defect, _ = jax.lax.while_loop(
                lambda carry: (carry[1] > _NEWTON_TOLERANCE) & (carry[2] < _NEWTON_STEPS),
                correct,
                (jnp.zeros_like(here), jnp.ones_like(length), jnp.int32(0)),
            )
            return here + move, (move, defect)

        end, (moves, defects) = jax.lax.scan(step, start, length=steps)
        return _Window(end, moves, defects[-1])

    def pilot_run(self, key: PRNGKeyArray) -> tuple[Estimate, Bool[Array, ""]]:
        # Every mode starts with a like share of the scaled gradient.
        start = jax.random.normal(key, self.limit.shape, self.limit.dtype) / self.scales
        blank = jnp.full_like(self.blur, jnp.nan)

        def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            here, length, estimate, _, _, count = carry
            window = self._window(
                self._linear_force, self._solver(length), here, length, _PILOT_STEPS
            )
            before, last = jnp.linalg.norm(window.moves[-2:] / self.scales[None], axis=1)
            size = self._size(window.displacement)
            above_noise = last / length > 10 * self.blur * size
            rate = (before / last - 1) / length
            latest = estimate._replace(direction=window.moves[-1], rate=rate)
            # A mode that grows too fast for this step has no Cholesky factor.
            escaped = jnp.isnan(size) | (above_noise & (rate * length < -0.1))
            going = above_noise & ~escaped & (size > _PILOT_DECAY * self._size(start))
            estimate = optax.tree.where(above_noise & (rate > 0), latest, estimate)
            return window.displacement, _PILOT_GROWTH * length, estimate, going, escaped, count + 1

        first = Estimate(start, blank, jnp.full_like(blank, jnp.inf), jnp.array(True))
        carry = (
            start,
            1 / jnp.max(self.scales) ** 2,
            first,
            self.active,
            jnp.array(False),
            jnp.int32(0),
        )
        _, _, estimate, going, escaped, _ = jax.lax.while_loop(
            lambda carry: carry[3] & (carry[5] < _PILOT_LENGTHS), advance, carry
        )
        return estimate._replace(rate=jnp.where(going, blank, estimate.rate)), escaped

    def _timed(self, direction: Vector, rate: Array) -> tuple[Array, Array, Bool[Array, ""]]:
        """The rate along `direction`, its error, and whether it had to be linearised."""
        steps, length = _TIMING[0], _TIMING[1] / rate
        solve, scaled_rate = self._solver(length), rate / self._size(direction) ** 2
        # As large as rounding asks, yet so small that the limit's factorisation still serves.
        share = jnp.minimum(jnp.sqrt(self.blur / scaled_rate), 0.03 * jnp.sqrt(scaled_rate))
        start = share * scaled_length(self.scales, self.limit) / self._size(direction) * direction

        def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            def force(displacement: Vector) -> Vector:
                return jax.lax.cond(
                    carry[2] > 0,
                    self._linear_force,
                    lambda y: self.gradient(self.limit + y) - self.residual,
                    displacement,
                )

            window = self._window(force, solve, start, length, steps)
            moves = jnp.linalg.norm(window.moves, axis=1)
            rates = (moves[:-1] / moves[1:] - 1) / length
            # What is left of a drift that falls with the displacement, and of Newton's iteration.
            error = 2 * jnp.ptp(rates[-3:]) + 3 * window.defect**2 * jnp.abs(rates[-1])
            return rates[-1], error, carry[2] + 1

        def coarse(carry: tuple[Array, Array, Array]) -> Bool[Array, ""]:
            return ~(carry[1] <= _NONLINEAR_ERROR * carry[0]) & (carry[2] < 2)

        skipped = jnp.int32(not tolerances(rate).differences)
        found, error, attempts = jax.lax.while_loop(coarse, attempt, (rate, rate, skipped))
        return found, error + self.blur / scaled_rate * rate, attempts > 1

    def measure(self, estimate: Estimate, active: Bool[Array, ""]) -> Estimate:
        steps, length = _ISOLATING[0], _ISOLATING[1] / estimate.rate
        solve = self._solver(length)
        mode = top_eigenpair(
            lambda start: -self._window(self._linear_force, solve, start, length, steps).moves[-1],
            jnp.where(active, estimate.direction, jnp.nan),
            tolerance=tolerances(length).ritz_vector,
            size=16,
            max_cycles=30,
        )
        # One more window takes out what Lanczos has left of the stiff modes and of the zeros.
        moves = self._window(self._linear_force, solve, mode.vector, length, 2).moves
        lengths = jnp.linalg.norm(moves, axis=1)
        rate, error, linearised = self._timed(
            moves[1] / lengths[1], (lengths[0] / lengths[1] - 1) / length
        )
        return Estimate(mode.vector, rate, error + mode.residual / mode.value * rate, linearised)
