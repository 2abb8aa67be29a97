"""A Hessian that one dense factorisation solves with, and its rate, certified by counting.

Some weights may be eliminated first, where their block of `H + shift` is diagonal. The eigenvalues
under `-shift` are then as many as the negative pivots and the negative eigenvalues of the Schur
complement together (Haynsworth), and no scaling of the weights changes that number (Sylvester).
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.problems.curvature.hessian import AbstractHessian, Factor, Found
from jaxdrop.problems.curvature.inverse import just_above
from jaxdrop.problems.curvature.products import Operator, Vector
from jaxdrop.problems.curvature.stationary import Stationary

# No eigenvalue but the zeros is under the first share of a certified rate; one is under the second.
_CERTIFIED = 0.999, 1.001
# Lanczos on the inverse is quick once the shift is within this factor of the rate.
_BRACKET = 8.0


class Condensed(NamedTuple):
    """`H + shift` after elimination, in scaled units.

    Attributes:
        pivots: the diagonal block. complement: its Schur complement.
        solve: given a solver for the complement and a vector, the solution for the whole.
    """

    pivots: Float[Array, " eliminated"]
    complement: Float[Array, "rest rest"]
    solve: Callable[[Operator, Array], Array]


class AbstractDirect(AbstractHessian):
    """A subclass says how to condense it."""

    @abc.abstractmethod
    def condensed(self, shift: ArrayLike, margin: ArrayLike) -> Condensed:
        """`H + shift`, with the `margin` of `factor`."""

    @abc.abstractmethod
    def own_curvature(self, vector: Vector) -> Float[Array, ""]:
        """What a `margin` of 1 adds to `vector' H vector`."""

    def own_range(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The ends of `own_curvature` over the unit vectors."""
        return jnp.min(self.scales) ** 2, jnp.max(self.scales) ** 2

    def factor(self, shift: ArrayLike, margin: ArrayLike = 0.0, definite: bool = False) -> Factor:
        pivots, complement, solve = self.condensed(shift, margin)
        if definite:
            lower = jax.lax.linalg.cholesky(complement, symmetrize_input=False)
            inner = jax.tree_util.Partial(jax.scipy.linalg.cho_solve, (lower, True))
        else:
            inner = jax.tree_util.Partial(
                jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(complement)
            )
        values = jnp.concatenate([pivots, jnp.linalg.eigvalsh(complement)])
        return Factor(lambda vector: solve(inner, vector), jnp.sum(values < 0, dtype=jnp.int32))

    def _count(self, shift: Array, margin: Array) -> Int32[Array, ""]:
        count = self.factor(shift, margin).count
        assert count is not None
        return count

    def _shift_under(
        self, least: Array, zeros: Array, level: Array, active: Bool[Array, ""]
    ) -> Float[Array, ""]:
        """A number a little under the rate, by bisection between Ostrowski's bounds."""
        low, high = self.own_range()

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
            under = self._count(-middle, -level) <= zeros
            return optax.tree.where(under, (middle, ends[1]), (ends[0], middle))

        # Widened, since elimination is a congruence that the bounds do not know of.
        ends = least * low / _BRACKET**2, high * _BRACKET**2
        ends = jax.lax.while_loop(lambda ends: active & (ends[1] > _BRACKET * ends[0]), halve, ends)
        return 0.9 * ends[0]

    def certified(self, at: Stationary, scaled: Vector, count: int) -> Found:
        """The smallest eigenvalues, however far under the rounding of the largest they are.

        `scaled` has the pivots and the complement's eigenvalues at no shift.
        A margin of minus the zero level puts every zero below any shift, whatever its rounding.
        """
        level, epsilon = at.zero_level, trees.epsilon(at.point)
        zero = jnp.abs(scaled) <= level
        zeros = jnp.sum(zero, dtype=jnp.int32)
        least = jnp.min(scaled, where=~zero, initial=jnp.inf)
        active = at.near & (least >= at.least_gap * level) & jnp.isfinite(least)
        shift = jnp.where(
            zeros > 0, self._shift_under(least, zeros, level, active & (zeros > 0)), 0
        )
        solve = self.factor(-shift, -level).solve
        (values, vectors, residuals), settled = just_above(
            solve, shift, at.point, count, 16 * epsilon, active
        )
        # A zero pivot that is coupled to the rest is a saddle, which the first count finds.
        shifts = -values[0] * jnp.array([0, *_CERTIFIED], level.dtype)
        margins = level * jnp.array([at.least_gap, -1, -1], level.dtype)
        counts = jax.lax.map(
            lambda pair: self._count(*pair), (jnp.where(jnp.isfinite(shifts), shifts, 0), margins)
        )
        rounding = level * jax.vmap(self.own_curvature)(vectors)
        status = first_status(
            (~settled, Status.UNRESOLVED),
            ((counts[1] != zeros) | (counts[2] <= zeros), at_precision(level.dtype, Status.NO_GAP)),
        )
        return Found(
            values=values + rounding,  # what the margin took off
            residuals=residuals,
            rounding=rounding,
            direction=vectors[0],
            least=jnp.where(counts[0] > 0, -1, least),
            zeros=zeros,
            zeros_error=jnp.zeros_like(level),
            trusted_zeros=jnp.int32(0),
            status=status,
        )
