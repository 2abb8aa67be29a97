"""Losses from exponential families, and identities that split them."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrop.diagnostics.families import AbstractFamily, as_family
from jaxdrop.numerics import chunks, models
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_callable, as_floats, finite, is_concrete
from jaxdrop.numerics.convex import minimise_convex
from jaxdrop.problems.network import as_examples


def _loss(family: AbstractFamily, predict: Any, w: Any, example: tuple[Any, Any]) -> Array:
    return family.loss(predict(w, example[0]), example[1])


def _apply(model: Any, x: Any) -> Array:
    return model(x)


def bregman_loss(family: Any, predict: Any = _apply) -> Any:
    """The loss `d_Phi(y, mean(predict(weights, x)))` on examples `(x, y)`, for a `Network`.

    Args:
        predict: gives the natural parameters. By default the weights are a model, and are called.

    >>> from jaxdrop.diagnostics.families import Poisson
    >>> loss = bregman_loss(Poisson(), jnp.dot)
    >>> print(f"{loss(jnp.log(3.5), (1.0, 2.0)):.9f}")
    0.380768424
    """
    return jax.tree_util.Partial(_loss, as_family(family), as_callable("predict", predict))


class Split(NamedTuple):
    """A divergence as the sum of two terms."""

    first: Float[Array, ""]
    second: Float[Array, ""]

    @property
    def total(self) -> Float[Array, "*batch"]:
        return self.first + self.second


def _means(output: Any, target: Any) -> tuple[Array, Array]:
    pair = finite("means", (as_floats("output", output), as_floats("target", target)))
    if pair[0].shape != pair[1].shape:
        raise ValueError(f"output and target have the shapes {pair[0].shape} and {pair[1].shape}")
    return models.as_parameters(pair)


def _defined(result: Any, needs: str) -> Any:
    if any(is_concrete(part) and not np.isfinite(part).all() for part in result):
        raise ValueError(f"{needs} must lie strictly inside the family's range of means")
    return result


def _with_origin(family: Any) -> AbstractFamily:
    if not as_family(family).has_origin:
        raise ValueError(f"theta = 0 is not a member of the {type(family).__name__} family")
    return family


def _fit_and_regulariser(family: AbstractFamily, output: Array, target: Array) -> Split:
    natural, origin = family.natural(target), family.log_partition(jnp.zeros_like(target))
    fit = family.log_partition(natural) - jnp.vdot(natural, output) - origin
    return Split(fit, family.conjugate(output) + origin)


def fit_and_regulariser(family: Any, output: Any, target: Any) -> Split:
    """`d_Phi(output, target)` as a fit plus the KL divergence from the member with theta = 0.

    Both are means, and a batch is summed. It is an identity: the minimizer is still the target.

    >>> from jaxdrop.diagnostics.families import Bernoulli
    >>> fit, regulariser = fit_and_regulariser(Bernoulli(), 0.3, 0.6)
    >>> print(f"{regulariser:.9f}")
    0.082282879
    """
    split = call(_fit_and_regulariser, _with_origin(family), *_means(output, target))
    return _defined(split, "the target")


def _cumulant_gaps(family: AbstractFamily, output: Array) -> tuple[Array, Array]:
    origin, covariance = jnp.zeros_like(output), jax.hessian(family.log_partition)
    return output - family.mean(origin), covariance(family.natural(output)) - covariance(origin)


def cumulant_gaps(family: Any, output: Any) -> tuple[Array, Array]:
    """The mean and the covariance of the member with mean `output`, less those at theta = 0.

    >>> from jaxdrop.diagnostics.families import Bernoulli
    >>> print(*(f"{gap:.2f}" for gap in cumulant_gaps(Bernoulli(), 0.3)))
    -0.20 -0.04
    """
    return _defined(
        call(_cumulant_gaps, _with_origin(family), as_floats("output", output)), "output"
    )


def _accuracy_normal_split(
    family: AbstractFamily, output: Array, target: Array, normals: Array
) -> Split:
    natural = family.natural(output)

    def dual(multipliers: Array) -> Array:
        return (
            family.log_partition(natural + multipliers @ normals) - multipliers @ normals @ target
        )

    nearest = family.mean(natural + minimise_convex(dual, jnp.zeros_like(normals[:, 0])) @ normals)
    return Split(family.divergence(target, nearest), family.divergence(nearest, output))


def accuracy_normal_split(family: Any, output: Any, target: Any, *, normals: Any) -> Split:
    """`d_Phi(target, output)` as the accuracy `d_Phi(target, P)` plus `d_Phi(P, output)`.

    P is the point of the affine set `normals @ y = normals @ target` nearest to the output.

    Args:
        normals: in rows. The simplex has one, of all ones.

    >>> from jaxdrop.diagnostics.families import Poisson
    >>> output, target = [0.5, 1.2, 0.1], [0.2, 0.3, 0.5]
    >>> split = accuracy_normal_split(Poisson(), output, target, normals=[1, 1, 1])
    >>> print(f"{split.first:.6f} {split.second:.6f}")
    0.793359 0.212213
    """
    output, target = _means(output, target)
    normals = jnp.atleast_2d(as_floats("normals", normals)).astype(output.dtype)
    if normals.shape[1:] != output.shape:
        raise ValueError(
            f"normals of shape {normals.shape} do not fit one output of {output.shape}"
        )
    return _defined(
        call(_accuracy_normal_split, as_family(family), output, target, normals), "output"
    )


def _capacity(family: AbstractFamily, predict: Any, w: Any, inputs: Any) -> Float[Array, ""]:
    state, rest = models.trainable(w), models.frozen(w)
    models.refuse_random(lambda w: predict(w, jax.tree.map(lambda leaf: leaf[0], inputs)), w)

    def one(_: Array, x: Any) -> Array:
        natural, slope = jax.jvp(lambda v: predict(eqx.combine(v, rest), x), (state,), (state,))
        return jnp.vdot(slope, family.fisher_times(natural, slope))

    count = len(jax.tree.leaves(inputs)[0])
    return chunks.sum_over(one, count, 1024, inputs) / count


def fisher_rao_capacity(
    family: Any, weights: Any, inputs: Any, *, predict: Any = _apply
) -> Float[Array, ""]:
    """The squared Fisher-Rao norm `w'Fw = mean (Jw)' Hess Psi(f) (Jw)`, with `J = df/dw`.

    >>> from jaxdrop.diagnostics.families import UnitGaussian
    >>> print(fisher_rao_capacity(UnitGaussian(), jnp.ones(2), jnp.eye(2), predict=jnp.dot))
    1.0
    """
    weights, predict = (
        finite("weights", models.as_parameters(weights)),
        as_callable("predict", predict),
    )
    return call(_capacity, as_family(family), predict, weights, as_examples(inputs))
