"""The minimizer nearest to given weights, by projected gradient steps along the manifold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxdrop.numerics import linalg, trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.interface import AbstractProblem, as_kind, checked
from jaxdrop.problems.shallow.constraints import Constraints
from jaxdrop.problems.shallow.frames import equalize_columns, fit_rows
from jaxdrop.problems.shallow.outer import outer_zeros
from jaxdrop.problems.shallow.point import nearby_point
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.shrinkage import Shrinkage, align_ties
from jaxdrop.problems.shallow.tangent import filtered_tangent, unfiltered_tangent
from jaxdrop.problems.shallow.unfiltered import Factorization
from jaxdrop.problems.shallow.weights import Weights

_MAX_ITERATIONS = 2000
_MAX_CORRECTIONS = 200
_FIRST_ALTERNATIONS = 20


class NearestMinimizer(Result):
    """The nearest minimizer's `weights`, and the Euclidean `distance` to it."""

    weights: Weights
    distance: Float[Array, ""]


class _Iterate(NamedTuple):
    weights: Weights
    distance: Float[Array, ""]
    pull: Weights  # the tangent part of the way to the given weights


class _Search(NamedTuple):
    best: _Iterate
    step: Float[Array, ""]
    iterations: Int[Array, ""]


def _onto_frames(shrinkage: Shrinkage, w: Weights, first: Array) -> tuple[Weights, Callable]:
    """A minimizer near `w`, and the projection on its tangent space."""
    point = nearby_point(shrinkage, shrinkage.to_core(w))

    def alternate(_: Array, frame: Array) -> Array:
        lengths = jnp.linalg.norm(frame, axis=0, keepdims=True)
        return fit_rows(linalg.divide_or_zero(frame, lengths, lengths > 0), shrinkage.shrunk)

    # The rotations always land on a frame, but from afar not on a near one.
    frame = jax.lax.fori_loop(0, jnp.where(first, _FIRST_ALTERNATIONS, 0), alternate, point.frame)
    point = eqx.tree_at(lambda p: p.frame, point, equalize_columns(frame))
    return point.weights(), lambda change: filtered_tangent(point, Constraints(point), change)


def _onto_factorizations(
    shrinkage: Shrinkage, w: Weights, first: Array
) -> tuple[Weights, Callable]:
    """The same without dropout, by Levenberg-Marquardt steps on the product."""
    product = shrinkage.product()

    def misfit(w: Weights) -> Float[Array, ""]:
        return jnp.linalg.norm(product - w.w2 @ w.w1)

    def off(carry: tuple[Weights, Array]) -> Bool[Array, ""]:
        w, count = carry
        rounding = 4 * trees.epsilon(w) * jnp.linalg.norm(w.w1) * jnp.linalg.norm(w.w2)
        return (shrinkage.penalty == 0) & (misfit(w) > rounding) & (count < _MAX_CORRECTIONS)

    def correct(carry: tuple[Weights, Array]) -> tuple[Weights, Array]:
        w, count = carry
        move = Factorization(shrinkage, w).least_change(product - w.w2 @ w.w1, misfit(w))
        return optax.tree.add(w, move), count + 1

    w, _ = jax.lax.while_loop(off, correct, (w, jnp.array(0)))
    fits = misfit(w) <= tolerances(product).minimizer * jnp.linalg.norm(product)
    w = optax.tree.scale(jnp.where(fits, 1, jnp.nan), w)
    return w, lambda change: unfiltered_tangent(Factorization(shrinkage, w), change)


def _nearest_minimizer(problem: ShallowLinear, goal: Weights) -> NearestMinimizer:
    shrinkage = align_ties(problem.shrinkage(goal.w1.dtype)[0], goal)
    epsilon = trees.epsilon(goal)
    rounding = 16 * epsilon * (optax.tree.norm(goal) + jnp.sqrt(jnp.sum(shrinkage.shrunk)))

    def land(onto: Callable, w: Weights, first: Array) -> _Iterate:
        w, tangent = onto(shrinkage, w, first)
        gap = optax.tree.sub(goal, w)
        return _Iterate(w, optax.tree.norm(gap), tangent(gap))

    def settled(iterate: _Iterate, tolerance: float) -> Bool[Array, ""]:
        return optax.tree.norm(iterate.pull) <= tolerance * iterate.distance + rounding

    def going(search: _Search) -> Bool[Array, ""]:
        done = settled(search.best, epsilon**0.5) | ~(search.step > epsilon**0.5)
        return (search.iterations == 0) | (~done & (search.iterations < _MAX_ITERATIONS))

    def improve(search: _Search) -> _Search:
        best, first = search.best, search.iterations == 0
        w = optax.tree.add_scale(best.weights, search.step, best.pull)
        trial = jax.lax.cond(
            shrinkage.penalty == 0,
            lambda: land(_onto_factorizations, w, first),
            lambda: land(_onto_frames, w, first),
        )
        better = trial.distance <= best.distance + rounding
        # Barzilai and Borwein's step: far from the manifold, its curvature slows a unit step.
        relief = optax.tree.sub(best.pull, trial.pull)
        step = search.step * optax.tree.vdot(best.pull, relief) / optax.tree.vdot(relief, relief)
        step = jnp.where(step > 0, jnp.minimum(step, 1e3), jnp.where(first, 1, 2 * search.step))
        step = jnp.where(better, step, search.step / 4)
        return _Search(optax.tree.where(better, trial, best), step, search.iterations + 1)

    unknown = _Iterate(goal, jnp.full_like(rounding, jnp.inf), optax.tree.scale(0, goal))
    start = _Search(unknown, jnp.zeros_like(rounding), jnp.array(0))
    best = jax.lax.while_loop(going, improve, start).best
    # The distance is stationary, so its error is of second order in what pull is left.
    found = jnp.isfinite(best.distance) & settled(best, epsilon**0.3)
    status = first_status(
        (~jnp.isfinite(rounding + shrinkage.penalty) | (shrinkage.rank == 0), Status.INVALID_INPUT),
        (~found, Status.UNRESOLVED),
        (outer_zeros(shrinkage) > 0, Status.EXTRA_ZEROS),
    )
    return NearestMinimizer(*nan_if_failed(status, (best.weights, best.distance)), status=status)


def nearest_minimizer(problem: AbstractProblem, w: Any, *, throw: bool = True) -> NearestMinimizer:
    """The orthogonal projection of `w` on the manifold of minimizers.

    Far from the manifold there can be several local answers; the result is then one of them,
    and its distance an upper bound.

    >>> slowest = jd.slowest_mode(problem, w).direction
    >>> moved = jax.tree.map(lambda a, b: a + 0.01 * b, w, slowest)
    >>> print(f"{jd.nearest_minimizer(problem, moved).distance:.6f}")
    0.010000
    """
    problem = as_kind(ShallowLinear, problem, "take the limit of gradient_flow")
    return call(_nearest_minimizer, problem, checked(problem, w), throw=throw)


def distance_to_minimizers(problem: AbstractProblem, w: Any) -> Float[Array, ""]:
    """`nearest_minimizer(problem, w).distance`: what the published theorem bounds.

    >>> start = jd.sample_weights(key, problem, std=0.01, around=w)
    >>> run = jd.gradient_flow(problem, start, t1=50.0, observe=jd.distance_to_minimizers)
    >>> print(run.observed[-1] < 1e-3 * run.observed[0])
    True
    """
    return nearest_minimizer(problem, w).distance
