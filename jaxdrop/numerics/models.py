"""Users' weights: any pytree of arrays, an Equinox model or a Flax NNX model."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxdrop.numerics import trees
from jaxdrop.numerics.checks import as_floats


def flax_types(*names: str) -> tuple[type, ...]:
    """These classes of Flax NNX. Whoever has a Flax model has imported it, so it is optional."""
    nnx = sys.modules.get("flax.nnx")
    return () if nnx is None else tuple(getattr(nnx, name) for name in names)


class Leaf(NamedTuple):
    """A leaf with its dotted name, such as `layers.1.weight`, and the nodes above it."""

    name: str
    value: Any
    ancestors: tuple[Any, ...]

    def innermost(self, kinds: tuple[type, ...]) -> Any:
        return next((node for node in reversed(self.ancestors) if isinstance(node, kinds)), None)

    @property
    def module(self) -> Any:
        return self.innermost((eqx.Module, *flax_types("Module")))

    @property
    def variable(self) -> Any:
        return self.innermost(flax_types("Variable"))

    @property
    def trainable(self) -> bool:
        state = self.variable is not None and not isinstance(self.variable, flax_types("Param"))
        return eqx.is_inexact_array(self.value) and not state

    @property
    def is_key(self) -> bool:
        return eqx.is_array(self.value) and jax.dtypes.issubdtype(
            self.value.dtype, jax.dtypes.prng_key
        )


def _walk(node: Any, names: tuple[str, ...], ancestors: tuple[Any, ...]) -> Iterator[Leaf]:
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
        if not path:
            yield Leaf(".".join(names), child, ancestors)
        else:
            # A Flax variable stands for its value.
            wrapper = isinstance(node, flax_types("Variable"))
            name = () if wrapper else (jax.tree_util.keystr(path, simple=True),)
            yield from _walk(child, names + name, (*ancestors, node))


def leaves(tree: Any) -> list[Leaf]:
    """The leaves of `tree`, in JAX's order."""
    return list(_walk(tree, (), ()))


def map_leaves(function: Callable[[Leaf], Any], tree: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), map(function, leaves(tree)))


def trainable(w: Any) -> Any:
    """`w` with `None` for all but its parameters."""
    return map_leaves(lambda leaf: leaf.value if leaf.trainable else None, w)


def frozen(w: Any) -> Any:
    """The rest of `w`: functions, settings, batch statistics and random state."""
    return map_leaves(lambda leaf: None if leaf.trainable else leaf.value, w)


def copy(w: Any) -> Any:
    """New nodes around the same leaves. A Flax model changes its own state when it is called."""
    return jax.tree.map(lambda leaf: leaf, w)


def with_fresh_keys(w: Any, key: PRNGKeyArray) -> Any:
    """A new copy of `w` whose own random layers draw from `key`, each in a stream of its own."""
    streams = [leaf.name for leaf in leaves(w) if leaf.is_key]

    def refreshed(leaf: Leaf) -> Any:
        if not leaf.is_key:
            return leaf.value
        return jax.random.split(jax.random.fold_in(key, streams.index(leaf.name)), leaf.value.shape)

    return map_leaves(refreshed, w)


def refuse_batch_statistics(before: Any, after: Any) -> None:
    """`after` is a copy of `before` that has run on one example, which is no batch to normalise."""
    values = {leaf.name: leaf.value for leaf in leaves(before)}
    for leaf in leaves(after):
        # Neither sign is enough: a call can override the mode, and `nnx.jit` renews all state.
        norm = isinstance(leaf.module, flax_types("BatchNorm"))
        if norm and not leaf.module.use_running_average and leaf.value is not values[leaf.name]:
            raise ValueError(
                f"the BatchNorm that holds {leaf.name} is in training mode, but the model sees one "
                "example at a time; set its use_running_average to True"
            )


def _refuse_tied(w: Any) -> None:
    seen: dict[int, str] = {}
    for leaf in leaves(w):
        tied = leaf.trainable and leaf.variable is not None
        if tied and (first := seen.setdefault(id(leaf.variable), leaf.name)) != leaf.name:
            raise ValueError(
                f"{first} and {leaf.name} are one Flax parameter, and a pytree would untie them; "
                "keep it in one place, and use it twice in the forward pass"
            )


def as_parameters(w: Any, like: Any = None) -> Any:
    """`w` with its parameters in the widest dtype among them and the arrays `like`.

    A number outside any model is a parameter too; inside one it is a setting.
    """

    def converted(leaf: Leaf) -> Any:
        in_model = leaf.module is not None or leaf.variable is not None
        if not leaf.trainable and (in_model or leaf.is_key or callable(leaf.value)):
            return leaf.value
        return as_floats(f"weights {leaf.name}".strip(), leaf.value)

    _refuse_tied(w)
    w = map_leaves(converted, w)
    if not jax.tree.leaves(trainable(w)):
        raise ValueError("the weights hold no array of floats")
    dtype = np.result_type(trees.dtype_of(w), *(x.dtype for x in jax.tree.leaves(like)))
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, w)


def as_direction(direction: Any, w: Any) -> Any:
    """`direction` with the structure and dtype of the parameters of `w`."""
    given = jax.tree.leaves(trainable(as_parameters(direction)))
    needed, structure = jax.tree.flatten(trainable(w))
    found, expected = ([leaf.shape for leaf in side] for side in (given, needed))
    if found != expected:
        raise ValueError(f"direction must be shaped like the weights, {expected}, not {found}")
    return jax.tree.unflatten(structure, (leaf.astype(trees.dtype_of(w)) for leaf in given))
