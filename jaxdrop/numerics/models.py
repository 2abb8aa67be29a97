"""Users' weights: any pytree of arrays, an Equinox model or a Flax NNX model."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from jaxdrop.numerics import tracing, trees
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
    is_state: bool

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
        return eqx.is_inexact_array(self.value) and not self.is_state

    @property
    def is_key(self) -> bool:
        return eqx.is_array(self.value) and jax.dtypes.issubdtype(
            self.value.dtype, jax.dtypes.prng_key
        )


def _holds_state(node: Any, name: str, child: Any) -> bool:
    """Whether a library keeps this child of `node` apart from the parameters."""
    if isinstance(node, Mapping) and "flax.linen" in sys.modules:
        collections = isinstance(node.get("params"), Mapping) and isinstance(child, Mapping)
        return collections and name != "params"
    if isinstance(node, flax_types("Variable")):
        return not isinstance(node, flax_types("Param"))
    return isinstance(node, eqx.nn.State | eqx.nn.StateIndex)


def _walk(
    node: Any, names: tuple[str, ...], ancestors: tuple[Any, ...], is_state: bool
) -> Iterator[Leaf]:
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
        if not path:
            yield Leaf(".".join(names), child, ancestors, is_state)
        else:
            name = jax.tree_util.keystr(path, simple=True)
            # A Flax variable stands for its value.
            below = names if isinstance(node, flax_types("Variable")) else (*names, name)
            state = is_state or _holds_state(node, name, child)
            yield from _walk(child, below, (*ancestors, node), state)


def leaves(tree: Any) -> list[Leaf]:
    """The leaves of `tree`, in JAX's order."""
    return list(_walk(tree, (), (), False))


def map_leaves(function: Callable[[Leaf], Any], tree: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), map(function, leaves(tree)))


def trainable(w: Any) -> Any:
    """`w` with `None` for all but its parameters."""
    return map_leaves(lambda leaf: leaf.value if leaf.trainable else None, w)


def frozen(w: Any) -> Any:
    """The rest of `w`: functions, settings, batch statistics and random state."""
    return map_leaves(lambda leaf: None if leaf.trainable else leaf.value, w)


def among(tree: Any, parameters: Any, w: Any) -> Any:
    """The parameters of `tree`, which is shaped like `w`, that `parameters` has too."""
    held = {leaf.name for leaf in leaves(w)} - {leaf.name for leaf in leaves(parameters)}
    return map_leaves(lambda leaf: None if leaf.name in held else leaf.value, trainable(tree))


def padded(direction: Any, w: Any) -> Any:
    """A direction in some parameters of `w`, as a model that is zero in the others."""
    return eqx.combine(direction, optax.tree.zeros_like(trainable(w)), frozen(w))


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


def has_keys(w: Any) -> bool:
    return any(leaf.is_key for leaf in leaves(w))


def refuse_random(function: Callable[[Any], Any], w: Any) -> None:
    """With the keys that it happens to hold, a model's dropout would give one mask's result."""
    if has_keys(w):
        closed = eqx.filter_make_jaxpr(lambda w: function(copy(w)))(w)[0]
        if tracing.draws_random_bits(closed.jaxpr.eqns):
            raise ValueError(
                "the model draws random masks, as a Dropout layer does in training mode; "
                "call its eval(), or pose it as a Network with filter=None"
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


def as_direction(direction: Any, parameters: Any, w: Any) -> Any:
    """`direction` with the structure and dtype of these `parameters` of `w`."""
    given = jax.tree.leaves(among(as_parameters(direction), parameters, w))
    needed, structure = jax.tree.flatten(parameters)
    found, expected = ([leaf.shape for leaf in side] for side in (given, needed))
    if found != expected:
        raise ValueError(f"direction must be shaped like the weights, {expected}, not {found}")
    return jax.tree.unflatten(structure, (leaf.astype(trees.dtype_of(w)) for leaf in given))
