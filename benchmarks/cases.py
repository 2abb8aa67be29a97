"""What a case is: a job done by jaxdrop and by a baseline, in one dtype, to the same accuracy."""

import dataclasses
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

KEEP_PROB = 0.7
_LONG_SECONDS = 30
Claim = tuple[str, bool]


def best_seconds(function: Callable[[], Any]) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(function()), number=1, repeat=4))


def relative_gap(ours: Any, theirs: Any) -> float:
    ours, theirs = ravel_pytree(ours)[0], ravel_pytree(theirs)[0]
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


@dataclasses.dataclass(frozen=True)
class Job:
    """Two ways to one answer, which must differ by no more than `accuracy`.

    `claim` says something more that was measured, and whether it is as it should be; it may
    be a function of our answer. A job with no baseline rests on its claim.
    `baseline_share` is the part of the job that the baseline does, if all would take hours.
    """

    ours: Callable[[], Any]
    baseline: Callable[[], Any] | None
    accuracy: float
    gap: Callable[[Any, Any], float] = relative_gap
    claim: Claim | Callable[[Any], Claim] = ("", True)
    baseline_share: float = 1.0


@dataclasses.dataclass(frozen=True)
class Case:
    """`prepare` maps the path of the option `source` to the job's input, in its own process."""

    prepare: Callable[[str], Any]
    job: Callable[[Any], Job]
    least_ratio: float | None
    max_gigabytes: float = np.inf
    slow: bool = False  # takes minutes
    source: str = "fashion_mnist"

    def runs_once(self, seconds: float) -> bool:
        """Whether a side that took this long, compilation included, is not timed again."""
        return self.slow and seconds > _LONG_SECONDS
