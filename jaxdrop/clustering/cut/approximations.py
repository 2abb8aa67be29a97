"""The source's three ways to `log P`. `log_constraint_probability` needs none of them."""

import itertools
import math
from typing import Any

import numpy as np
from scipy.special import gammaln, logsumexp

from jaxdrop.clustering.cut.constraint import as_arguments, log_upper_gamma
from jaxdrop.numerics.checks import as_count

MAX_WORK = 10**8
_LARGE_SHAPE = 50


def _one_case(shapes: Any, ratios: Any) -> tuple[np.ndarray, np.ndarray]:
    shapes, ratios = as_arguments(shapes, ratios)
    if shapes.ndim != 1 or ratios.ndim != 1:
        raise ValueError("shapes and ratios must be vectors")
    return shapes, ratios


def _check_work(work: Any) -> None:
    if work > MAX_WORK:
        raise ValueError(f"this sum has over {MAX_WORK:.0e} terms; use log_constraint_probability")


def _series(shapes: np.ndarray, ratios: np.ndarray, terms: int) -> float:
    """A term depends on earlier indices through their sum alone, so each level is a running sum."""
    _check_work(math.factorial(len(ratios)) * len(ratios) * terms)
    totals, shift = [], np.arange(terms)
    for ordering in itertools.permutations(range(len(ratios))):
        logs, shape, rate = np.where(shift == 0, 0, -np.inf), shapes[0], 1.0
        for m in ordering:
            logs = np.logaddexp.accumulate(logs + gammaln(shape + shift) - shift * np.log(rate))
            logs += shift * np.log(rate) - gammaln(shape + shift + 1)
            logs += shapes[m + 1] * np.log(ratios[m])
            shape, rate = shape + shapes[m + 1], rate + ratios[m]
        totals.append(logsumexp(logs + gammaln(shape + shift) - (shape + shift) * np.log(rate)))
    return float(logsumexp(totals) - gammaln(shapes).sum())


def shift_series(shapes: Any, ratios: Any, *, terms: int | None = None) -> float:
    """`log P` from below, by the terms whose indices sum to under `terms`, in `O(C! C terms)`.

    By default `terms` doubles until the sum settles.

    >>> round(shift_series([3, 5, 4], [0.5, 0.7]), 9)
    -0.244309318
    """
    shapes, ratios = _one_case(shapes, ratios)
    if terms is not None:
        return _series(shapes, ratios, as_count("terms", terms))
    terms, last = 32, -np.inf
    while (value := _series(shapes, ratios, terms)) - last > 1e-11 * max(1, abs(value)):
        terms, last = 2 * terms, value
    return value


def negative_multinomial(shapes: Any, ratios: Any) -> float:
    """`log P` as a finite sum, exact for whole `mu_1, ..., mu_C`.

    Other shapes are rounded up at a fixed mean, which lowers their variance.

    >>> round(negative_multinomial([3, 5, 4], [0.5, 0.7]), 9)
    -0.244309318
    """
    shapes, ratios = _one_case(shapes, ratios)
    whole = np.ceil(shapes[1:])
    _check_work(whole @ np.cumsum(whole))
    ratios = ratios * whole / shapes[1:]
    log_rest, logs = -np.log1p(ratios.sum()), np.zeros(1)
    for count, ratio in zip(whole.astype(int), ratios, strict=True):
        factor = np.arange(count) * (np.log(ratio) + log_rest) - gammaln(np.arange(count) + 1)
        short, long = sorted((logs, factor), key=len)
        logs = np.full(len(logs) + count - 1, -np.inf)
        for i, value in enumerate(short):  # a convolution, in logs
            logs[i : i + len(long)] = np.logaddexp(logs[i : i + len(long)], value + long)
    rising = gammaln(shapes[0] + np.arange(len(logs))) - gammaln(shapes[0])
    return float(shapes[0] * log_rest + logsumexp(logs + rising))


def large_scale_shortcut(shapes: Any, ratios: Any) -> float:
    """A heuristic `log P` that takes a variable of shape over 50 as constant. It can be far off.

    With no such variables it is `negative_multinomial`. It is `-inf` if its sum reaches zero.

    >>> round(large_scale_shortcut([1e4, 11667, 11667], [7 / 6, 7 / 6]), 2)
    -1.39
    """
    shapes, ratios = _one_case(shapes, ratios)
    if shapes[0] > _LARGE_SHAPE:
        return float(log_upper_gamma(shapes[1:], np.log(shapes[0] * ratios)).sum())
    if shapes[1:].min() <= _LARGE_SHAPE:
        return negative_multinomial(shapes, ratios)
    rates = np.append(1, ratios)
    above = log_upper_gamma(shapes, np.log(np.outer(shapes / rates, rates)))
    np.fill_diagonal(above, 0)
    missed = np.exp(above[1:].sum(axis=1)).sum()
    return math.log1p(-missed) if missed < 1 else -math.inf
