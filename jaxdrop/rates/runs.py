"""One training run of a linear network, named by plain settings and a seed."""

import enum
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from jaxdrop.filters.bernoulli import DropConnect, Dropout
from jaxdrop.filters.mixture import Mixture
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_floats, as_scalar, finite
from jaxdrop.problems.linear.deep import DeepLinear
from jaxdrop.problems.linear.layers import as_regression
from jaxdrop.problems.shallow.minimizers import sample_minimizer, sample_weights
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.weights import Weights
from jaxdrop.problems.shallow.whitening import Whitening, whiten

# The spectrum needs width x width matrices.
MAX_WIDTH = 8192
# Each layer is compiled on its own, and an eigensolver holds about a hundred copies of the weights.
MAX_DEPTH, MAX_DEEP_WEIGHTS = 64, 2**24


class FilterName(enum.StrEnum):
    DROPOUT = "dropout"
    DROPCONNECT = "dropconnect"


class Start(enum.StrEnum):
    GAUSSIAN = "gaussian"
    NEAR = "near"
    UNIFORM = "uniform"


class Inputs(enum.StrEnum):
    WHITENED = "whitened"
    STANDARDISED = "standardised"
    RAW = "raw"


FILTERS: dict[str, Any] = {FilterName.DROPOUT: Dropout, FilterName.DROPCONNECT: DropConnect}
DEFAULT_STD: dict[str, float] = {Start.GAUSSIAN: 0.1, Start.NEAR: 1e-3, Start.UNIFORM: 1.0}


def default_start(inputs: str, has_std: bool) -> Start:
    return Start.GAUSSIAN if inputs == Inputs.WHITENED or has_std else Start.UNIFORM


class Model(NamedTuple):
    """How the network and its data differ from the shallow problem's."""

    inputs: str = Inputs.WHITENED
    bias: bool = False
    weight_decay: float = 0.0
    depth: int = 2

    @property
    def shallow(self) -> bool:
        return self == Model()

    def check(self, starts: Iterable[str]) -> None:
        as_scalar("the weight decay", self.weight_decay, ends="[)")
        as_count("the depth", self.depth, most=MAX_DEPTH)
        if Start.NEAR in starts and not self.shallow:
            raise ValueError(
                "a start near a minimizer needs the closed forms of whitened inputs at depth 2, "
                "without biases or weight decay; choose a gaussian or a uniform start"
            )


class Task(NamedTuple):
    """Data as the runs see it: whitened for the shallow problem, as moments for any other."""

    whitening: Whitening | None
    moments: DeepLinear | None

    @classmethod
    def of(cls, x: Any, y: Any, models: list[Model], center: bool, samples: bool = False) -> "Task":
        """The `models` must agree in their `inputs`. Batches need the `samples` to be kept."""
        inputs = models[0].inputs
        whitening = whiten(x, y, center=center) if inputs == Inputs.WHITENED else None
        if all(model.shallow for model in models) and not samples:
            return cls(whitening, None)
        x, y = as_regression(finite("x", as_floats("x", x, ndim=2)), y)
        if inputs != Inputs.RAW or center:
            x, y = call(_rescaled, x, y, whitening, inputs, center)
        moments = DeepLinear(x, y, Mixture())
        return cls(whitening, moments if samples else moments.without_samples())


def _rescaled(x: Any, y: Any, whitening: Whitening | None, inputs: str, center: bool) -> Any:
    def centred(columns: Any) -> Any:
        columns = columns - columns[:1]  # so that a constant column becomes exactly zero
        return columns - jnp.mean(columns, axis=0, keepdims=True)

    x, y = centred(x) if center or inputs == Inputs.STANDARDISED else x, centred(y) if center else y
    if whitening is not None:
        # As in the shallow problem: the inputs have unit second moments, and the target norm 1.
        return len(x) ** 0.5 * x @ whitening.transform.T, len(x) ** 0.5 / whitening.scale * y
    spread = jnp.std(x, axis=0, keepdims=True)
    return x / jnp.where(spread == 0, 1, spread) if inputs == Inputs.STANDARDISED else x, y


