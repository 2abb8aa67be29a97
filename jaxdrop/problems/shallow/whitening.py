"""From samples to the whitened target, and from trained weights back to predictions."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxdrop.numerics import linalg, trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_floats, finite
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.interface import AbstractProblem, as_kind, checked
from jaxdrop.problems.shallow.problem import ShallowLinear
from jaxdrop.problems.shallow.weights import Weights


class Whitening(Result):
    """A regression problem whose inputs have been made orthonormal.

    Attributes:
        target: `(outputs, inputs)`, with Frobenius norm 1.
        scale: its norm before that. The rates of the unscaled problem are `scale` times larger.
        transform: maps an input, less its mean, to the whitened input.
        input_mean, output_mean: zero unless centred.
        rank: the rank of the inputs.
    """

    target: Float[Array, "e h"]
    scale: Float[Array, ""]
    transform: Float[Array, "h h"]
    input_mean: Float[Array, " h"]
    output_mean: Float[Array, " e"]
    rank: Int32[Array, ""]


def _polar(
    factor: Float[Array, "k h"], kept: Bool[Array, " k"], sizes: Array
) -> Float[Array, "k h"]:
    """The orthogonal factor of a matrix whose columns have these `sizes`, on its `kept` rows."""

    def plain() -> tuple[Array, Array]:
        left, _, right = linalg.svd(factor)
        return left, right

    def graded() -> tuple[Array, Array]:
        right = linalg.graded_svd(jnp.pad(factor, ((0, len(sizes) - len(kept)), (0, 0))))[1]
        left, triangle = jnp.linalg.qr(factor @ right[:, : len(kept)])
        return left * jnp.sign(jnp.diagonal(triangle))[None], right[:, : len(kept)]

    wide = trees.epsilon(sizes) * jnp.max(sizes) > 1e-6 * jnp.min(sizes)
    left, right = jax.lax.cond(wide, graded, plain)
    return jnp.where(kept[:, None] & kept[None], left, 0) @ right.T


def _drops_data(
    x: Float[Array, "n h"], right: Float[Array, "h k"], singular: Array, kept: Array, center: bool
) -> Bool[Array, ""]:
    """Whether a direction that is not `kept` holds more than the rounding of entries up to 1.

    The factorisation's own rounding is several times that, so the samples are asked again.
    """
    along = x @ jnp.where(kept[None], 0, right)
    along -= jnp.mean(along, axis=0, keepdims=True) if center else 0
    basis = x @ linalg.divide_or_zero(right, singular[None], kept[None])
    along -= basis @ (basis.T @ along)
    return jnp.linalg.eigvalsh(along.T @ along)[-1] > len(x) * trees.epsilon(x) ** 2


def _whiten(x: Float[Array, "n h"], y: Float[Array, "n e"], center: bool) -> Whitening:
    dtype, (samples, inputs) = trees.dtype_of((x, y)), x.shape
    data = jnp.concatenate([x.astype(dtype), y.astype(dtype)], axis=1)
    # The rank is judged in each column's own units, or a large feature would hide a small one.
    sizes = jnp.max(jnp.abs(data), axis=0)
    sizes = jnp.where(sizes == 0, 1, sizes)
    data = data / sizes[None]
    mean = jnp.mean(data, axis=0) if center else jnp.zeros_like(sizes)
    # A QR of the data has the data's condition number; X X' would square it.
    triangle = jnp.linalg.qr(data - mean[None], mode="r")[:inputs]
    left, singular, right = linalg.svd(triangle[:, :inputs])
    uncentred = singular[0] + samples**0.5 * jnp.linalg.norm(mean[:inputs])
    noise = linalg.tie_tolerance(data) * uncentred
    kept = singular > noise

    # The polar factor turns this whitening into the symmetric one, (X X')^(-1/2).
    factor = jnp.where(kept, singular, 0)[:, None] * right.T * sizes[None, :inputs]
    polar = _polar(factor, kept, sizes[:inputs])
    target = (triangle[:, inputs:] * sizes[None, inputs:]).T @ left @ polar
    inverse = linalg.divide_or_zero(1.0, singular, kept)[:, None] * right.T / sizes[None, :inputs]

    scale = jnp.linalg.norm(target)
    coarse = not tolerances(singular).tells_zeros and jnp.any(
        kept & (singular < 32 * noise)
    ) | jax.lax.cond(
        kept.all(),
        lambda: jnp.array(False),
        lambda: _drops_data((data - mean[None])[:, :inputs], right, singular, kept, center),
    )
    status = first_status(
        (~jnp.isfinite(scale + singular[0]), Status.INVALID_INPUT),
        (scale <= linalg.tie_tolerance(y) * jnp.linalg.norm(y).astype(dtype), Status.ZERO_TARGET),
        (coarse, Status.NEEDS_FLOAT64),
    )
    return Whitening(
        target=nan_if_failed(status, target / scale),
        scale=scale,
        transform=polar.T @ inverse,
        input_mean=(mean * sizes)[:inputs],
        output_mean=(mean * sizes)[inputs:],
        rank=jnp.sum(kept, dtype=jnp.int32),
        status=status,
    )


def whiten(x: Any, y: Any, *, center: bool = False, throw: bool = True) -> Whitening:
    """The target `Y = T X' (X X')^(-1/2)`, scaled to norm 1, with X = x' and T = y'.

    The pseudo-inverse is used where the inputs are rank deficient.

    Args:
        x: `(samples, inputs)`.
        y: `(samples, outputs)`, one-hot for classes, or `(samples,)` floats for one output.
        center: subtract the means of both first.

    >>> x = jax.random.normal(key, (100, 3))
    >>> jd.whiten(x, jnp.tanh(x[:, :2])).target.shape
    (2, 3)
    """
    if np.ndim(y) == 1:
        y = y if hasattr(y, "reshape") else np.asarray(y)
        if y.dtype.kind in "iu":
            raise ValueError(
                "y is a vector of integers: pass jax.nn.one_hot(y, classes) if they are labels, "
                "or y.astype(float) if they are one numeric output"
            )
        y = y.reshape(-1, 1)
    x, y = finite("x", as_floats("x", x, ndim=2)), finite("y", as_floats("y", y, ndim=2))
    if len(x) != len(y):
        raise ValueError(f"samples are rows, but x has {len(x)} of them and y has {len(y)}")
    return call(_whiten, x, y, center, throw=throw)


class Predictor(eqx.Module):
    """The network `x -> w2 w1 x + bias` on raw inputs. Call it on `(..., inputs)`."""

    weights: Weights
    bias: Float[Array, " e"]

    def __call__(self, x: Any) -> Float[Array, "*batch e"]:
        x = finite("x", as_floats("x", x))
        if x.shape[-1:] != self.weights.w1.shape[1:]:
            raise ValueError(
                f"x must have {self.weights.w1.shape[1]} inputs in its last axis, not {x.shape}"
            )
        return call(_predict, self, x)


def _predict(predictor: Predictor, x: Float[Array, "*batch h"]) -> Float[Array, "*batch e"]:
    (w1, w2), bias = predictor.weights, predictor.bias
    outputs = x.astype(w1.dtype) @ (w2 @ w1).T
    return outputs + jnp.broadcast_to(bias, outputs.shape)


def _unwhiten(whitening: Whitening, problem: ShallowLinear, w: Weights) -> Predictor:
    dtype = whitening.target.dtype
    factor = problem.coefficients(dtype)[1] * whitening.scale
    raw = Weights(w.w1.astype(dtype) @ whitening.transform, factor * w.w2.astype(dtype))
    return Predictor(raw, whitening.output_mean - raw.w2 @ (raw.w1 @ whitening.input_mean))


def unwhiten(whitening: Whitening, problem: AbstractProblem, w: Any) -> Predictor:
    """The network that predicts raw outputs from raw inputs, with each mask at its mean.

    >>> x = jax.random.normal(key, (100, 3))
    >>> whitening = jd.whiten(x, 2 * x[:, 0])
    >>> problem = jd.ShallowLinear(whitening.target, width=4, filter=jd.Dropout(keep_prob=0.5))
    >>> predict = jd.unwhiten(whitening, problem, jd.sample_minimizer(key, problem))
    >>> print(f"{predict(jnp.array([1.0, 0.0, 0.0]))[0]:.3f}")  # shrunk from 2 by dropout
    1.600
    """
    problem = as_kind(ShallowLinear, problem, "a DeepLinear takes the raw data itself")
    if whitening.target.shape != problem.target.shape:
        raise ValueError(
            f"the whitening has a target of shape {whitening.target.shape}, "
            f"but the problem's is {problem.target.shape}"
        )
    return call(_unwhiten, whitening, problem, checked(problem, w))
