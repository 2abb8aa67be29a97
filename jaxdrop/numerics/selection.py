"""Which parameters of a model are trained."""

import sys
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxdrop.numerics import models


def as_selection(trainable: Any) -> Hashable:
    """A user's `trainable`, as a tuple of names or a filter of Flax NNX; `None` for all."""
    given = models.leaves(trainable)
    if given and all(isinstance(leaf.value, bool | np.bool_) for leaf in given):
        return tuple(leaf.name for leaf in given if leaf.value)
    if trainable is None or (callable(trainable) and isinstance(trainable, Hashable)):
        return trainable
    if not all(isinstance(leaf.value, str | int) for leaf in given):
        raise ValueError(
            "trainable must be names of leaves or layers, a pytree of booleans like the weights, "
            f"or one filter of Flax NNX, not {trainable!r}"
        )
    return tuple(str(leaf.value) for leaf in given)


def _is_within(name: str, part: str) -> bool:
    return not part or f"{name}.".startswith(f"{part}.")


def _passes(filter: Any, leaf: models.Leaf) -> bool:
    if leaf.variable is None:
        raise ValueError(
            f"a filter is for a Flax NNX model, and {leaf.name!r} is not in one; "
            "give trainable as names, or as a pytree of booleans like the weights"
        )
    path = tuple(int(key) if key.isdecimal() else key for key in leaf.name.split("."))
    return bool(sys.modules["flax.nnx"].filterlib.to_predicate(filter)(path, leaf.variable))


def partition(w: Any, selection: Any = None) -> tuple[Any, Any]:
    """The parameters of `w` that are selected, and the rest, for `equinox.combine`."""
    leaves = models.leaves(w)
    chosen = [leaf for leaf in leaves if leaf.trainable]
    names = [leaf.name for leaf in chosen]
    if isinstance(selection, tuple):
        for part in selection:
            if not any(_is_within(leaf.name, part) for leaf in leaves):
                raise ValueError(f"the weights have no leaf {part!r}; they have {names}")
        chosen = [x for x in chosen if any(_is_within(x.name, part) for part in selection)]
    elif selection is not None:
        chosen = [leaf for leaf in chosen if _passes(selection, leaf)]
    if selection is not None and not chosen:
        raise ValueError(f"trainable selects none of the parameters {names}")
    marks = set(map(id, chosen))
    flags = (id(leaf) in marks for leaf in leaves)
    return eqx.partition(w, jax.tree.unflatten(jax.tree.structure(w), flags))
