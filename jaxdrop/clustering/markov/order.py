"""How much memory a sequence has, by an information criterion."""

import dataclasses
from typing import Any

import numpy as np

from jaxdrop.clustering.markov.sequences import encode
from jaxdrop.numerics.checks import as_choice, as_count

DEFAULT_MAX_ORDER = 4
MAX_ORDER = 32


@dataclasses.dataclass(frozen=True)
class OrderSelection:
    """The arrays have an entry for each order from 0.

    Attributes:
        order: the one with the least criterion.
        criteria: the deviance plus the penalty.
        deviances: `-2 log L`.
        parameters: `K^order (K - 1)`, for `K` distinct symbols.
        scored: how many symbols were predicted.
    """

    order: int
    criteria: np.ndarray
    deviances: np.ndarray
    parameters: np.ndarray
    scored: np.ndarray


def order_penalty(parameters: Any, scored: Any, criterion: str = "caic") -> np.ndarray:
    """`parameters` times `1 + log(scored)` for `caic`, `log(scored)` for `bic`, or 2 for `aic`.

    >>> order_penalty([1, 2], 100, "aic")
    array([2, 4])
    """
    each = {"caic": 1 + np.log(scored), "bic": np.log(scored), "aic": 2}
    return np.multiply(parameters, each[as_choice("criterion", criterion, each)])


def _sum_of_n_log_n(codes: np.ndarray) -> float:
    sparse = codes.max() > 4 * len(codes)  # most words never occur
    times = np.unique(codes, return_counts=True)[1] if sparse else np.bincount(codes)
    return float(times @ np.log(np.maximum(times, 1)))


def select_order(
    sequence: Any,
    *,
    max_order: int | None = None,
    criterion: str = "caic",
    common_window: bool = True,
) -> OrderSelection:
    """The order of the Markov chain that best explains one sequence of symbols, or several.

    Args:
        max_order: by default 4, or less if that would leave most symbols without a history.
        criterion: `caic`, `bic` or `aic`.
        common_window: score the same symbols at every order. Without it order `r` scores all but
            the first `r`, which favours high orders.

    >>> select_order("aab" * 20).order
    2
    """
    symbols, paths = encode(sequence)
    path = np.concatenate(paths).astype(np.int64)
    positions = np.concatenate([np.arange(len(one), dtype=np.int32) for one in paths])
    if len(path) < 2:
        raise ValueError(f"the sequence is too short to have an order: it has {len(path)} symbols")
    if max_order is None:
        max_order = min(DEFAULT_MAX_ORDER, int(np.median(positions)))
    if (max_order := as_count("max_order", max_order, 0)) > min(int(positions.max()), MAX_ORDER):
        raise ValueError(
            f"max_order must be under the longest sequence's length and at most {MAX_ORDER}"
        )
    deviances, scored, histories = [], [], np.zeros_like(path)
    for order in range(max_order + 1):
        window = positions >= (max_order if common_window else order)
        if int(histories.max()) * len(symbols) > 2**62:
            histories = np.unique(histories, return_inverse=True)[1]
        words = histories * len(symbols) + path
        deviances.append(2 * (_sum_of_n_log_n(histories[window]) - _sum_of_n_log_n(words[window])))
        scored.append(window.sum())
        histories = np.roll(words, 1)
    parameters = float(len(symbols)) ** np.arange(max_order + 1) * (len(symbols) - 1)
    criteria = deviances + order_penalty(parameters, scored, criterion)
    return OrderSelection(
        int(criteria.argmin()), criteria, np.array(deviances), parameters, np.array(scored)
    )
