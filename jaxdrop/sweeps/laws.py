"""The two curves that Senén Cerdà (2023) fits to mean rates, (3.45) and (3.46)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.optimize

from jaxdrop.rates.runs import FILTERS, setting_names


class LawFit(NamedTuple):
    """The fitted `exponent` with its standard error, and the fitted curve as a function."""

    exponent: float
    standard_error: float
    curve: Callable[[Any], np.ndarray]


def _fit(table: pd.DataFrame, along: str, rate: str, law: Callable[..., Any], extra: int) -> LawFit:
    """`law(width, survival, exponent, scale, ...)` is for masks of zeros and ones."""
    if mixed := [
        n for n in setting_names(table) if n not in (along, "seed") and table[n].nunique() > 1
    ]:
        raise ValueError(f"the table has several values of {mixed}; select the rows of one")
    if rate not in table:
        raise ValueError(f"the table has no column {rate!r}")
    # As published: a run that ends near a saddle has a slope that is not positive.
    means = table[table[rate] > 0].groupby(along)[rate].mean()
    if len(means) < 3 + extra:
        raise ValueError(f"the fit needs rates at {3 + extra} values of {along}, not {len(means)}")
    first, unit = table.iloc[0], means.max()

    def model(x: Any, *parameters: Any) -> np.ndarray:
        at = {"width": first["width"], "keep_prob": first["keep_prob"], along: np.asarray(x, float)}
        survival = at["keep_prob"] ** FILTERS[first["filter"]].masks_per_path
        return law(at["width"], survival, *parameters) / (survival if first["rescale"] else 1)

    start = [1, 1 / model(means.index, 1, 1, *[0] * extra).max(), *[0] * extra]
    try:
        best, covariance = scipy.optimize.curve_fit(
            model, means.index, means / unit, start, maxfev=10**4
        )
    except RuntimeError as fault:
        raise ValueError(f"these rates do not follow the law: {fault}") from fault
    return LawFit(float(best[0]), float(covariance[0, 0] ** 0.5), lambda x: unit * model(x, *best))


def fit_width_law(table: pd.DataFrame, rate: str = "eigenvalue") -> LawFit:
    """Fit `b p (1 - p) / (p width^a + 1 - p) + c` to a sweep over widths. The theory has a = 1."""
    return _fit(
        table, "width", rate, lambda f, p, a, b, c: b * p * (1 - p) / (p * f**a + 1 - p) + c, 1
    )


def fit_keep_prob_law(table: pd.DataFrame, rate: str = "eigenvalue") -> LawFit:
    """Fit `b p / (width (p / (1 - p))^a + 1)` to a sweep over keep probabilities under 1."""
    table = table[table["keep_prob"] < 1]
    return _fit(
        table, "keep_prob", rate, lambda f, p, a, b: b * p / (f * (p / (1 - p)) ** a + 1), 0
    )