def _layers(key: PRNGKeyArray, std: Any, sizes: tuple[int, ...], uniform: bool, bias: bool) -> Any:
    """Uniform matrices have `std` times the range that PyTorch gives them. Biases start at zero."""
    matrices = [jnp.zeros((out, inputs), std.dtype) for inputs, out in itertools.pairwise(sizes)]
    scores = optax.tree.random_like(key, matrices)
    if uniform:
        scores = [jax.lax.erf(z / 2**0.5) / z.shape[1] ** 0.5 for z in scores]
    return tuple((std * z, jnp.zeros_like(z[:, 0])) if bias else std * z for z in scores)


class Run(NamedTuple):
    """With a `Model`, the settings that `jaxdrop verify` takes and that name a row of a sweep."""

    width: int
    keep_prob: float
    filter: str
    rescale: bool
    start: str
    std: float
    seed: int

    def _masks(self) -> Any:
        return FILTERS[self.filter](keep_prob=self.keep_prob, rescale=bool(self.rescale))

    def _keys(self) -> Any:
        """For a minimizer, for the start and for the simulation."""
        return jax.random.split(jax.random.key(self.seed), 3)

    def _drawn(self, like: Any, sizes: tuple[int, ...], bias: bool) -> Any:
        std = np.asarray(self.std, like.dtype)
        return call(_layers, self._keys()[1], std, sizes, self.start == Start.UNIFORM, bias)

    def problem(self, target: Any) -> ShallowLinear:
        return ShallowLinear(target, self.width, self._masks())

    def draw(self, problem: ShallowLinear) -> tuple[Weights, PRNGKeyArray]:
        """The first weights, and a key for the simulation."""
        minimizer_key, start_key, simulation_key = self._keys()
        if self.start == Start.UNIFORM:
            outputs, inputs = problem.target.shape
            layers = self._drawn(problem.target, (inputs, self.width, outputs), False)
            return Weights(*layers), simulation_key
        around = sample_minimizer(minimizer_key, problem) if self.start == Start.NEAR else None
        return sample_weights(start_key, problem, std=self.std, around=around), simulation_key

    def sizes(self, moments: DeepLinear, depth: int) -> tuple[int, ...]:
        """The number of units before and after each matrix."""
        sizes = moments.x.shape[1], *[self.width] * (depth - 1), moments.y.shape[1]
        if (count := sum(a * b for a, b in itertools.pairwise(sizes))) > MAX_DEEP_WEIGHTS:
            raise ValueError(
                f"width {self.width} at depth {depth} has {count:,} weights, and the limit without "
                f"closed forms is {MAX_DEEP_WEIGHTS:,}"
            )
        return sizes

    def posed(self, target: Any, moments: Any, model: Model) -> tuple[Any, Any, PRNGKeyArray]:
        """The problem on a `Task`'s data, its first weights, and a key for the simulation."""
        if model.shallow:
            return (shallow := self.problem(target)), *self.draw(shallow)
        w0 = self._drawn(moments.compressed, self.sizes(moments, model.depth), model.bias)
        return self.on_samples(moments, model), w0, self._keys()[2]

    def on_samples(self, moments: DeepLinear, model: Model) -> DeepLinear:
        """For the shallow model, its risk is that problem's plus what no weights can fit."""
        settings = self._masks(), np.asarray(model.weight_decay, float)
        return eqx.tree_at(lambda p: (p.filter, p.weight_decay), moments, settings)


def setting_names(columns: Any) -> list[str]:
    """The columns that name the runs of a sweep's table. A shallow sweep has none for its model."""
    return [name for name in (*Run._fields, *Model._fields) if name in columns]


def run_of(row: dict[str, Any]) -> tuple[Run, Model]:
    model = Model(**{name: row[name] for name in Model._fields if name in row})
    return Run(*(row[name] for name in Run._fields)), model
