"""A function of an input whose value is random, and any model under a filter as one."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxdrop.filters.interface import AbstractFilter, Masks, as_filter
from jaxdrop.numerics import models
from jaxdrop.numerics.averages import mean_and_variance
from jaxdrop.numerics.calls import compiled
from jaxdrop.numerics.checks import as_callable, finite
from jaxdrop.problems.masked import MaskedLoss
from jaxdrop.problems.network import Network

# Past this many masks, sampling is the cheaper way to an audit.
_MOST_ENUMERATED = 2**16
EVALUATIONS_AT_ONCE = 256


class AbstractRandomModel(eqx.Module):
    """A random function of one input. To share a draw between inputs, `vmap` over them alone."""

    @abc.abstractmethod
    def __call__(self, key: PRNGKeyArray, x: Any) -> Array:
        """The output under the masks that `key` gives."""

    @abc.abstractmethod
    def replaced(self, x: Any) -> Array:
        """The output with every mask replaced by its mean."""

    @abc.abstractmethod
    def target(self, x: Any) -> Array:
        """The output of the network without masks."""

    def moments(self, x: Any) -> tuple[Array, Array] | None:
        """The output's exact mean and variance, entry by entry; `None` if they must be sampled."""
        return None

    def cost(self, x: Any) -> int:
        """About how many numbers one output holds at once, which sizes the batches."""
        return sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(self, eqx.is_array)))


def _total(predict: Any, w: Any, x: Any) -> Array:
    return jnp.sum(predict(w, x))


class DropoutModel(AbstractRandomModel):
    """`predict(F * weights, x)`, for any weights or model and any filter.

    >>> filter = jd.DropConnect(keep_prob=0.5, rescale=False)
    >>> print(DropoutModel(jnp.dot, jnp.ones(2), filter).replaced(jnp.array([1.0, 2.0])))
    1.5
    """

    predict: Any
    weights: Any
    filter: AbstractFilter

    def __init__(self, predict: Any, weights: Any, filter: Any) -> None:
        self.predict = as_callable("predict", predict)
        self.weights = finite("weights", models.as_parameters(weights))
        self.filter = as_filter(filter)

    def fitted(self, x: Any) -> MaskedLoss:
        """The filter, placed on these weights."""
        data = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], x)
        network = Network(jax.tree_util.Partial(_total, self.predict), data, filter=self.filter)
        masked = MaskedLoss(network, self.weights)
        if masked.draws_its_own:
            raise ValueError(
                "the model draws masks of its own; put it in evaluation mode, and give its "
                "dropout as the filter"
            )
        return masked

    def under(self, masks: Masks, x: Any) -> Array:
        return self.predict(*masks.apply(self.weights, x))

    @compiled
    def __call__(self, key: PRNGKeyArray, x: Any) -> Array:
        return self.under(self.fitted(x).draw(key), x)

    @compiled
    def replaced(self, x: Any) -> Array:
        return self.under(self.filter.mean_masks(self.fitted(x).layout), x)

    @compiled
    def target(self, x: Any) -> Array:
        return self.under(Masks(), x)

    @compiled
    def moments(self, x: Any) -> tuple[Array, Array] | None:
        masked = self.fitted(x)
        try:
            count = self.filter.outcome_count(masked.layout)
        except ValueError:
            return None
        if count > _MOST_ENUMERATED:
            return None

        def outcome(index: Array) -> tuple[Array, Array]:
            words, chance = self.filter.outcome(index, masked.layout)
            return self.under(masked.masks(words, self.weights, x), x), chance

        return mean_and_variance(outcome, count, min(masked.chunk_sizes.masks, EVALUATIONS_AT_ONCE))
