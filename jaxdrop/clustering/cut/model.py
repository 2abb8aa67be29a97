"""The degree-corrected block model, and its constraint.

The formulas here take NumPy or JAX arrays alike, since the sampler and the scores share them.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxdrop.numerics.checks import as_scalar

LEAST_CONCENTRATION, MOST_CONCENTRATION = 1e-8, 1e15
_SHIFT = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """Links are Poisson with mean `t_i t_j eta`: `eta_c` inside group `c`, and `eta_0` between.

    Attributes:
        concentration: `gamma`, of the Dirichlet law of `t` within a group. A large one turns the
            degree correction off. With `None` the sampler infers it, up to ten times the nodes.
        density_ratio: `b` in (0, 1], one or one for each group, in `eta_0 <= b_c eta_c`. With
            `None` the sampler infers one for all groups, under a uniform prior.
        constrained: `False` drops that constraint, and leaves the plain block model.
        shape: of the Gamma prior of each `eta_c`.
        rate: of the same.
        shape_between: of the prior of `eta_0`, if it differs.
        rate_between: of the same.
    """

    concentration: Any = None
    density_ratio: Any = 1.0
    constrained: bool = True
    shape: Any = 0.01
    rate: Any = 0.01
    shape_between: Any = None
    rate_between: Any = None

    def __post_init__(self) -> None:
        if (gamma := self.concentration) is not None:
            as_scalar("concentration", gamma, LEAST_CONCENTRATION, MOST_CONCENTRATION, "[]")
        for ratio in np.ravel(() if self.density_ratio is None else self.density_ratio):
            as_scalar("density_ratio", ratio, 0, 1, "(]")
        if np.ndim(self.density_ratio) == 1:  # a model is static under jit, so it must hash
            object.__setattr__(self, "density_ratio", tuple(map(float, self.density_ratio)))
        for name in ("shape", "rate", "shape_between", "rate_between"):
            if (value := getattr(self, name)) is not None or "between" not in name:
                as_scalar(name, value)

    def prior(self, groups: int) -> tuple[np.ndarray, np.ndarray]:
        """The shapes and the rates of `eta_0, ..., eta_C`."""
        shapes = [self.shape_between or self.shape] + [self.shape] * groups
        rates = [self.rate_between or self.rate] + [self.rate] * groups
        return np.array(shapes, float), np.array(rates, float)

    def ratios(self, groups: int) -> np.ndarray:
        """`b` for each group, or the value from which an inferred one starts."""
        ratios = np.asarray(1 if self.density_ratio is None else self.density_ratio, float)
        if ratios.shape not in ((), (groups,)):
            raise ValueError(f"density_ratio must be one number or {groups}, not {ratios.shape}")
        return np.broadcast_to(ratios, groups)


class Counts(NamedTuple):
    """All that a score needs of a partition: each group's nodes, degrees and inner links."""

    sizes: Any
    volumes: Any
    inner: Any

    def posterior(self, shapes: Any, rates: Any) -> tuple[Any, Any]:
        """The Gamma laws of `eta_0, ..., eta_C` given the partition, before the constraint."""
        links, pairs = self.links_and_pairs()
        return links + _rows(shapes, links), pairs + _rows(rates, pairs)

    def links_and_pairs(self) -> tuple[Any, Any]:
        """Between groups, then inside each."""
        xp, pairs = self.sizes.__array_namespace__(), self.sizes**2 / 2
        between = (self.volumes / 2 - self.inner).sum(-1, keepdims=True)
        apart = self.sizes.sum(-1, keepdims=True) ** 2 / 2 - pairs.sum(-1, keepdims=True)
        return xp.concat([between, self.inner], axis=-1), xp.concat([apart, pairs], axis=-1)


def _rows(vector: Any, like: Any) -> Any:
    return vector.reshape((1,) * (like.ndim - 1) + (-1,))


def log_rising(start: Any, count: Any) -> Any:
    """`log Gamma(start + count) - log Gamma(start)`, by Stirling's series after a shift.

    It takes three logarithms, and keeps its digits when `start` is huge.
    """
    xp, low, high = count.__array_namespace__(), start, start + count
    for shift in range(1, _SHIFT):
        low, high = low * (start + shift), high * (start + count + shift)

    def correction(x: Any) -> Any:
        r = 1 / (x * x)
        return (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / x

    x = start + _SHIFT
    stirling = (x - 0.5) * xp.log1p(count / x) + count * (xp.log(x + count) - 1)
    return stirling + correction(x + count) - correction(x) - xp.log(high / low)


def group_terms(sizes: Any, volumes: Any, concentration: Any) -> Any:
    """`F(m, D) = D log m - log_rising(m gamma, D)`, which is zero for an empty group."""
    xp = sizes.__array_namespace__()
    sizes = xp.maximum(sizes, 1)
    return volumes * xp.log(sizes) - log_rising(sizes * concentration, volumes)


def link_evidence(links: Any, pairs: Any, shapes: Any, rates: Any) -> Any:
    """The log evidence of `links` among `pairs`, with their `eta` integrated over its prior."""
    xp = links.__array_namespace__()
    evidence = log_rising(shapes, links) - links * xp.log(rates + pairs)
    return evidence - shapes * xp.log1p(pairs / rates)


def link_terms(counts: Counts, shapes: Any, rates: Any) -> Any:
    links, pairs = counts.links_and_pairs()
    return link_evidence(links, pairs, _rows(shapes, links), _rows(rates, links)).sum(-1)


def degree_terms(degrees: Any, times: Any, concentration: Any) -> Any:
    """`sum_i log_rising(gamma, d_i)`, from the distinct degrees and how often each occurs."""
    return (times * log_rising(concentration, degrees)).sum()
