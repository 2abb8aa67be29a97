"""One training run of the shallow problem, named by plain settings and a seed."""

import enum
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from jaxdrop.filters.bernoulli import DropConnect, Dropout
from jaxdrop.problems.shallow.minimizers import sample_minimizer, sample_weights
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.weights import Weights

# The spectrum needs width x width matrices.
MAX_WIDTH = 8192


class FilterName(enum.StrEnum):
    DROPOUT = "dropout"
    DROPCONNECT = "dropconnect"


class Start(enum.StrEnum):
    GAUSSIAN = "gaussian"
    NEAR = "near"


FILTERS: dict[str, Any] = {FilterName.DROPOUT: Dropout, FilterName.DROPCONNECT: DropConnect}
DEFAULT_STD: dict[str, float] = {Start.GAUSSIAN: 0.1, Start.NEAR: 1e-3}


class Run(NamedTuple):
    """The settings that `jaxdrop verify` takes, and that name a row of a sweep."""

    width: int
    keep_prob: float
    filter: str
    rescale: bool
    start: str
    std: float
    seed: int

    def problem(self, target: Any) -> ShallowLinear:
        masks = FILTERS[self.filter](keep_prob=self.keep_prob, rescale=bool(self.rescale))
        return ShallowLinear(target, self.width, masks)

    def draw(self, problem: ShallowLinear) -> tuple[Weights, PRNGKeyArray]:
        """The first weights, and a key for the simulation."""
        minimizer_key, start_key, simulation_key = jax.random.split(jax.random.key(self.seed), 3)
        around = sample_minimizer(minimizer_key, problem) if self.start == Start.NEAR else None
        return sample_weights(start_key, problem, std=self.std, around=around), simulation_key
