"""A linear network of any depth, on raw data."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdrop.filters.interface import AbstractFilter, Moments, as_filter
from jaxdrop.filters.sites import Architecture, Layout, chain
from jaxdrop.numerics import models, trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_floats, as_scalar
from jaxdrop.numerics.derivatives import constant
from jaxdrop.problems.coordinates import AbstractCoordinates, Span, plain_coordinates
from jaxdrop.problems.curvature.analysis import by_size
from jaxdrop.problems.curvature.dense import DENSE_BY_DEFAULT
from jaxdrop.problems.curvature.hessian import AbstractHessian
from jaxdrop.problems.curvature.interface import Curvature
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.linear import layers
from jaxdrop.problems.linear.axes import Axes, can_rotate, principal_axes
from jaxdrop.problems.linear.eliminated import Eliminated
from jaxdrop.problems.network import Network
from jaxdrop.problems.results import Spectrum

# The most weights that are factored: those after the first matrix, or all if it has to stay.
_MOST_FACTORED = 4096
# The most numbers that couple those to the first matrix: 1 GB in float64.
_MOST_COUPLED = 2**27
# Samples are compressed this many numbers at a time, so that no copy of them all is made.
_ENTRIES_AT_ONCE = 2**22


def _compress(x: Float[Array, "n h"], y: Float[Array, "n e"]) -> Float[Array, "rows columns"]:
    """At most as many rows as columns, with the same second moments as `[x, 1, y]`."""
    dtype, count, width = trees.dtype_of((x, y)), len(x), x.shape[1] + 1 + y.shape[1]

    def columns(x: Array, y: Array) -> Array:
        return jnp.concatenate([x, jnp.ones_like(x[:, :1]), y], axis=1, dtype=dtype) / count**0.5

    if count <= width:
        return columns(x, y)
    size = min(max(_ENTRIES_AT_ONCE // width, 4 * width), count)
    whole, first = divmod(count - size, size)

    def extended(triangle: Array, start: Array) -> tuple[Array, None]:
        more = columns(*(jax.lax.dynamic_slice_in_dim(part, start, size) for part in (x, y)))
        return jnp.linalg.qr(jnp.concatenate([triangle, more]), mode="r"), None

    triangle = jnp.linalg.qr(columns(x[: first + size], y[: first + size]), mode="r")
    starts = first + size * jnp.arange(1, whole + 1)
    return jax.lax.scan(extended, triangle, starts)[0] if whole else triangle


def _architecture(w: tuple[Any, ...]) -> Architecture:
    return chain(tuple(layers.matrix_name(*pair) for pair in enumerate(w)))


def _outputs(w: tuple[Any, ...], signal: Array, one: Array | None = None) -> Array:
    """`one` is a pooled example's share of the constant input."""
    for matrix, bias in map(layers.parts, w):
        share = bias if bias is None or one is None else one.astype(bias.dtype) * bias
        signal = layers.apply_layer((matrix, share), signal)
    return signal


def _loss(w: tuple[Any, ...], example: tuple[Array, ...]) -> Float[Array, ""]:
    x, y, *one = example
    outputs = _outputs(w, x, *one)
    return jnp.sum((y.astype(outputs.dtype) - outputs) ** 2)


def _decay(strength: Any, w: tuple[Any, ...]) -> Float[Array, ""]:
    matrices = [layers.parts(layer)[0] for layer in w]
    return jnp.asarray(strength, trees.dtype_of(w)) * optax.tree.vdot(matrices, matrices)


