"""A second-order Runge-Kutta-Chebyshev solver for diffrax.

The stability polynomial and the error estimate are those of Sommeijer, Shampine and Verwer
(1997), J. Comput. Appl. Math. 88. With T the Chebyshev polynomial of the number of stages,
one step multiplies an eigenmode by `1 - blend + blend T(w0 + w1 z) / T(w0)`. The stages build
the last term by T's three-term recurrence, and the blend restores second order.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxdrop.numerics import trees
from jaxdrop.numerics.solvers import AbstractFirstSameAsLast

# w0 = cosh(_DAMPING / stages). The customary 0.55 lets a stiff mode keep 95% of its size a step,
# which holds the gradient up near an equilibrium. At 3 it keeps 39%, for a fifth more stages.
_DAMPING = 3.0
# The stability interval is at least _REACH (stages^2 - 1).
_REACH = 0.44
_MAX_STAGES = 2**15


def _radius_is_args(t: Any, y: Any, args: Any) -> Any:
    return args


class Chebyshev(AbstractFirstSameAsLast):
    """An explicit solver for stiff equations whose Jacobian has a real spectrum.

    A step of length h takes about `sqrt(h radius / 0.44)` evaluations, where a classical
    explicit method needs a number proportional to `h radius`. The number of stages is dynamic,
    so reverse-mode differentiation cannot pass through this solver.

    Attributes:
        spectral_radius: `(t, y, args) -> radius`, an upper bound on the Jacobian's. By default
            `args` itself is the bound, which is how `gradient_flow` supplies it.

    >>> import diffrax
    >>> solution = diffrax.diffeqsolve(
    ...     diffrax.ODETerm(lambda t, y, args: -jnp.array([1.0, 1e4]) * y),
    ...     jd.Chebyshev(lambda t, y, args: 1e4), t0=0.0, t1=1.0, dt0=0.01, y0=jnp.ones(2))
    >>> print(f"{solution.ys[0, 0]:.4f}")
    0.3679
    """

    spectral_radius: Callable[[Any, Any, Any], Any] = _radius_is_args

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation

    def order(self, terms: Any) -> int:
        return 2

    def error_order(self, terms: Any) -> int:
        return 3

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> tuple[Any, Any, dict[str, Any], Any, Any]:
        control = terms.contr(t0, t1)
        field0 = solver_state
        if made_jump is not False:
            field0 = jax.lax.cond(made_jump, lambda: terms.vf(t0, y0, args), lambda: solver_state)
        slope0 = terms.prod(field0, control)
        stiffness = jnp.asarray((t1 - t0) * self.spectral_radius(t0, y0, args), trees.dtype_of(y0))

        def slope(fraction: Array, change: Any) -> Any:
            return terms.vf_prod(
                t0 + fraction * (t1 - t0), optax.tree.add(y0, change), args, control
            )

        change = _change(slope, slope0, stiffness)
        y1 = optax.tree.add(y0, change)
        field1 = terms.vf(t1, y1, args)
        slope1 = terms.prod(field1, control)
        dense = {"y0": y0, "y1": y1, "k0": slope0, "k1": slope1}
        error = second_order_error(change, slope0, slope1)
        return y1, error, dense, field1, diffrax.RESULTS.successful


def second_order_error(change: Any, slope0: Any, slope1: Any) -> Any:
    """A step's error estimate, from its change and the field at each end times its length."""
    return jax.tree.map(lambda d, a, b: 0.4 * (a + b) - 0.8 * d, change, slope0, slope1)


def _stage_count(stiffness: Float[Array, ""]) -> Int[Array, ""]:
    # Past the cap a step is unstable, and its error estimate makes the controller shorten it.
    needed = jnp.nan_to_num(jnp.ceil(jnp.sqrt(1 + stiffness / _REACH)))
    return jnp.clip(needed, 2, _MAX_STAGES).astype(int)


def _change(slope: Callable[[Array, Any], Any], slope0: Any, stiffness: Float[Array, ""]) -> Any:
    """The change of the state over one step.

    Stages hold differences from the start, so their rounding is relative to the change and not
    to the state: that lets a run close in on an equilibrium.
    """
    dtype = stiffness.dtype
    count = _stage_count(stiffness)
    angle = _DAMPING / count.astype(dtype)
    cosh, sinh = jnp.cosh(angle), jnp.sinh(angle)
    tanh_end = jnp.tanh(jnp.asarray(_DAMPING, dtype))
    first = count.astype(dtype) * tanh_end / sinh  # T'/T at w0
    second = (count.astype(dtype) ** 2 - cosh * first) / sinh**2  # T''/T at w0
    w1, blend = first / second, second / first**2

    def stage(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        change, move = carry
        done = index.astype(dtype)
        ratio = cosh - sinh * jnp.tanh((done + 1) * angle)  # T_index / T_(index + 1) at w0
        push = slope(w1 * done * jnp.tanh(done * angle) / sinh, change)
        move = optax.tree.add_scale(
            optax.tree.scale(2 * cosh * ratio - 1, move), 2 * w1 * ratio, push
        )
        return optax.tree.add(change, move), move

    move = optax.tree.scale(w1 / cosh, slope0)
    return optax.tree.scale(blend, jax.lax.fori_loop(1, count, stage, (move, move))[0])
