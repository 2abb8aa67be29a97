"""A network's loss under one mask, under a lattice of masks, and under all masks."""

import copy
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
from jaxdrop.numerics import chunks, coins, models, tracing
from jaxdrop.numerics.checks import as_count
from jaxdrop.numerics.derivatives import in_any_mode, without_derivative
from jaxdrop.numerics.lattice import Lattice, draw_lattice, fast_key, key_like
from jaxdrop.numerics.own_coins import OwnCoins, find_coins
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
    return jax.random.key(0)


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
        self._traced = self._trace(w, example, _any_key())[0]
        jaxpr = self._traced.jaxpr
        graph = tracing.operations(jaxpr)

        keyed = network.takes_key or models.has_keys(w)
        self.draws_its_own = keyed and tracing.draws_random_bits(jaxpr.eqns)
        self._reverse_only = tracing.has_custom_vjp(jaxpr.eqns)
        architecture = network.architecture or infer_architecture(w, len(jaxpr.invars), graph)
        self.layout = Layout(w, example, architecture)
        # The filter's words come first, and then those of any own coins.
        self.words = self._filter_words = self.filter.word_count(self.layout)
        self.own_coins: OwnCoins | None = None
        words = jax.ShapeDtypeStruct((self.words,), jnp.uint32)
        masks = jax.eval_shape(lambda words: self.filter.masks(words, self.layout), words)
        self.chunk_sizes = measure(graph, self.layout, masks, batch, network.per_example)

    def _trace(self, *arguments: Any) -> tuple[Any, list[Any]]:
        """The jaxpr of the loss, and its inputs."""
        arrays, rest = eqx.partition(arguments, eqx.is_array)
        traced = jax.make_jaxpr(lambda arrays: self._loss(*eqx.combine(arrays, rest)))(arrays)
        return traced, jax.tree.leaves(arrays)

    def with_own_coins(self) -> "MaskedLoss":
        """The model's own dropout layers then take words as a filter does, if they can."""
        other = copy.copy(self)
        if self.draws_its_own and (found := find_coins(self._traced)):
            other.own_coins, other.words = found, self._filter_words + len(found.keep_probs)
        return other

    def keep_probs(self) -> Float[Array, " words"] | None:
        """`None` unless each word is a coin."""
        try:
            keep_probs = self.filter.keep_probs(self.layout)
        except ValueError:
            return None
        own = () if self.own_coins is None else self.own_coins.keep_probs
        return jnp.concatenate([keep_probs, jnp.asarray(own, keep_probs.dtype)])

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
        words = draw_lattice(fast_key(key), self.words, 1).point(0)
        return self.filter.masks(words, dataclasses.replace(self.layout, key=key))

    def _own_key(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return key_like(self.layout.key, key) if self.draws_its_own else key

    def _under(self, words: Array, w: Any, example: Any, key: PRNGKeyArray) -> tuple[Array, Any]:
        """One example's loss, and for an outcome the chance of its own coins."""
        filtered = self.masks(words[: self._filter_words], w, example).apply(w, example)
        if self.own_coins is None:
            return self._loss(*filtered, key), 1
        own = words[self._filter_words :]
        (loss,), chance = self.own_coins.evaluate(*self._trace(*filtered, _any_key()), own)
        return loss, chance

    def _differentiable(self, loss: Callable[[Any], Array], w: Any) -> Array:
        if not self._reverse_only:
            return loss(w)
        arrays, rest = eqx.partition(w, eqx.is_inexact_array)
        return in_any_mode(lambda arrays: loss(eqx.combine(arrays, rest)), arrays)(arrays)

    def over_examples(
        self,
        w: Any,
        words: Callable[[Array], Array],
        key: PRNGKeyArray,
        data: Any,
        weighted: bool = False,
    ) -> Float[Array, ""]:
        """The mean loss, each under `words(index)`; if `weighted`, times its own coins' chance."""
        count, key = self.batch_size or self.examples, self._own_key(key)

        def total(w: Any) -> Float[Array, ""]:
            # Under vmap, masks that do not depend on the example are formed once.
            def loss(index: Array, example: Any) -> Float[Array, ""]:
                value, chance = self._under(
                    words(index), w, example, jax.random.fold_in(key, index)
                )
                return value * chance if weighted and self.own_coins else value

            return chunks.sum_over(loss, count, self.chunk_sizes.examples, data)

        return self._differentiable(total, w) / count

    def unmasked(self, w: Any, index: Array) -> Float[Array, ""]:
        """The loss of one example, without masks."""
        return self._loss(w, jax.tree.map(lambda leaf: leaf[index], self.network.data), _any_key())

    def of_example(self, w: Any, key: PRNGKeyArray, index: Array) -> Float[Array, ""]:
        """The loss of one example under the mask that `key` gives, without the penalty."""
        example, key = jax.tree.map(lambda leaf: leaf[index], self.network.data), fast_key(key)
        words = draw_lattice(jax.random.fold_in(key, 0), self.words, 1).point(0)
        key = self._own_key(key)
        return self._differentiable(lambda w: self._under(words, w, example, key)[0], w)

    def penalty(self, w: Any) -> Array | int:
        return 0 if self.network.penalty is None else as_loss("penalty", self.network.penalty(w))

    def enumerated(self, w: Any) -> Float[Array, ""]:
        """The exact risk."""
        advice = "use estimate_risk, or sampled(key, problem) for the verbs that take no key"
        if self.draws_its_own and self.own_coins is None:
            raise ValueError(
                "the model draws random numbers of its own that cannot be listed, as independent "
                f"calls of jax.random.bernoulli can; put it in evaluation mode, or {advice}"
            )
        own, filtered = self.words - self._filter_words, self.filter.outcome_count(self.layout)
        if (count := filtered << own) * self.examples > MAX_EVALUATIONS:
            mode = "put the model in evaluation mode, or " if own else ""
            raise ValueError(
                f"enumerating 2^{math.log2(count):,.0f} masks on {self.examples:,} example(s) is "
                f"over the limit of 2^{math.log2(MAX_EVALUATIONS):.0f} evaluations; {mode}{advice}"
            )

        def term(index: Array, _: None) -> Float[Array, ""]:
            words, chance = self.filter.outcome(index >> own, self.layout)
            words = jnp.concatenate([words, coins.outcome(index, own)])
            loss = self.over_examples(w, lambda _: words, _any_key(), self.network.data, True)
            return chance.astype(loss.dtype) * loss

        return chunks.sum_over(term, count, self.chunk_sizes.masks) + self.penalty(w)

    def for_sampling(self, key: PRNGKeyArray) -> "MaskedLoss":
        """For the user's `key`. A derivative through a coin's threshold would be silently wrong."""
        reason = "a sampled risk has no derivative with respect to its filter; use an exact risk"
        self.filter = without_derivative(self.network.filter, reason)
        self.layout = dataclasses.replace(self.layout, key=key)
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

        loss = self.over_examples(w, words, jax.random.fold_in(own_key, point), data)
        return loss + self.penalty(w)
