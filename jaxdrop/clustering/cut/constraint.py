"""The probability `P` that independent Gamma variables meet `eta_0 <= b_c eta_c` for every `c`.

With shapes `mu_0, ..., mu_C`, rates `B` and `r_c = B_c / (b_c B_0)`, it is the integral of `exp h`,

    h(u) = mu_0 u - e^u - log Gamma(mu_0) + sum_c log Q(mu_c, r_c e^u),

where `Q` is the regularised upper incomplete gamma function. `h` is concave.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

_DROPS = np.array([0.001, 0.01, 0.1, 0.5, 2, 5, 10, 20, 40])
_KNOTS = np.array([-16, -4, 0, 4])
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_EVALUATIONS_AT_ONCE = 2**20
_TINY = 1e-250
# The trapezoid rule's nodes, in standard deviations of a normal curve that fits the peak.
_SPACING = 0.5
_GRID = _SPACING * np.arange(-18, 19)
_NEWTON_STEPS = 30
# The rule's error is about the square of the share by which its even and its odd nodes differ.
_MOST_DISAGREEMENT, _LEAST_DROP = 1e-5, 25


def log_upper_gamma(shape: Any, log_x: Any) -> np.ndarray:
    """`log Q(shape, x)`, also where `x` or `Q` underflows."""
    log_x = np.minimum(log_x, 600)
    q = special.gammaincc(shape, np.exp(log_x))
    if not ((near := log_x < -40) | (q < _TINY)).any():
        return np.log(q)
    shape, log_x, near = np.broadcast_arrays(shape, log_x, near)
    q[near] = -np.expm1(shape[near] * log_x[near] - special.gammaln(shape[near] + 1))
    result = np.log(np.maximum(q, _TINY))
    if (far := q < _TINY).any():
        a, x, tail = shape[far], np.exp(log_x[far]), 0.0
        for j in range(30, 0, -1):  # Legendre's continued fraction
            tail = j * (a - j) / (x + 2 * j + 1 - a + tail)
        result[far] = a * log_x[far] - x - special.gammaln(a) - np.log(x + 1 - a + tail)
    return result


Column = Float[np.ndarray, "cases 1"]
Height = Callable[[np.ndarray], np.ndarray]


def _peak(height: Height, first: Column) -> tuple[Column, Column]:
    """A point where `h` is level with its maximum, and its height."""
    # The peak is at log(mu_0) - expm1(depth): tiny shapes put it millions to the left.
    depth, cases = np.full(first.shape, 16.0), np.arange(len(first))[:, None]
    for spacing in 4.0 ** np.arange(1, -13, -1):
        trials = depth + spacing * np.arange(-4, 5)
        heights = height(np.log(first) - np.expm1(trials))
        best = heights.argmax(axis=1, keepdims=True)
        depth, top = trials[cases, best], heights[cases, best]
        beside = heights[cases, (best + np.array([-1, 1])).clip(0, 8)]
        if (beside > top - _DROPS[0] / 10).all():
            break
    return np.log(first) - np.expm1(depth), top


def _drops(height: Height, peak: Column, top: Column) -> Float[np.ndarray, "cases drops"]:
    """Where `h` has fallen by each of the set drops, or by a third more, on both sides."""
    sides, levels = np.repeat([-1, 1], len(_DROPS)), np.tile(_DROPS, 2)
    reach = np.full((len(peak), len(sides)), 8.0)
    for half in 2.0 ** np.arange(4, -11, -1):
        fallen = top - height(peak + sides * np.exp(reach))
        inside, beyond = fallen < levels, fallen > 4 / 3 * levels
        if not (inside | beyond).any():
            break
        reach += half * inside - half * beyond
    # A cliff can be too sharp to locate. End past it, or the integral would lose its edge.
    reach += half * (inside | beyond)
    return peak + sides * np.exp(reach)


def _quadrature(
    shapes: Float[np.ndarray, "cases terms"], ratios: Float[np.ndarray, "cases groups"]
) -> Float[np.ndarray, " cases"]:
    """Gauss-Legendre panels between the peak, set drops from it, and where each factor bends."""
    first, log_ratios = shapes[:, :1], np.log(ratios)[:, None]

    def height(u: np.ndarray) -> np.ndarray:
        others = log_upper_gamma(shapes[:, None, 1:], log_ratios + u[..., None])
        return first * u - np.exp(np.minimum(u, 600)) + others.sum(axis=-1)

    peak, top = _peak(height, first)
    drops = _drops(height, peak, top)
    scales = np.maximum(shapes, 1)[..., None]
    rates = np.pad(ratios, ((0, 0), (1, 0)), constant_values=1)[..., None]
    bends = (np.log(scales / rates) + _KNOTS / np.sqrt(scales)).reshape(len(shapes), -1)
    bends = bends.clip(drops.min(axis=1, keepdims=True), drops.max(axis=1, keepdims=True))
    knots = np.sort(np.hstack([peak, drops, bends]))
    knots = knots[:, np.diff(knots, prepend=-np.inf).any(axis=0)]  # clipped bends coincide
    halves = np.diff(knots)[..., None] / 2
    points = (knots[:, :-1, None] + halves * (1 + _NODES)).reshape(len(shapes), -1)
    weights = (halves * _WEIGHTS).reshape(len(shapes), -1)
    area = (weights * np.exp(height(points) - top)).sum(axis=1)
    return np.log(area) + top[:, 0] - special.gammaln(first[:, 0])


def log_factors(
    shapes: Float[np.ndarray, "cases groups"],
    log_ratios: Float[np.ndarray, "cases groups"],
    u: Float[np.ndarray, "cases nodes"],
) -> Float[np.ndarray, "cases groups nodes"]:
    """`log Q(mu_c, r_c e^u)`. Many small groups are alike, and those are evaluated once."""
    if len(u) > 1:
        return log_upper_gamma(shapes[..., None], log_ratios[..., None] + u[:, None])
    distinct, kinds = np.unique(shapes + 1j * log_ratios, return_inverse=True)
    return log_upper_gamma(distinct.real[:, None], distinct.imag[:, None] + u)[kinds]


class Trapezoid(NamedTuple):
    """The trapezoid rule around the peak of `h`. It is far cheaper than the panels.

    Attributes:
        factors: each `log Q` at the nodes `u`.
        weights: the logarithm of each node's share of `P`.
        sound: whether `exp h` is smooth enough for it, as it is if `mu_0` is the largest shape.
    """

    u: Float[np.ndarray, "cases nodes"]
    factors: Float[np.ndarray, "cases groups nodes"]
    weights: Float[np.ndarray, "cases nodes"]
    value: Float[np.ndarray, " cases"]
    sound: Bool[np.ndarray, " cases"]


def _normal_fit(first: Column, others: np.ndarray, log_ratios: np.ndarray) -> tuple[Column, Column]:
    """The peak of `h` and the width there, by Newton's method on `log(mu_0 - h')`."""
    u, normalisers = np.log(first), special.gammaln(others)
    for _ in range(_NEWTON_STEPS):
        log_x = log_ratios + u
        x = np.exp(log_x)
        hazards = np.exp(others * log_x - x - normalisers - log_upper_gamma(others, log_x))
        pull = np.exp(u) + hazards.sum(axis=1, keepdims=True)
        bend = np.exp(u) + (hazards * (others - x + hazards)).sum(axis=1, keepdims=True)
        step, width = np.log(first / pull) * pull / bend, bend**-0.5
        u = u + step
        if not (np.abs(step) > width).any():
            break
    return u, width


def trapezoid(
    shapes: Float[np.ndarray, "cases terms"], ratios: Float[np.ndarray, "cases groups"]
) -> Trapezoid:
    first, others, log_ratios = shapes[:, :1], shapes[:, 1:], np.log(ratios)
    with np.errstate(all="ignore"):  # whatever fails is not sound
        peak, width = _normal_fit(first, others, log_ratios)
        u = peak + width * _GRID
        factors = log_factors(others, log_ratios, u)
        heights = first * u - np.exp(u) + factors.sum(axis=1)
        top = heights.max(axis=1, keepdims=True)
        terms = np.exp(heights - top)
        even, odd = terms[:, ::2].sum(axis=1), terms[:, 1::2].sum(axis=1)
        area = np.log(even + odd)[:, None]
        value = top + area + np.log(_SPACING * width) - special.gammaln(first)
        sound = np.abs(even / odd - 1) < _MOST_DISAGREEMENT
        sound &= (heights - top)[:, [0, -1]].max(axis=1) < -_LEAST_DROP
        return Trapezoid(u, factors, heights - top - area, value[:, 0], sound)


def _integral(
    shapes: Float[np.ndarray, "cases terms"], ratios: Float[np.ndarray, "cases groups"]
) -> Float[np.ndarray, " cases"]:
    """By the trapezoid rule where that is sound, and else by panels."""
    terms = shapes.shape[1]

    def chunks(cases: np.ndarray, nodes: int) -> list[np.ndarray]:
        at_once = max(_EVALUATIONS_AT_ONCE // (nodes * terms), 1)
        return [cases[start : start + at_once] for start in range(0, len(cases), at_once)]

    values = np.empty(len(shapes))
    for cases in chunks(np.arange(len(shapes)), len(_GRID)):
        rule = trapezoid(shapes[cases], ratios[cases])
        values[cases] = np.where(rule.sound, rule.value, np.nan)
    panels = 2 * len(_DROPS) + len(_KNOTS) * terms
    for cases in chunks(np.flatnonzero(np.isnan(values)), len(_NODES) * panels):
        values[cases] = _quadrature(shapes[cases], ratios[cases])
    return values


def log_bounds(shapes: np.ndarray, ratios: np.ndarray) -> tuple[Any, Any]:
    """`prod P_c <= P <= min P_c`, where `P_c` is the probability of the constraint on `c` alone."""
    first, others, share = np.broadcast_arrays(shapes[..., :1], shapes[..., 1:], 1 / (1 + ratios))
    each = special.betainc(first, others, share)
    logs, far = np.log(np.maximum(each, _TINY)), each < _TINY
    lower = np.where(far, -np.inf, logs).sum(axis=-1)
    a, b, x = first[far], others[far], share[far]
    chernoff = a * np.log(x * (a + b) / a) + b * np.log((1 - x) * (a + b) / b)
    logs[far] = np.minimum(logs[far], chernoff)
    return lower, logs.min(axis=-1)


def as_arguments(shapes: Any, ratios: Any) -> tuple[np.ndarray, np.ndarray]:
    shapes, ratios = np.asarray(shapes, float), np.asarray(ratios, float)
    if not (shapes.ndim and ratios.ndim and 0 < ratios.shape[-1] == shapes.shape[-1] - 1):
        raise ValueError(
            f"C ratios need C + 1 shapes, but the arrays are {ratios.shape} and {shapes.shape}"
        )
    if not all(((x > 0) & (x < np.inf)).all() for x in (shapes, ratios)):
        raise ValueError("shapes and ratios must be positive and finite")
    return shapes, ratios


def log_constraint_probability(shapes: Any, ratios: Any) -> Any:
    """`log P` for the shapes `mu_0, ..., mu_C` and the ratios `r_c = B_c / (b_c B_0)`.

    Leading axes are batches. The quadrature runs only where simple bounds do not settle `P`.

    >>> round(float(jnp.exp(log_constraint_probability([2.5, 2.5, 2.5, 2.5], [1, 1, 1]))), 9)
    0.25
    """
    shapes, ratios = as_arguments(shapes, ratios)
    lower, upper = log_bounds(shapes, ratios)
    result, terms = np.array(upper), shapes.shape[-1]
    if (open_ := np.asarray(upper - lower > 1e-13)).any():
        parts = [np.broadcast_to(x, (*result.shape, x.shape[-1]))[open_] for x in (shapes, ratios)]
        cases, inverse = np.hstack(parts), np.zeros(1, int)
        if len(cases) > 1:
            cases, inverse = np.unique(cases, axis=0, return_inverse=True)
        values = _integral(cases[:, :terms], cases[:, terms:])
        result[open_] = np.minimum(values[inverse.ravel()], result[open_])
    return result[()]
