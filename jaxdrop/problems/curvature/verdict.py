"""Whether what an eigensolver found is a rate. It is the same for every solver and every size."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import trees
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.curvature.hessian import AbstractHessian, Found
from jaxdrop.problems.curvature.products import Operator, Vector, hessian_rows, hessian_times
from jaxdrop.problems.curvature.stationary import Stationary

_RETURN_STEPS = 24
# How many times its uncertainty a figure must be to count as not zero.
_SIGNIFICANT = 100
# The share of itself by which a rate may change in one more Newton step.
_MOST_CHANGE = 1e-2


def _has_kink(at: Stationary) -> Bool[Array, ""]:
    """Whether the gradient's departure from its tangent fails to shrink with the square."""
    direction = trees.generic_like(at.point) / at.scales
    reach = trees.epsilon(direction) ** (1 / 3) * at.length / at.size(direction)
    steps = reach * jnp.array([1, -1, 0, 1, -1, 1 / 8, -1 / 8], direction.dtype)

    def probe(moving: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        """The first two find the weights under a `stop_gradient`, which no flow moves."""
        step, all_move = row
        gradient = at.gradient(at.point + step * jnp.where(moving | all_move, direction, 0))
        return moving | (all_move & (gradient != 0)), gradient

    moving, gradients = jax.lax.scan(probe, ~at.idle, (steps, jnp.arange(len(steps)) < 2))
    steps, gradients, direction = steps[2:], gradients[2:], jnp.where(moving, direction, 0)
    tangents = gradients[:1] + jnp.outer(steps, at.hessian(direction))
    far, close = jax.vmap(at.steepness)(gradients - tangents)[1:].reshape(2, 2).sum(axis=1)
    return ~((close <= far / 20) | (close <= _SIGNIFICANT * at.noise))


def _curvatures(at: Stationary, points: Float[Array, "k n"], along: Float[Array, "k n"]) -> Array:
    def of(pair: tuple[Array, Array]) -> Array:
        return pair[1] @ hessian_times(at.gradient, *pair)

    return jax.lax.map(of, (points, along))


def _is_curved(at: Stationary, null: Vector, least: Array) -> Bool[Array, ""]:
    """Whether a supposed zero has the same tiny curvature all around, as nearly equal columns give.

    Along true minimizers it changes with the point by far more than its value.
    """
    generic, samples = trees.generic_like(null), 4
    step = trees.epsilon(null) ** 0.5 * at.length / at.size(generic / at.scales) / at.scales
    points = at.point[None] + step[None] * trees.generic_rows(generic, samples)
    lengths = 1 + jnp.arange(samples, dtype=null.dtype) / 7  # each rounds in its own way
    found = _curvatures(at, points, jnp.outer(lengths, null)) / lengths**2
    impurity = (at.steepness(at.hessian(null)) ** 2 + (at.zero_level * at.size(null)) ** 2) / least
    return jnp.min(found) > _SIGNIFICANT * (jnp.ptp(found) + impurity)


def _judge_probe(
    at: Stationary, solve: Operator, least: Array, probe: Vector, active: Array
) -> Array:
    """There must be stationary points along the probe's null part, as there are not for `w^4`."""

    def nearer_null(_: Array, vector: Array) -> Array:
        return vector - solve(at.hessian(vector))

    null = jax.lax.fori_loop(0, jnp.where(active, 3, 0), nearer_null, probe / at.scales)
    offset = trees.epsilon(null) ** 0.2 * at.length / at.size(null) * null

    def parts(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        step = solve(carry[1])
        return step, at.hessian(step)

    def sloped(tangent: Array, normal: Array | int) -> Bool[Array, ""]:
        return tangent > _SIGNIFICANT * (normal + at.slope + at.noise)

    def returned(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        offset, tangent, before, steps = carry
        slope = at.gradient(at.point + offset)
        # One solve magnifies the tangent part, and a second removes it. If that part is large, a
        # third must remove its magnified rounding.
        solves = jnp.where(3 * tangent > before, 3, 2)
        step, image = jax.lax.fori_loop(0, solves, parts, (slope, slope))
        tangent, normal = at.steepness(slope - image), at.steepness(image)
        # These steps keep the Hessian at the point. Where they diverge, try nearer to it.
        lost = ~(normal < before) & ~sloped(tangent, normal)
        later = jnp.where(lost, offset / 3, offset - step)
        return later, tangent, jnp.where(lost, jnp.inf, normal), steps + 1

    def undecided(carry: tuple[Array, Array, Array, Array]) -> Bool[Array, ""]:
        _, tangent, normal, steps = carry
        return active & (steps < _RETURN_STEPS) & sloped(tangent + normal, 0)

    far = jnp.full_like(least, jnp.inf)
    carry = jax.lax.while_loop(undecided, returned, (offset, far, far, jnp.int32(0)))
    return first_status(
        (_is_curved(at, null, least), at_precision(least.dtype, Status.NO_GAP)),
        (sloped(carry[1], carry[2]), Status.NOT_EXPONENTIAL),
    )


def _judge_zeros(
    at: Stationary, curvature: AbstractHessian, least: Array, zeros: Array
) -> Int32[Array, ""]:
    """Among several zeros, one probe may be nearly orthogonal to a false one, so it takes two."""
    # A margin between the zeros and the rest keeps a solve from moving far along the former.
    solve = curvature.for_iteration().factor(0.0, jnp.sqrt(at.zero_level * least)).solve

    def going(carry: tuple[Array, Array, Array]) -> Bool[Array, ""]:
        _, status, taken = carry
        return (status == int(Status.OK)) & (taken < jnp.minimum(zeros, 2))

    def judge(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        status = _judge_probe(at, solve, least, carry[0], going(carry))
        return trees.generic_rows(carry[0], 1)[0], status, carry[2] + 1

    start = trees.generic_like(at.point), jnp.int32(Status.OK), jnp.int32(0)
    return jax.lax.while_loop(going, judge, start)[1]


def newton_along(at: Stationary, found: Found) -> Vector:
    """The Newton step within the slowest mode."""
    return found.direction * (found.direction @ at.residual / found.values[0])


def verdict(
    at: Stationary, curvature: AbstractHessian, found: Found, known: Float[Array, "k n"]
) -> Int32[Array, ""]:
    """The first reason, if any, not to trust `found`. The rows of `known` should be null."""
    level, value, dtype = at.zero_level, found.values[0], at.point.dtype
    resolved = at.near & (found.least >= at.least_gap * level) & jnp.isfinite(found.least)
    step = newton_along(at, found)
    remaining = jnp.fmax(at.slope / jnp.abs(found.least), at.size(step))
    # A gradient at its rounding says nothing of the way that is left.
    unfinished = (remaining > tolerances(level).minimizer * at.length) & (at.slope > 10 * at.noise)
    # Close to the bottom of `w^4` the gradient is tiny too, but the curvature keeps falling.
    here, there = _curvatures(
        at, jnp.stack([at.point, at.point - step]), jnp.stack([found.direction] * 2)
    )
    falling = jnp.abs(here - there) > _MOST_CHANGE * value + level * at.size(found.direction) ** 2
    lifted = jnp.array(False)
    if len(known):
        bends = jnp.sum(known * hessian_rows(at.gradient, at.point, known), axis=1)
        lifted = jnp.any(jnp.abs(bends) > at.least_gap * level * jax.vmap(at.size)(known) ** 2)
    trusted = jnp.sum(at.idle, dtype=jnp.int32) + jnp.sum(known.any(axis=1), dtype=jnp.int32)
    trusted = jnp.maximum(trusted, found.trusted_zeros)
    doubtful = not tolerances(level).tells_zeros and found.zeros > trusted
    return first_status(
        (~jnp.isfinite(at.slope + at.length), Status.INVALID_INPUT),
        (_has_kink(at), Status.KINK),
        (~at.near | (found.least < -at.least_gap * level), Status.NOT_A_MINIMIZER),
        (~jnp.isfinite(found.least), Status.NOT_EXPONENTIAL),
        (unfinished, Status.NOT_A_MINIMIZER),
        (~resolved, at_precision(dtype, Status.NO_GAP)),
        (lifted, Status.NOT_A_SYMMETRY),
        (found.status != 0, found.status),
        (
            ~(found.rounding[0] <= tolerances(level).rate_rounding * value),
            at_precision(dtype, Status.NO_GAP),
        ),
        (falling, at_precision(dtype, Status.NOT_EXPONENTIAL)),
        (doubtful, Status.NEEDS_FLOAT64),
        (True, _judge_zeros(at, curvature, found.least, jnp.where(resolved, found.zeros, 0))),
    )