class DeepLinear(AbstractProblem):
    """The risk `E mean |y - W_L ... W_1 x|^2 + weight_decay sum |W_l|^2`, in time linear in L.

    The weights are a tuple, first layer first. A layer is a matrix `(out, in)`, or a pair of one
    and its bias; biases are neither masked nor decayed. A filter's sites are layers' indices.

    Attributes:
        x, y: samples in rows. They need not be whitened.
        filter: any but `Cutout` and `Custom`. `Dropout` masks the hidden units, and with 0
            among its `sites` the inputs.
        per_example: draw masks for each example, as frameworks do, and not once a batch. The risk
            is the same, and SGD is less noisy.

    >>> x = jax.random.normal(key, (50, 3))
    >>> deep = jd.DeepLinear(x, x[:, :2], filter=jd.DropConnect(keep_prob=0.7))
    >>> zeros = jnp.zeros((4, 3)), (jnp.zeros((4, 4)), jnp.zeros(4)), jnp.zeros((2, 4))
    >>> print(jnp.isclose(jd.risk(deep, zeros), jnp.sum(x[:, :2] ** 2) / 50))
    True
    """

    x: Float[Array, "n inputs"]
    y: Float[Array, "n outputs"]
    filter: AbstractFilter
    weight_decay: Array | np.ndarray
    per_example: bool = eqx.field(static=True)
    compressed: Float[Array, "rows columns"]
    triangular: bool = eqx.field(static=True)
    axes: Axes | None

    def __init__(
        self,
        x: Any,
        y: Any,
        filter: Any,
        *,
        weight_decay: ArrayLike = 0.0,
        per_example: bool = False,
    ) -> None:
        self.x, self.y = layers.as_regression(as_floats("x", x, ndim=2), y)
        self.filter, self.per_example = as_filter(filter), bool(per_example)
        self.weight_decay = as_scalar("weight_decay", weight_decay, ends="[)")
        self.compressed = call(_compress, self.x, self.y)
        self.triangular, self.axes = len(self.compressed) < len(self.x), None

    def without_samples(self) -> "DeepLinear":
        """The same risk, from the second moments alone. It has no batches to draw."""
        return eqx.tree_at(lambda p: (p.x, p.y), self, (self.x[:0], self.y[:0]))

    def check(self, w: Any) -> tuple[Any, ...]:
        checked = layers.as_layers(w, self.x.shape[1], self.y.shape[1])
        return models.as_parameters(checked, like=self.compressed)

    def _masks(self, w: Any) -> list[list[Moments]]:
        return layers.moments_by_layer(self.filter, Layout(tuple(w), None, _architecture(w)))

    def risk(self, w: Any) -> Float[Array, ""]:
        w, inputs = tuple(w), self.x.shape[1]
        columns = self.compressed.astype(trees.dtype_of(w))
        # In a triangular factor, the rows below the inputs' hold only what no weights can fit.
        rows = inputs + 1 if self.triangular else len(columns)
        x, ones, y = columns[:rows, :inputs], columns[:rows, inputs], columns[:rows, inputs + 1 :]
        error = layers.squared_error(w, self._masks(w), x, ones, y) + jnp.sum(columns[rows:] ** 2)
        return error + _decay(self.weight_decay, w)

    def pooled_predictions(self, w: Any) -> Float[Array, "rows outputs"]:
        """Those under the mean mask, on rows whose sum of squares is the samples' mean square."""
        w, inputs = tuple(w), self.x.shape[1]
        masked = tuple(
            (matrix * layers.Noise.of(masks, matrix).mean.reshape(1, -1), bias)
            for (matrix, bias), masks in zip(map(layers.parts, w), self._masks(w), strict=True)
        )
        outputs = jax.vmap(functools.partial(_outputs, masked))
        return outputs(self.compressed[:, :inputs], self.compressed[:, inputs])

    def _with_axes(self, w: Any) -> "DeepLinear":
        """With the axes of its inputs, if its first matrix can be eliminated."""
        first, masks = layers.parts(w[0])[0], constant(self)._masks(w)[0]
        rest = sum(leaf.size for leaf in jax.tree.leaves(w)) - first.size
        columns = len(first) + self.y.shape[1] + 1
        fits = rest <= _MOST_FACTORED and rest * len(first) * columns <= _MOST_COUPLED
        if self.axes is not None or not fits or not can_rotate(masks, len(w)):
            return self
        x, targets = jnp.split(
            constant(self.compressed).astype(first.dtype), [self.x.shape[1]], axis=1
        )
        axes = principal_axes(x, jnp.roll(targets, -1, axis=1), layers.Noise.of(masks, first))
        return eqx.tree_at(
            lambda p: p.axes, self.without_samples(), axes, is_leaf=lambda x: x is None
        )

    def coordinates(self, w: Any, span: Span = Span.RUN) -> tuple[AbstractCoordinates, Any]:
        return plain_coordinates(self._with_axes(w), w)

    def curvature(self, w: Any) -> Curvature:
        return _LayerCurvature(self, w)

    def network(self, w: Any) -> Network:
        network = functools.partial(
            Network,
            _loss,
            filter=self.filter,
            penalty=jax.tree_util.Partial(_decay, self.weight_decay),
            architecture=_architecture(w),
        )
        rows, inputs = self.compressed * len(self.compressed) ** 0.5, self.x.shape[1]
        pooled = network((rows[:, :inputs], rows[:, inputs + 1 :], rows[:, inputs]))
        return network((self.x, self.y), per_example=self.per_example, pooled=pooled)


class _LayerCurvature(Curvature):
    def hessian(self) -> AbstractHessian:
        coordinates, state = self.problem.coordinates(self.w, Span.ALL)
        (gradient, point, _), problem, w = coordinates.flattened(state), coordinates.problem, self.w
        if problem.axes is None:
            return by_size(gradient, point, matrix_free=len(point) > _MOST_FACTORED)
        later = zip(problem._masks(w)[1:], w[1:], strict=True)
        noises = [layers.Noise.of(masks, layers.parts(layer)[0]) for masks, layer in later]
        decay = jnp.asarray(problem.weight_decay, point.dtype)
        return Eliminated.at(gradient, tuple(w), noises, problem.axes, decay)

    def spectrum(self) -> Spectrum:
        """All of it where the Hessian is small enough to form."""
        small = optax.tree.size(self.w) <= DENSE_BY_DEFAULT
        return self.analyse(hessian=by_size if small else None).spectrum
