"""How the rate varies with the minimizer, imbalance and keep probability."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdrop.dynamics.settings import Settings
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_scalar, is_concrete
from jaxdrop.numerics.stages import complete
from jaxdrop.numerics.status import Result, nan_if_failed, worst_status
from jaxdrop.problems.interface import AbstractProblem, as_kind, checked
from jaxdrop.problems.results import Rate
from jaxdrop.problems.shallow.minimizers import sample_minimizer_kernel
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.shrinkage import deficits
from jaxdrop.problems.shallow.weights import Weights, balance_kernel
from jaxdrop.rates.eigenvalue import sharp_rate_kernel
from jaxdrop.rates.verification import rates_from_start

_GRID_POINTS, _PEAKS, _CUTS_PER_PEAK = 129, 5, 32
# Where each point costs a whole flow.
_FLOW_POINTS, _FLOW_CUTS = 10, 10
_GOLDEN_CUT = (3 - 5**0.5) / 2


class RateSpread(Result):
    """The exact rate at each of several random minimizers, and the `Part` that sets each."""

    values: Float[Array, " samples"]
    parts: Int32[Array, " samples"]

    @property
    def minimum(self) -> Float[Array, "*batch"]:
        return jnp.min(self.values, axis=-1)

    @property
    def median(self) -> Float[Array, "*batch"]:
        return jnp.median(self.values, axis=-1)

    @property
    def maximum(self) -> Float[Array, "*batch"]:
        return jnp.max(self.values, axis=-1)


def _keys(key: PRNGKeyArray, samples: int) -> Array:
    return key[None] if as_count("samples", samples) == 1 else jax.random.split(key, samples)


def _rate_spread(keys: Array, problem: ShallowLinear, scale_std: Any) -> RateSpread:
    def rate(key: PRNGKeyArray) -> Rate:
        return sharp_rate_kernel(problem, sample_minimizer_kernel(key, problem, scale_std))

    # One at a time: a batch would run every branch, and wait for its slowest lane.
    rates = jax.lax.map(rate, keys)
    return RateSpread(rates.value, rates.part, status=jnp.max(rates.status))


def rate_spread(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    *,
    samples: int = 32,
    scale_std: ArrayLike = 0.0,
    throw: bool = True,
) -> RateSpread:
    """The exact rate at `samples` draws of `sample_minimizer`. A failed draw is NaN.

    >>> spread = jd.rate_spread(key, problem)
    >>> print(spread.minimum < spread.maximum <= jd.explicit_rate(problem))
    True
    """
    problem = as_kind(ShallowLinear, problem, "use sweep, with several seeds")
    scale_std = as_scalar("scale_std", scale_std, ends="[)")
    return call(_rate_spread, _keys(key, samples), problem, scale_std, throw=throw)


class Slowdown(Result):
    """`value` is `balanced_rate / rate`: how many times slower imbalance makes convergence."""

    value: Float[Array, ""]
    rate: Float[Array, ""]
    balanced_rate: Float[Array, ""]


def _slowdown(problem: ShallowLinear, w: Weights) -> Slowdown:
    both = jax.tree.map(lambda a, b: jnp.stack([a, b]), w, balance_kernel(w))
    rates = jax.lax.map(lambda w: sharp_rate_kernel(problem, w), both)
    rate, balanced_rate = rates.value
    return Slowdown(balanced_rate / rate, rate, balanced_rate, status=worst_status(*rates.status))


def slowdown(problem: AbstractProblem, w: Any, *, throw: bool = True) -> Slowdown:
    """The rate at the minimizer `w` against that at `balance(w)`, which predicts the same.

    >>> print(jd.slowdown(problem, jd.sample_minimizer(key, problem, scale_std=1.0)).value > 1)
    True
    """
    problem = as_kind(
        ShallowLinear, problem, "take sharp_rate at the weights that balancing_rate gives"
    )
    return call(_slowdown, problem, checked(problem, w), throw=throw)


class BestKeepProb(Result):
    """The best keep probability `value` and its `rate`, with the curve that the search traced.

    Attributes:
        keep_probs: where the rate was computed, ascending.
        rates: the rate there; NaN where there is none.
    """

    value: Float[Array, ""]
    rate: Float[Array, ""]
    keep_probs: Float[Array, " n"]
    rates: Float[Array, " n"]


def _first_points(problem: ShallowLinear, low: Array, high: Array) -> Float[Array, " n"]:
    """A grid, and a point between each two keep probabilities at which rho changes.

    The rate is zero at those, so each gap holds a peak, however narrow it is.
    """
    singular = jnp.linalg.svdvals(problem.target)[: problem.width]
    excess = deficits(singular)
    survival = excess / (excess + problem.width * singular)
    edges = jnp.clip(jnp.append(survival, 1) ** (1 / problem.filter.masks_per_path), low, high)
    # An empty gap lends its point to the grid, as a repeated point would pass for a flat top.
    spare = low + (high - low) * (jnp.arange(1, len(edges), dtype=low.dtype) * _GOLDEN_CUT % 1)
    gaps = jnp.where(edges[1:] > edges[:-1], (edges[1:] + edges[:-1]) / 2, spare)
    return jnp.concatenate([jnp.linspace(low, high, _GRID_POINTS, dtype=low.dtype), gaps])


def _next_cut(points: Float[Array, " n"], rates: Float[Array, " n"], turn: Array) -> Array:
    """A golden-section point beside one of the highest peaks; `turn` goes round them."""
    order = jnp.argsort(points)
    points, rates = points[order], jnp.nan_to_num(rates[order], nan=-1)
    peak = (rates >= jnp.pad(rates[:-1], (1, 0))) & (rates > jnp.pad(rates[1:], (0, 1)))
    ranked = jnp.argsort(jnp.where(peak, -rates, jnp.inf))
    index = ranked[turn % jnp.clip(jnp.sum(peak), 1, _PEAKS)]
    widths = jnp.nan_to_num(jnp.pad(jnp.diff(points), 1), nan=0)
    before, after = widths[index], widths[index + 1]
    return points[index] + _GOLDEN_CUT * jnp.where(after > before, after, -before)


def _search(
    problem: AbstractProblem, rate_of: Callable[[Any], tuple[Array, Array]], first: Array, cuts: int
) -> BestKeepProb:
    """`rate_of(problem)` is a rate and its status. It is taken at `first`, then at `cuts` more."""
    points = jnp.pad(first, (0, cuts), constant_values=jnp.nan)

    def evaluate(table: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
        points, rates = table
        point = jnp.where(index < len(first), points[index], _next_cut(points, rates, index))
        rate, status = rate_of(eqx.tree_at(lambda p: p.filter.keep_prob, problem, point))
        return (points.at[index].set(point), rates.at[index].set(rate)), status

    table = points, jnp.full_like(points, jnp.nan)
    (points, rates), statuses = jax.lax.scan(evaluate, table, jnp.arange(len(points)))
    best, order = jnp.argmax(jnp.nan_to_num(rates, nan=-1)), jnp.argsort(points)
    value = nan_if_failed(statuses[best], points[best])
    return BestKeepProb(value, rates[best], points[order], rates[order], status=statuses[best])


def _best_at_minimizers(
    keys: Array, problem: ShallowLinear, bounds: tuple[Any, Any], scale_std: Any
) -> BestKeepProb:
    def median(problem: ShallowLinear) -> tuple[Array, Array]:
        spread = _rate_spread(keys, problem, scale_std)
        return spread.median, spread.status

    first = _first_points(problem, *(jnp.asarray(end, problem.target.dtype) for end in bounds))
    return _search(problem, median, first, _PEAKS * _CUTS_PER_PEAK)


def _best_from_start(problem: AbstractProblem, w0: Any, bounds: tuple[Any, Any]) -> BestKeepProb:
    def at_limit(problem: AbstractProblem) -> tuple[Array, Array]:
        job = rates_from_start(None, problem, w0, Settings(), None, simulated=False)
        run, rate, _ = complete(job)
        return rate.value, worst_status(run.status, rate.status)

    first = jnp.linspace(*bounds, _FLOW_POINTS, dtype=trees.dtype_of(w0))
    return _search(problem, at_limit, first, _FLOW_CUTS)


def best_keep_prob(
    key: PRNGKeyArray,
    problem: AbstractProblem,
    w0: Any = None,
    *,
    bounds: tuple[ArrayLike, ArrayLike] = (0.05, 0.95),
    samples: int = 9,
    scale_std: ArrayLike = 0.0,
    throw: bool = True,
) -> BestKeepProb:
    """The keep probability within `bounds` with the highest `rate_spread(...).median`.

    The rate has a peak for each value of rho and may be highest at an end, so the search covers
    the range before it refines the best peaks. The problem's own keep probability is not used.
    With `samples=1` the rate is that at `sample_minimizer(key, problem)`, and the search may
    settle where that one draw is lucky.

    With a start `w0` it works on any problem whose filter has one keep probability. The rate is
    then that at the flow's limit from `w0`, on a coarser search of twenty flows.

    >>> one_output = jd.ShallowLinear(jnp.ones((1, 3)), 9, jd.Dropout(keep_prob=1, rescale=False))
    >>> print(f"{jd.best_keep_prob(key, one_output).value:.4f}")  # 1 / (1 + sqrt(width))
    0.2500
    """
    low, high = (as_scalar("bounds", end, 0, 1, "(]") for end in bounds)
    if is_concrete(low) and is_concrete(high) and float(low) >= float(high):
        raise ValueError(f"bounds must be (low, high) with low < high, not {bounds}")
    scale_std = as_scalar("scale_std", scale_std, ends="[)")
    if w0 is None:
        shallow = as_kind(ShallowLinear, problem, "give best_keep_prob a start w0")
        keys = _keys(key, samples)
        return call(_best_at_minimizers, keys, shallow, (low, high), scale_std, throw=throw)
    if jnp.shape(getattr(getattr(problem, "filter", None), "keep_prob", np.zeros(2))) != ():
        raise ValueError("this needs a problem whose filter has one keep_prob; or use sweep")
    return call(_best_from_start, problem, checked(problem, w0), (low, high), throw=throw)
