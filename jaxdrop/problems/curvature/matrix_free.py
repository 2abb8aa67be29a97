"""The Hessian by its products alone.

Lanczos proposes the smallest eigenvalues, and drops each zero that rounding brings back. A
polynomial then damps everything from the smallest of them upwards, out of a few generic vectors.
What remains must be null, which certifies that nothing smaller was missed, and its rank counts the
zeros. All that is done on the scaled Hessian. If the weights' scales differ, the eigenvalues of the
Hessian itself then come from its inverse, by conjugate gradients.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.numerics.damping import damped
from jaxdrop.numerics.lanczos import ritz_pairs, top_eigenpair
from jaxdrop.numerics.linalg import divide_or_zero
from jaxdrop.numerics.status import Status, at_precision, first_status, worst_status
from jaxdrop.problems.curvature.hessian import MOST_CG_STEPS, AbstractHessian, Factor, Found
from jaxdrop.problems.curvature.inverse import just_above
from jaxdrop.problems.curvature.products import Operator, Vector, hessian_rows
from jaxdrop.problems.curvature.scaling import equilibrate, spread
from jaxdrop.problems.curvature.stationary import Stationary

DEFAULT_COUNT = 6
_MAX_CYCLES = 2000
# The polynomial for a smaller scaled eigenvalue would take over half a million products.
_LEAST_DAMPED = 5e-10
# Generic vectors that count the zeros; fewer serve to certify a rate.
_PROBES, _PROBES_FOR_A_RATE = 32, 3
# Conjugate gradients take the root of the scaled condition number, and an explicit solver that of
# the whole. From this spread on, that makes up for their several solves a step.
_SPREAD_WORTH_SOLVING = 1e4
_COST_IF_SPREAD, _COST_OTHERWISE = 500.0, 25_000.0
# Three such solves in a row reach rounding.
_ROUGH_RESIDUAL = 5e-6


def _damped(operator: Operator, start: Array, low: Array, high: Array, active: Array) -> Array:
    """So far that what is left adds less than rounding to a quadratic form."""
    return damped(
        operator, start, low, high, (trees.epsilon(start) / start.shape[-1]) ** 0.5, active
    )


def _row_space(null: Float[Array, "probes n"]) -> tuple[Float[Array, "probes n"], Array, Array]:
    """Orthonormal rows, then zeros; and the dimension that generic vectors were projected on.

    That is exact if there were more of them, and else an estimate with its standard error.
    """
    squares, mixes = jnp.linalg.eigh(null @ null.T)
    real = squares > trees.epsilon(null) ** 0.5
    rank, estimate = jnp.sum(real, dtype=jnp.int32), jnp.maximum(jnp.mean(squares), len(null))
    basis = divide_or_zero(mixes.T @ null, jnp.sqrt(jnp.abs(squares))[:, None], real[:, None])
    dimension, error = optax.tree.where(
        rank < len(null),
        (rank, jnp.zeros_like(estimate)),
        (jnp.round(estimate).astype(jnp.int32), jnp.sqrt(2 * estimate / len(null))),
    )
    return basis[::-1], dimension, error


def _solved(operator: Operator, vector: Vector, tolerance: float = 0.0) -> Vector:
    size = jnp.max(jnp.abs(vector))
    unit = divide_or_zero(vector, size, size != 0)
    tolerance = max(tolerance, _solver_noise(vector))
    return size * cg(operator, unit, tol=tolerance, maxiter=MOST_CG_STEPS)[0]


def _solver_noise(like: Array) -> float:
    return trees.epsilon(like) ** (2 / 3)


class _Pass(NamedTuple):
    """What one run of Lanczos found, and the top of the spectrum that it worked on."""

    found: Found
    top: Float[Array, ""]


@dataclasses.dataclass(frozen=True)
class MatrixFree(AbstractHessian):
    """It solves by conjugate gradients, and cannot count."""

    tolerance: float = dataclasses.field(default=0.0, kw_only=True)

    @classmethod
    def at(cls, gradient: Operator, point: Vector) -> "MatrixFree":
        return cls(gradient, point, equilibrate(gradient, point).scales)

    @property
    def cost(self) -> Float[Array, ""]:
        cost = jnp.where(
            spread(self.scales) > _SPREAD_WORTH_SOLVING, _COST_IF_SPREAD, _COST_OTHERWISE
        )
        return cost.astype(self.point.dtype)

    def for_iteration(self) -> "MatrixFree":
        return dataclasses.replace(self, tolerance=_ROUGH_RESIDUAL)

    def factor(self, shift: ArrayLike, margin: ArrayLike = 0.0, definite: bool = False) -> Factor:
        added = shift + margin * self.scales**2
        scales = jnp.sqrt(self.scales**2 + jnp.abs(shift))

        def operator(vector: Array) -> Array:
            return (self.times(vector / scales) + added * vector / scales) / scales

        return Factor(
            lambda vector: _solved(operator, vector / scales, self.tolerance) / scales, None
        )

    def _scaled_rows(self, rows: Float[Array, "k n"], scales: Vector) -> Float[Array, "k n"]:
        return hessian_rows(self.gradient, self.point, rows / scales[None]) / scales[None]

    def _lanczos(
        self, at: Stationary, scales: Vector, count: int, known: Float[Array, "k n"]
    ) -> _Pass:
        """The scaled eigenvalues, times the top scale squared. `known` is shifted to the top."""
        level, epsilon, generic = at.zero_level, trees.epsilon(scales), trees.generic_like(scales)
        top = top_eigenpair(lambda v: self.times(v / scales) / scales, generic, tolerance=0.1)
        bound = 1.1 * (jnp.abs(top.value) + top.residual)

        def shift(rows: Array) -> Array:
            return 1.5 * bound * (rows @ known.T) @ known

        def operator(vector: Array) -> Array:
            return self.times(vector / scales) / scales + shift(vector)

        def row_operator(rows: Array) -> Array:
            return self._scaled_rows(rows, scales) + shift(rows)

        def padded(values: Array) -> Array:
            return jnp.where((jnp.abs(values) <= level) | (values > bound), jnp.inf, values)

        def allowed(values: Array) -> Array:
            return epsilon**0.5 * jnp.abs(values) + level

        def unsettled(values: Array, residuals: Array) -> Array:
            values, residuals = padded(values[:count]), residuals[:count]
            return at.near & (values[0] > 0) & jnp.any(residuals > allowed(values) / 2)

        size = 2 * max(2 * count, 20)
        values, vectors, _ = ritz_pairs(
            operator, generic, unsettled=unsettled, size=size, max_cycles=_MAX_CYCLES, rank=padded
        )
        values, vectors = values[:count], vectors[:count]
        residuals = jnp.linalg.norm(row_operator(vectors) - values[:, None] * vectors, axis=1)
        values = padded(values)
        settled = jnp.all(residuals <= 10 * allowed(values))

        active = at.near & settled & jnp.isfinite(values[0]) & (values[0] >= at.least_gap * level)
        active &= values[0] >= _LEAST_DAMPED * bound
        probes = trees.generic_rows(generic, _PROBES if count > 1 else _PROBES_FOR_A_RATE)
        high = bound * (1.6 if len(known) else 1)
        null = _damped(row_operator, probes, 0.9 * values[0], high, active)
        clean = jnp.abs(jnp.vdot(null, row_operator(null))) <= level * (jnp.vdot(null, null) + 1)
        _, zeros, zeros_error = _row_space(null)
        unit = jnp.max(scales) ** 2
        found = Found(
            values=unit * values,
            residuals=unit * residuals,
            rounding=jnp.full_like(values, unit * level),
            direction=vectors[0],
            least=values[0],
            zeros=zeros + jnp.round(jnp.sum(known**2)).astype(jnp.int32),
            zeros_error=zeros_error,
            trusted_zeros=jnp.int32(0),
            status=first_status(
                (~settled, Status.UNRESOLVED),
                (~clean | ~active, at_precision(level.dtype, Status.NO_GAP)),
            ),
        )
        return _Pass(found, bound)

    def _by_inverse(self, at: Stationary, scaled: _Pass, count: int, active: Array) -> Found:
        """It projects the zeros out, so they must be few enough to list."""
        scales, least, epsilon = self.scales, scaled.found.least, trees.epsilon(self.scales)
        active &= scaled.found.zeros <= 2 * _PROBES
        any_zeros = active & (scaled.found.zeros > 0)

        def damp(_: Array, rows: Array) -> Array:
            return _damped(
                lambda rows: self._scaled_rows(rows, scales),
                rows,
                0.9 * least,
                scaled.top,
                any_zeros,
            )

        # Twice, since unscaling magnifies what is left.
        probes = trees.generic_rows(trees.generic_like(scales), min(2 * _PROBES, len(scales)))
        null = jax.lax.fori_loop(0, jnp.where(any_zeros, 2, 0), damp, probes)
        null, zeros, zeros_error = _row_space(jnp.where(any_zeros, null, 0))
        order = jnp.argsort(scales)  # Householder is accurate row by row if the large come first
        basis = jnp.linalg.qr((null / scales[None]).T[order])[0][jnp.argsort(order)]
        basis = jnp.where(null.any(axis=1)[None], basis, 0)

        def solve(vector: Array) -> Array:
            vector = (vector - basis @ (vector @ basis)) / scales
            vector = vector - (null @ vector) @ null
            vector = _solved(lambda v: self.times(v / scales) / scales, vector) / scales
            return vector - basis @ (vector @ basis)

        active &= zeros_error == 0
        (values, vectors, residuals), settled = just_above(
            lambda vector: solve(jnp.where(active, vector, 0)),
            jnp.zeros_like(least),
            scales,
            count,
            _solver_noise(scales),
            active,
        )
        rounding = at.zero_level * jnp.sum((vectors * scales[None]) ** 2, axis=1)
        # How far rounding may have turned the null space.
        turn = jnp.where(zeros > 0, epsilon / least * jnp.sqrt(spread(scales)), 0)
        status = first_status(
            (~active | (turn > at.least_gap**-0.5), at_precision(least.dtype, Status.NO_GAP)),
            (~settled, Status.UNRESOLVED),
        )
        return scaled.found._replace(
            values=values,
            residuals=residuals,
            rounding=rounding + turn**2 * values,
            direction=vectors[0],
            zeros=zeros,
            zeros_error=zeros_error,
            status=worst_status(scaled.found.status, status),
        )

    def eigenvalues(self, at: Stationary, count: int | None, known: Float[Array, "k n"]) -> Found:
        count, level = count or DEFAULT_COUNT, at.zero_level

        def resolved(found: Found) -> Bool[Array, ""]:
            return at.near & (found.least >= at.least_gap * level) & (found.status == 0)

        def again(carry: tuple[_Pass, Int32[Array, ""]]) -> Bool[Array, ""]:
            """Too many zeros to list. One scale will do if, by Ostrowski, it can hide nothing."""
            (found, _), passes = carry
            visible = found.least / spread(self.scales) > 10 * level
            many = at.graded & resolved(found) & (found.zeros > _PROBES)
            return (passes == 0) | ((passes == 1) & many & visible)

        def one_pass(carry: tuple[_Pass, Int32[Array, ""]]) -> tuple[_Pass, Int32[Array, ""]]:
            scales = jnp.where(carry[1] == 0, self.scales, jnp.max(self.scales))
            uniform = ~at.graded | (carry[1] > 0)
            return self._lanczos(at, scales, count, jnp.where(uniform, known, 0)), carry[1] + 1

        number, row, whole = jnp.zeros_like(level), jnp.zeros(count, level.dtype), jnp.int32(0)
        blank = Found(row, row, row, self.point, number, whole, number, whole, whole)
        last, passes = jax.lax.while_loop(again, one_pass, (_Pass(blank, number), whole))
        unscale = at.graded & (passes == 1) & resolved(last.found)
        return jax.lax.cond(
            unscale, lambda: self._by_inverse(at, last, count, unscale), lambda: last.found
        )
