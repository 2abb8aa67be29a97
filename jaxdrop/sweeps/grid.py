"""What a sweep is asked to do."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from jaxdrop.numerics.checks import as_count, as_scalar
from jaxdrop.rates.runs import (
    DEFAULT_STD,
    MAX_WIDTH,
    FilterName,
    Inputs,
    Model,
    Run,
    Start,
    default_start,
)

MAX_RUNS, _MAX_DESCENT_STEPS = 10**6, 10**8


class Measure(enum.StrEnum):
    EIGENVALUE = "eigenvalue"
    SIMULATED = "simulated"
    DESCENT = "descent"


@dataclasses.dataclass(frozen=True)
class DescentProtocol:
    """The experiment of Senén Cerdà (2023), section 3.5: descend, then fit the end of the run.

    Attributes:
        tolerance: the gradient norm at which a run stops. A run that has not reached it in
            `max_steps` has no rate, unless it is 0.
        window: the last share of the run to which an exponential is fitted.
    """

    step_size: float = 0.01
    max_steps: int = 500_000
    tolerance: float = 1e-5
    window: float = 0.1

    def __post_init__(self) -> None:
        as_scalar("step_size", self.step_size)
        as_count("max_steps", self.max_steps, most=_MAX_DESCENT_STEPS)
        as_scalar("tolerance", self.tolerance, ends="[)")
        as_scalar("window", self.window, 0, 1, "(]")


def _is_several(values: Any) -> bool:
    scalar = isinstance(values, str) or getattr(values, "shape", None) == ()
    return isinstance(values, Iterable) and not scalar


def _axis(name: str, values: Any, convert: Callable[[Any], Any]) -> list[Any]:
    """One value or several, checked, sorted and without repeats."""
    # One past the limit is enough to refuse, however long the axis is.
    given = list(itertools.islice(values, MAX_RUNS + 1)) if _is_several(values) else [values]
    if not given:
        raise ValueError(f"{name} is empty")
    if len(given) > MAX_RUNS:
        raise ValueError(f"{name} has more values than the limit of {MAX_RUNS:,} runs")
    return sorted(set(map(convert, given)))


def _choices(name: str, values: Any, allowed: type[enum.StrEnum]) -> list[str]:
    def convert(value: Any) -> str:
        if (text := str(value).strip().lower()) not in list(allowed):
            raise ValueError(f"{name} must be among {', '.join(allowed)}, not {value!r}")
        return text

    return _axis(name, values, convert)


def _width(value: Any) -> int:
    return as_count("width", value, most=MAX_WIDTH)


def _keep_prob(value: Any) -> float:
    # Rounded, so that `numpy.linspace` gives 0.3 and not 0.30000000000000004.
    return float(f"{as_scalar('keep_prob', value, 0, 1, '(]'):.14g}")


def _weight_decay(value: Any) -> float:
    return float(f"{as_scalar('the weight decay', value, ends='[)'):.14g}")


@dataclasses.dataclass(frozen=True)
class Grid:
    """The axes of a sweep and what it measures, as values that JSON can hold."""

    widths: list[int]
    keep_probs: list[float]
    filters: list[str]
    rescale: bool
    starts: list[str]
    stds: list[float] | None
    seeds: list[int]
    rates: list[str]
    tolerance: float
    descent: DescentProtocol | None
    inputs: str
    bias: bool
    weight_decays: list[float]
    depths: list[int]

    @classmethod
    def checked(cls, *, seeds: Any, stds: Any, descent: Any, **given: Any) -> "Grid":
        rates = _choices("rates", given["rates"], Measure)
        if descent is not None and Measure.DESCENT not in rates:
            raise ValueError("a descent protocol needs 'descent' among the rates")
        if not _is_several(seeds):
            seeds = range(as_count("seeds", seeds, most=MAX_RUNS))
        (inputs, *others) = _choices("inputs", given["inputs"], Inputs)
        if others:
            raise ValueError("a sweep has one kind of inputs; make one for each")
        starts = (
            default_start(inputs, stds is not None) if given["starts"] is None else given["starts"]
        )
        grid = cls(
            widths=_axis("widths", given["widths"], _width),
            keep_probs=_axis("keep_probs", given["keep_probs"], _keep_prob),
            filters=_choices("filters", given["filters"], FilterName),
            rescale=bool(given["rescale"]),
            starts=_choices("starts", starts, Start),
            stds=None
            if stds is None
            else _axis("stds", stds, lambda x: float(as_scalar("std", x, ends="[)"))),
            seeds=_axis("seeds", seeds, lambda seed: as_count("a seed", seed, least=0)),
            rates=rates,
            tolerance=float(as_scalar("tolerance", given["tolerance"])),
            descent=(descent or DescentProtocol()) if Measure.DESCENT in rates else None,
            inputs=inputs,
            bias=bool(given["bias"]),
            weight_decays=_axis("weight_decays", given["weight_decays"], _weight_decay),
            depths=_axis("depths", given["depths"], lambda depth: as_count("the depth", depth)),
        )
        if (
            count := math.prod(map(len, (*grid._axes(), grid.weight_decays, grid.depths)))
        ) > MAX_RUNS:
            raise ValueError(f"the grid has {count:,} runs, and the limit is {MAX_RUNS:,}")
        for model in grid.models():
            model.check(grid.starts)
        return grid

    def _axes(self) -> tuple[list[Any], ...]:
        return (
            self.widths,
            self.keep_probs,
            self.filters,
            self.starts,
            self.stds or [None],
            self.seeds,
        )

    def models(self) -> list[Model]:
        pairs = itertools.product(self.depths, self.weight_decays)
        return [Model(self.inputs, self.bias, decay, depth) for depth, decay in pairs]

    @property
    def shallow(self) -> bool:
        return self.models() == [Model()]

    def runs(self) -> list[tuple[Run, Model]]:
        """Those of one shape are neighbours."""
        runs = [
            Run(
                width,
                p,
                filter,
                self.rescale,
                start,
                DEFAULT_STD[start] if std is None else std,
                seed,
            )
            for width, p, filter, start, std, seed in itertools.product(*self._axes())
        ]
        return [(run, model) for model in self.models() for run in runs]

    def columns(self) -> list[str]:
        """The table's columns."""
        eigenvalue, simulated, descent = (measure in self.rates for measure in Measure)
        return [
            *Run._fields,
            *Model._fields * (not self.shallow),
            "status",
            "explicit",
            *("eigenvalue", "part") * eigenvalue,
            *("simulated", "simulated_error") * simulated,
            *("difference", "agrees") * (eigenvalue and simulated),
            *("window_fit",) * (eigenvalue or simulated),
            *("descent", "descent_steps") * descent,
        ]
