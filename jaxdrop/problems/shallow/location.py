"""Which minimizer given weights are, if they are one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import linalg, trees
from jaxdrop.numerics.branches import rarely
from jaxdrop.numerics.status import Status, at_precision, first_status
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.shallow.constraints import Constraints
from jaxdrop.problems.shallow.frames import fit_rows
from jaxdrop.problems.shallow.point import Point, nearby_point
from jaxdrop.problems.shallow.shrinkage import Core, Shrinkage, align_ties
from jaxdrop.problems.shallow.weights import Weights

_PROBES = 8
_NEWTON_STEPS = 6


def _with_even_columns(point: Point) -> Point:
    """Project on the frames by Newton's method. At an exact minimizer this takes no step.

    A run stops short along its slowest mode, which is nearly tangent: the columns' lengths are
    then off by little, yet a small zeta_W computed from them would be off by much.
    """
    shrinkage = point.shrinkage

    def excess(frame: Array) -> Float[Array, "1 f"]:
        return jnp.sum(frame**2, axis=0, keepdims=True) / shrinkage.share - 1

    def uneven(carry: tuple[Array, Array]) -> Bool[Array, ""]:
        error = jnp.linalg.norm(excess(carry[0]))
        near = (error > 8 * shrinkage.width * trees.epsilon(error)) & (error < 0.2)
        return near & (shrinkage.penalty > 0) & (carry[1] < _NEWTON_STEPS)

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        frame, count = carry
        constraints = Constraints(Point(shrinkage, frame, point.log_scale))
        later = fit_rows(
            frame + constraints.keep_rows(-frame * excess(frame) / 2), shrinkage.shrunk
        )
        better = jnp.linalg.norm(excess(later)) < jnp.linalg.norm(excess(frame)) / 2
        return jnp.where(better, later, frame), jnp.where(better, count + 1, _NEWTON_STEPS)

    frame, _ = jax.lax.while_loop(uneven, step, (point.frame, jnp.array(0)))
    return Point(shrinkage, frame, point.log_scale)


def _unfitted_squares(
    vectors: Float[Array, "f n"], basis: Float[Array, "n m"], core: Float[Array, "r f"]
) -> Float[Array, " f"]:
    """Each vector's squared length outside the fitted directions, from a few generic probes.

    A difference of squares would lose half the digits, and a full projection costs an SVD.
    """
    probes = trees.generic_like(jnp.zeros((len(basis), _PROBES), basis.dtype))
    fitted = (linalg.transposed(probes) @ basis[:, : len(core)]) @ core
    return jnp.mean((vectors @ probes - fitted.T) ** 2, axis=1)


class Location(NamedTuple):
    """The minimizer that some weights are, their own core, and an estimate of their distance."""

    point: Point
    core: Core
    distance: Float[Array, ""]
    status: Int32[Array, ""]


def locate(shrinkage: Shrinkage, w: Weights) -> Location:
    shrinkage = align_ties(shrinkage, w)
    core = shrinkage.to_core(w)
    point = _with_even_columns(nearby_point(shrinkage, core))
    squared_scale = point.scale[0] ** 2

    def filtered() -> tuple[Array, Array]:
        outgoing = jnp.sum((core[0] - point.frame * point.scale) ** 2, axis=0)
        incoming = jnp.sum((core[1] - point.frame / point.scale) ** 2, axis=0)
        outgoing += _unfitted_squares(w.w2.T, shrinkage.left, core[0])
        incoming += _unfitted_squares(w.w1, shrinkage.right, core[1])
        uneven = (jnp.linalg.norm(point.frame, axis=0) - jnp.sqrt(shrinkage.share)) ** 2
        plain = jnp.sum(incoming + outgoing + 2 * point.cosh[0] * uneven)
        # Judged after balancing, or a unit's long vector would hide any error in its short one.
        balanced = jnp.sum(incoming * squared_scale + outgoing / squared_scale + 2 * uneven)
        return jnp.sqrt(plain), jnp.sqrt(balanced / (2 * jnp.sum(shrinkage.shrunk)))

    def unfiltered() -> tuple[Array, Array]:
        # Without dropout, any factorisation of the product is a minimizer.
        misfit = jnp.linalg.norm(w.w2 @ w.w1 - shrinkage.product())
        size = jnp.linalg.norm(shrinkage.shrunk)
        return misfit / jnp.maximum(optax.tree.norm(w), jnp.sqrt(size)), misfit / size

    distance, defect = rarely(shrinkage.penalty == 0, unfiltered, filtered())
    status = first_status(
        (~jnp.isfinite(defect + shrinkage.penalty), Status.INVALID_INPUT),
        (shrinkage.on_threshold, at_precision(defect.dtype, Status.NOT_EXPONENTIAL)),
        (defect > tolerances(defect).minimizer, Status.NOT_A_MINIMIZER),
    )
    return Location(point, core, distance, status)
