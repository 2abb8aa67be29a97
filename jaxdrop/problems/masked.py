"""A network's loss under one mask, under a lattice of masks, and under all masks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from jaxdrop.filters.interface import Masks
from jaxdrop.filters.layers import infer_architecture
from jaxdrop.filters.sites import Layout
from jaxdrop.numerics import chunks, models, tracing
from jaxdrop.numerics.checks import as_count
from jaxdrop.numerics.derivatives import without_derivative
from jaxdrop.numerics.lattice import KEY_IMPLEMENTATION, Lattice, draw_lattice, fast_key
from jaxdrop.problems.chunk_sizes import measure

# The most evaluations of the loss, masks times examples, that an enumeration may take.
MAX_EVALUATIONS = 2**28


def as_loss(name: str, value: Any) -> Float[Array, ""]:
    if not eqx.is_inexact_array(value) or value.shape != ():
        found = jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", value)
        raise ValueError(f"the {name} must return one floating-point scalar, not {found}")
    return value


def as_batch_size(batch_size: Any) -> int | None:
    return None if batch_size is None else as_count("batch_size", batch_size)


def _any_key() -> PRNGKeyArray:
    """For a loss that takes a key, where no value drawn from it is used."""
    return jax.random.wrap_key_data(jnp.zeros(2, jnp.uint32), impl=KEY_IMPLEMENTATION)


class MaskedLoss:
    """A `Network` fitted to the shapes of some weights. It exists only while a kernel is traced.

    Making one traces the loss, which checks it, finds its layers and sizes the chunks.
    """

    def __init__(self, network: Any, w: Any, batch_size: int | None = None) -> None:
        self.network, self.filter = network, network.filter
        self.examples = len(jax.tree.leaves(network.data)[0]) if network.data is not None else 1
        if batch_size is not None and network.data is None:
            raise ValueError("this problem has no examples, so it takes no batch_size")
        self.batch_size, batch = batch_size, batch_size or self.examples
        example = jax.tree.map(lambda leaf: leaf[0], network.data)
        arrays, rest = eqx.partition(w, eqx.is_array)
        jaxpr = jax.make_jaxpr(
            lambda arrays, example, key: self._loss(eqx.combine(arrays, rest), example, key)
        )(arrays, example, _any_key()).jaxpr
        graph = tracing.operations(jaxpr)

        keyed = network.takes_key or any(leaf.is_key for leaf in models.leaves(w))
        self.draws_its_own = keyed and tracing.draws_random_bits(jaxpr)
        self.layout = Layout(w, example, network.architecture or infer_architecture(w, graph))
        self.words = self.filter.word_count(self.layout)
        words = jax.ShapeDtypeStruct((self.words,), jnp.uint32)
        masks = jax.eval_shape(lambda words: self.filter.masks(words, self.layout), words)
        self.chunk_sizes = measure(graph, self.layout, masks, batch, network.per_example)

    def _loss(self, w: Any, example: Any, key: PRNGKeyArray) -> Float[Array, ""]:
        own_key, loss_key = jax.random.split(key)
        arguments = () if self.network.data is None else (example,)
        keywords = {"key": loss_key} if self.network.takes_key else {}
        model = models.with_fresh_keys(w, own_key)
        value = self.network.loss(model, *arguments, **keywords)
        if arguments:
            models.refuse_batch_statistics(w, model)
        return as_loss("loss", value)

    def masks(self, words: UInt32[Array, " words"], w: Any, example: Any) -> Masks:
        return self.filter.masks(
            words, dataclasses.replace(self.layout, weights=w, example=example)
        )

    def draw(self, key: PRNGKeyArray) -> Masks:
        """One draw of the filter, for the weights and the example that this was fitted to."""
        return self.filter.masks(draw_lattice(fast_key(key), self.words, 1).point(0), self.layout)

    def _over_examples(
        self, w: Any, words: Callable[[Array], Array], key: PRNGKeyArray, data: Any
    ) -> Float[Array, ""]:
        # Under vmap, masks that do not depend on the example are formed once.
        def loss(index: Array, example: Any) -> Float[Array, ""]:
            masked = self.masks(words(index), w, example).apply(w, example)
            return self._loss(*masked, jax.random.fold_in(key, index))

        count = self.batch_size or self.examples
        return chunks.sum_over(loss, count, self.chunk_sizes.examples, data) / count

    def unmasked(self, w: Any, index: Array) -> Float[Array, ""]:
        """The loss of one example, without masks."""
        return self._loss(w, jax.tree.map(lambda leaf: leaf[index], self.network.data), _any_key())

    def of_example(self, w: Any, key: PRNGKeyArray, index: Array) -> Float[Array, ""]:
        """The loss of one example under the mask that `key` gives, without the penalty."""
        example, key = jax.tree.map(lambda leaf: leaf[index], self.network.data), fast_key(key)
        words = draw_lattice(jax.random.fold_in(key, 0), self.words, 1).point(0)
        return self._loss(*self.masks(words, w, example).apply(w, example), key)

    def penalty(self, w: Any) -> Array | int:
        return 0 if self.network.penalty is None else as_loss("penalty", self.network.penalty(w))

    def enumerated(self, w: Any) -> Float[Array, ""]:
        """The exact risk."""
        advice = "use estimate_risk, or sampled(key, problem) for the verbs that take no key"
        if self.draws_its_own:
            raise ValueError(f"the model draws masks of its own, which cannot be listed; {advice}")
        count = self.filter.outcome_count(self.layout)
        if count * self.examples > MAX_EVALUATIONS:
            raise ValueError(
                f"enumerating 2^{math.log2(count):,.0f} masks on {self.examples:,} example(s) is "
                f"over the limit of 2^{math.log2(MAX_EVALUATIONS):.0f} evaluations; {advice}"
            )

        def term(index: Array, _: None) -> Float[Array, ""]:
            words, chance = self.filter.outcome(index, self.layout)
            loss = self._over_examples(w, lambda _: words, _any_key(), self.network.data)
            return chance.astype(loss.dtype) * loss

        return chunks.sum_over(term, count, self.chunk_sizes.masks) + self.penalty(w)

    def for_sampling(self) -> "MaskedLoss":
        """The derivative through a coin's threshold would be silently wrong, so it is refused."""
        reason = "a sampled risk has no derivative with respect to its filter; use an exact risk"
        self.filter = without_derivative(self.network.filter, reason)
        return self

    def lattice(self, key: PRNGKeyArray, points: int) -> Lattice | None:
        """The words that a whole batch shares; `None` if each example draws its own."""
        if self.network.per_example:
            return None
        return draw_lattice(jax.random.fold_in(key, 0), self.words, points)

    def sample(
        self, w: Any, key: PRNGKeyArray, shared: Lattice | None, points: int = 1, point: Any = 0
    ) -> Float[Array, ""]:
        """The loss at one `point` of the lattice of this `key`, on its mini-batch if it has one."""
        mask_key, own_key, batch_key = (jax.random.fold_in(key, part) for part in (1, 2, 3))
        data = self.network.data
        if self.batch_size is not None:
            batch_key = jax.random.fold_in(batch_key, point)
            rows = jax.random.randint(batch_key, (self.batch_size,), 0, self.examples, jnp.int32)
            data = jax.tree.map(lambda leaf: leaf[rows], data)

        def words(example: Array) -> UInt32[Array, " words"]:
            if shared is not None:
                return shared.point(point)
            own = draw_lattice(jax.random.fold_in(mask_key, example), self.words, points)
            return own.point(point)

        loss = self._over_examples(w, words, jax.random.fold_in(own_key, point), data)
        return loss + self.penalty(w)

    def lattice_mean(
        self, w: Any, key: PRNGKeyArray, shared: Lattice | None, points: int, chunk: int
    ) -> Float[Array, ""]:
        """An unbiased estimate of the risk from `points` stratified masks."""
        total = chunks.sum_over(lambda i, _: self.sample(w, key, shared, points, i), points, chunk)
        return total / points
