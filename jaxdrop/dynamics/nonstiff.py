"""The start of a flow of fixed length, by Tsit5, for as long as that beats Chebyshev steps.

Until the flow turns stiff, a step of fifth order goes ten times as far as one of second order, for
three times the gradients. Such a step spans several records, which are interpolated.
"""

from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxdrop.dynamics.integrator import Attempt, Integrator, Run
from jaxdrop.numerics.chebyshev import second_order_error

# Three Chebyshev steps cost as much as one of Tsit5, and each has a 27th of its second-order error.
_BREAK_EVEN = 27
# The first steps may be so short that rounding hides either error.
_FIRST_STEPS = 4


class _Memory(NamedTuple):
    """The field, whether Tsit5 is still the cheaper, and where its last step started."""

    field: Any
    cheaper: Bool[Array, ""]
    earlier_time: Float[Array, ""]
    earlier_state: Any
    earlier_field: Any


class NonstiffIntegrator(Integrator):
    """Steps on behalf of a Chebyshev run, whose solver state is the field."""

    final_time: Float[Array, ""] = eqx.field(kw_only=True)

    # Or a step would span several doublings of a mode that leaves a saddle, and lag behind it.
    error_per_move: ClassVar[float] = 2.5e-5

    @classmethod
    def of(
        cls, chebyshev: Integrator, run: Run, final_time: Array
    ) -> tuple["NonstiffIntegrator", Run]:
        """For a `run` that has just started, and its own copy of that."""
        nonstiff = cls(
            chebyshev.coordinates,
            chebyshev.rtol,
            chebyshev.max_steps,
            diffrax.Tsit5(),
            final_time=final_time,
        )
        field = run.solver_state
        # The weights' length alone is no scale if the origin is far from the landscape's features.
        crossing = optax.tree.norm(run.state) / optax.tree.norm(field)
        size = 1e-3 * jnp.where(crossing > 0, jnp.minimum(crossing, final_time), final_time)
        size = jnp.maximum(size, jnp.finfo(size.dtype).tiny)
        memory = _Memory(field, jnp.array(True), run.time, run.state, field)
        return nonstiff, run._replace(step_size=size, solver_state=memory)

    def with_current_bounds(self, run: Run) -> Run:
        return run

    def attempt(self, run: Run, size: Array, curvature: Array) -> Attempt:
        field = run.solver_state.field
        # Tsit5's own state says whether this is its first step, and holds its first stage if not.
        tried = super().attempt(run._replace(solver_state=(False, field)), size, curvature)
        later = tried.solver_state[1]
        change, slopes = (
            optax.tree.sub(tried.state, run.state),
            optax.tree.scale(size, (field, later)),
        )
        chebyshev_error = optax.tree.norm(second_order_error(change, *slopes))
        cheaper = (chebyshev_error > _BREAK_EVEN * tried.error) | (run.steps < _FIRST_STEPS)
        return tried._replace(solver_state=_Memory(later, cheaper, run.time, run.state, field))

    def has_work(self, run: Run) -> Bool[Array, ""]:
        return run.solver_state.cheaper

    def lead(self, early: Run, run: Run, time: Float[Array, ""]) -> tuple[Run, Run]:
        """Step to `time` or past it, if Tsit5 is still the cheaper, and bring `run` along."""

        def steps() -> tuple[Run, Run]:
            later = self.advance(early, time, self.final_time)
            return later, later._replace(
                solver_state=later.solver_state.field, bound_age=jnp.ones_like(time)
            )

        return jax.lax.cond(self.can_step(early) & (early.time < time), steps, lambda: (early, run))

    def state_at(self, early: Run, run: Run, time: Float[Array, ""]) -> Any:
        """The state at a `time` that Tsit5 has passed, or else that of `run`."""

        def interpolated() -> Any:
            field, _, start, earlier, earlier_field = early.solver_state
            k0, k1 = optax.tree.scale(early.time - start, (earlier_field, field))
            return diffrax.ThirdOrderHermitePolynomialInterpolation(
                t0=start, t1=early.time, y0=earlier, y1=early.state, k0=k0, k1=k1
            ).evaluate(time)

        return jax.lax.cond(time < early.time, interpolated, lambda: run.state)
