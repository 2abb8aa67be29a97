"""Any loss under any filter."""

import inspect
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrop.filters.interface import AbstractFilter, as_filter
from jaxdrop.filters.mixture import Mixture
from jaxdrop.filters.sites import Architecture
from jaxdrop.numerics import models, selection
from jaxdrop.numerics.checks import as_callable, finite
from jaxdrop.problems.interface import AbstractProblem
from jaxdrop.problems.masked import MaskedLoss, as_loss


def as_examples(data: Any) -> Any:
    """`data` as finite arrays that list the same number of examples along their first axis."""

    def is_table(node: Any) -> bool:
        return isinstance(node, list) and all(np.isscalar(x) for x in jax.tree.leaves(node))

    data = jax.tree.map(jnp.asarray, data, is_leaf=is_table)
    shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
    if data is not None and {shape[:1] for shape in shapes} in ({()}, {(0,)}, set()):
        raise ValueError(f"the data hold no examples: their shapes are {shapes}")
    if len({shape[:1] for shape in shapes}) > 1:
        raise ValueError(f"the data must have one row for each example, but they are {shapes}")
    return finite("data", data)


class Network(AbstractProblem):
    """The risk `D(W) = E mean over examples of loss(F * W, example) + penalty(W)`.

    `risk` sums over all masks F, those of the model's own dropout layers too, and refuses if they
    are too many. Then use `estimate_risk`, `dropout_sgd`, or `sampled` for the verbs that take no
    key.

    Attributes:
        loss: `loss(weights, example)`, a scalar for one example; without data, `loss(weights)`.
            If it has a parameter `key`, each call gets a fresh one, for its own dropout layers.
            Keys inside the weights, such as those of `nnx.Dropout`, are refreshed too.
        data: a pytree of arrays with one row for each example, or `None`.
        filter: the law of the masks. With `None`, only the model's own layers are random.
        per_example: draw masks for each example, as frameworks do, and not once a batch.
            The risk is the same, the variance is lower, and a draw costs more.
        penalty: a term on the unmasked weights, such as weight decay.
        trainable: the parameters that are trained, by default all: names of leaves or layers, a
            pytree of booleans as for `equinox.partition` or `optax.masked`, or a filter of Flax
            NNX. The others stay as they are, and a filter still masks them.
        architecture: the layers, for a problem that knows them; by default they are inferred.
        pooled: a `Network` on fewer examples with the same mean loss under every mask, if there
            is one. It serves where a step takes all the examples.

    >>> path = jd.Network(lambda w: (1 - w[0] * w[1]) ** 2, filter=jd.DropConnect(keep_prob=0.5))
    >>> print(jd.risk(path, jnp.ones(2)))  # 3/4 (1 - 0)^2 + 1/4 (1 - 4)^2
    3.0
    """

    loss: Any
    data: Any
    filter: AbstractFilter
    penalty: Any
    per_example: bool = eqx.field(static=True)
    trainable: Any = eqx.field(static=True)
    takes_key: bool = eqx.field(static=True)
    architecture: Architecture | None = eqx.field(static=True)
    pooled: "Network | None"

    def __init__(
        self,
        loss: Any,
        data: Any = None,
        *,
        filter: Any,
        per_example: bool = False,
        penalty: Any = None,
        trainable: Any = None,
        architecture: Architecture | None = None,
        pooled: "Network | None" = None,
    ) -> None:
        self.loss = as_callable("loss", loss)
        self.data = as_examples(data)
        self.filter = Mixture() if filter is None else as_filter(filter)
        self.penalty = None if penalty is None else as_callable("penalty", penalty)
        self.per_example = bool(per_example) and data is not None
        self.trainable = selection.as_selection(trainable)
        self.takes_key = "key" in inspect.signature(loss).parameters
        self.architecture, self.pooled = architecture, pooled

    def for_batches(self, batch_size: int | None) -> "Network":
        """The cheapest `Network` with this one's noise at this batch size."""
        if batch_size is None:
            return self if self.pooled is None or self.per_example else self.pooled
        if self.data is not None and batch_size > (count := len(jax.tree.leaves(self.data)[0])):
            raise ValueError(f"batch_size is {batch_size:,}, but there are only {count:,} examples")
        return self

    def partition(self, w: Any) -> tuple[Any, Any]:
        return selection.partition(w, self.trainable)

    def risk(self, w: Any) -> Float[Array, ""]:
        return MaskedLoss(self, w).with_own_coins().enumerated(w)

    def network(self, w: Any) -> "Network":
        return self


class Unmasked(AbstractProblem):
    """A plain function of the weights, as a problem: its mean, if they hold random layers."""

    loss: Any

    def __init__(self, loss: Any) -> None:
        self.loss = as_callable("loss", loss)

    def risk(self, w: Any) -> Float[Array, ""]:
        if models.has_keys(w):
            return Network(self.loss, filter=None).risk(w)
        return as_loss("loss", self.loss(models.copy(w)))
