"""How far a random model is from its target: bias, variance, and the error of using mean masks."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.approximation.models import EVALUATIONS_AT_ONCE, AbstractRandomModel
from jaxdrop.numerics import chunks, trees
from jaxdrop.numerics.averages import Average, accumulate
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_count, as_floats
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.problems.network import as_examples
from jaxdrop.problems.sampling import DEFAULT_SAMPLES, as_samples

_NUMBERS_AT_ONCE = 2**23
# Exact moments form the masked weights once for at least so many inputs.
_FEWEST_INPUTS = 8


class Audit(Result):
    """For each input, summed over the outputs. `mean_squared_error = squared_bias + variance`.

    Attributes:
        mean: the mean output.
        replacement_error: the distance from the target when each mask is replaced by its mean.
        standard_error: that of `mean`, in norm; 0 where the masks were enumerated. Sampling adds
            about its square to `squared_bias`.
    """

    mean: Array
    squared_bias: Float[Array, " inputs"]
    variance: Float[Array, " inputs"]
    mean_squared_error: Float[Array, " inputs"]
    replacement_error: Float[Array, " inputs"]
    standard_error: Float[Array, " inputs"]


def as_inputs(model: Any, inputs: Any) -> Array:
    if not isinstance(model, AbstractRandomModel):
        raise ValueError(f"expected a model such as DropoutModel, not {type(model).__name__}")
    return as_examples(as_floats("inputs", inputs))


def over_inputs(function: Any, model: AbstractRandomModel, inputs: Array) -> Any:
    """`vmap(function)(inputs)`, in chunks if the model is large."""
    return chunks.map_over(function, inputs, _NUMBERS_AT_ONCE // model.cost(inputs[0]))


def draws_at_once(model: AbstractRandomModel, inputs: Array) -> int:
    return min(_NUMBERS_AT_ONCE // (model.cost(inputs[0]) * len(inputs)), EVALUATIONS_AT_ONCE)


def _realisation(
    key: PRNGKeyArray, model: AbstractRandomModel, inputs: Array, index: Array
) -> Array:
    return over_inputs(lambda x: model(jax.random.fold_in(key, index), x), model, inputs)


def over_outputs(array: Array) -> Float[Array, " inputs"]:
    return jnp.sum(array.reshape(len(array), -1), axis=1)


def _audit(
    key: PRNGKeyArray, model: AbstractRandomModel, inputs: Array, targets: Any, samples: int
) -> Audit:
    own = over_inputs(model.target, model, inputs)
    if targets is not None and (targets.size != own.size or len(targets) != len(own)):
        raise ValueError(
            f"targets must be shaped like the outputs, {own.shape}, not {targets.shape}"
        )
    targets = own if targets is None else targets.reshape(own.shape).astype(own.dtype)
    at_once = _NUMBERS_AT_ONCE // (EVALUATIONS_AT_ONCE * model.cost(inputs[0]))
    exact = chunks.map_over(model.moments, inputs, max(at_once, _FEWEST_INPUTS))
    if exact is None:
        found = accumulate(
            lambda index: _realisation(key, model, inputs, index),
            samples,
            draws_at_once(model, inputs),
            Average.empty,
        )
        mean, variance, error = found.mean, found.squares / samples, found.standard_error()
    else:
        (mean, variance), error = exact, jnp.zeros_like(own)
    replaced = over_inputs(model.replaced, model, inputs)
    bias, variance = over_outputs((mean - targets) ** 2), over_outputs(variance)
    lengths = (jnp.sqrt(over_outputs(each**2)) for each in (replaced - targets, error))
    figures = mean, bias, variance, bias + variance, *lengths
    status = first_status((~trees.all_finite(figures), Status.INVALID_INPUT))
    return Audit(*nan_if_failed(status, figures), status=status)


def audit(
    key: PRNGKeyArray,
    model: AbstractRandomModel,
    inputs: Any,
    *,
    targets: Any = None,
    samples: int = DEFAULT_SAMPLES,
    throw: bool = True,
) -> Audit:
    """Split a random model's error at each of `inputs`: exactly if it can, and else by sampling.

    Args:
        targets: what the outputs should be. By default, those of the network without masks.

    >>> from jaxdrop.approximation import DropoutModel
    >>> model = DropoutModel(jnp.dot, jnp.ones(2), jd.DropConnect(keep_prob=0.5, rescale=False))
    >>> found = audit(key, model, [[1.0, 2.0]])
    >>> print(found.squared_bias, found.variance, found.replacement_error)
    [2.25] [1.25] [1.5]
    """
    targets = None if targets is None else as_examples(as_floats("targets", targets))
    samples = as_samples(samples)
    return call(_audit, key, model, as_inputs(model, inputs), targets, samples, throw=throw)


def _realisations(
    key: PRNGKeyArray, model: AbstractRandomModel, inputs: Array, count: int
) -> Array:
    indices, most = jnp.arange(count, dtype=jnp.int32), draws_at_once(model, inputs)
    return chunks.map_over(lambda index: _realisation(key, model, inputs, index), indices, most)


def realisations(
    key: PRNGKeyArray, model: AbstractRandomModel, inputs: Any, *, count: int
) -> Array:
    """`count` draws of the whole function, `(count, inputs, ...)`: all inputs share each draw.

    >>> from jaxdrop.approximation import DropoutModel
    >>> model = DropoutModel(jnp.dot, jnp.ones(2), jd.DropConnect(keep_prob=0.5))
    >>> realisations(key, model, jnp.eye(2), count=5).shape
    (5, 2)
    """
    return call(_realisations, key, model, as_inputs(model, inputs), as_count("count", count))
