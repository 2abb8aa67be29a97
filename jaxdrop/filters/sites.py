"""Where a filter applies: leaves of the weights, or one axis of them."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdrop.numerics import models, trees


class Site(NamedTuple):
    """A leaf and the axis along which its mask varies; with `None`, every entry has its own."""

    leaf: str
    axis: int | None


_OWN_LAYERS = "Or put the library's own Dropout layers in the model, and give filter=None"
# The sites of a group consume the same units, and share one mask.
Group = tuple[Site, ...]


class Architecture(NamedTuple):
    """What is known of a model's layers.

    Attributes:
        matrices: the leaves that are weights proper, as opposed to biases and norms.
        inputs: the input axis of each layer whose layout is known.
        hidden: the groups of sites that consume hidden units, or why they are unknown.
        obstacles: for each other matrix, why no mask on it is a dropout layer before it.
    """

    matrices: tuple[str, ...]
    inputs: tuple[Site, ...]
    hidden: tuple[Group, ...] | str
    obstacles: tuple[tuple[str, str], ...] = ()


def chain(matrices: tuple[str, ...], first_hidden: int = 1) -> Architecture:
    """Layers `(out, in)` that feed one another in order."""
    inputs = tuple(Site(name, 1) for name in matrices)
    return Architecture(matrices, inputs, tuple((site,) for site in inputs[first_hidden:]))


def _name(name: Any) -> str:
    if not isinstance(name, str | int):
        raise ValueError(f"a site is named by a string such as 'layers.1', not by {name!r}")
    return str(name)


def as_groups(sites: Any) -> tuple[Group, ...] | None:
    """A user's `sites`: names, or a mapping from a name (or several with one mask) to an axis."""
    if sites is None:
        return None
    if isinstance(sites, str | int):
        sites = [sites]
    if not len(sites):
        raise ValueError("sites is empty, so nothing would be masked")
    if not isinstance(sites, Mapping):
        return tuple((Site(_name(name), None),) for name in sites)
    return tuple(
        tuple(Site(_name(name), operator.index(axis)) for name in names)
        for key, axis in sites.items()
        for names in [key if isinstance(key, tuple) else (key,)]
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a filter can see: the weights, one example, and the model's architecture.

    A key for a user's function gets the implementation of `key`, or else JAX's default.
    """

    weights: Any
    example: Any
    architecture: Architecture
    key: Any = None

    @property
    def dtype(self) -> np.dtype:
        return trees.dtype_of(self.weights)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        found = models.leaves(self.weights)
        return {leaf.name: leaf.value.shape for leaf in found if leaf.trainable}

    def mask_shape(self, site: Site) -> tuple[int, ...]:
        shape = self.shapes[site.leaf]
        return tuple(n if site.axis in (None, axis) else 1 for axis, n in enumerate(shape))

    def size(self, group: Group) -> int:
        """How many independent values the mask of `group` has."""
        return math.prod(self.mask_shape(group[0]))

    def layers(self) -> list[tuple[Group, Site]]:
        """For each hidden layer of a plain chain: the sites that make its units, and their user."""
        inputs, hidden = self.architecture.inputs, self.architecture.hidden
        hidden = () if isinstance(hidden, str) else hidden
        found = []
        for before, after in itertools.pairwise(inputs):
            if before.axis is None or len(self.shapes[before.leaf]) != 2 or (after,) not in hidden:
                break
            layer = before.leaf.rpartition(".")[0]
            beside = [name for name in self.shapes if layer and name.startswith(f"{layer}.")]
            biases = [Site(name, 0) for name in beside if len(self.shapes[name]) == 1]
            if self.size((made := Site(before.leaf, 1 - before.axis),)) == self.size((after,)):
                found.append(((made, *biases), after))
        if not found or len(found) != len(self.architecture.matrices) - 1:
            raise ValueError(
                "this needs hidden units between linear layers that feed one another in the order "
                "of their weights, as in a DeepLinear of depth 2 or more, or an equinox.nn.MLP"
            )
        return found

    def _leaves(self, name: str) -> list[str]:
        """The leaf of this name, or else the matrices of the layer or block of this name."""
        below = [leaf for leaf in self.architecture.matrices if leaf.startswith(f"{name}.")]
        if name not in self.shapes and not below:
            raise ValueError(f"the weights have no leaf {name!r}; they have {list(self.shapes)}")
        return [name] if name in self.shapes else below

    def _input_of(self, leaf: str) -> Site:
        for site in self.architecture.inputs:
            if site.leaf == leaf:
                return site
        reason = dict(self.architecture.obstacles).get(leaf, "is no matrix")
        raise ValueError(
            f"cannot tell which axis of {leaf!r} to mask: it {reason}. For one mask along an "
            f"axis, shared by all its uses, give sites={{{leaf!r}: axis}}. {_OWN_LAYERS}"
        )

    def _along(self, group: Group) -> Group:
        sites = []
        for name, axis in group:
            for leaf in self._leaves(name):
                rank = len(self.shapes[leaf])
                if axis is None or not -rank <= axis < rank:
                    raise ValueError(f"{leaf!r} has shape {self.shapes[leaf]} and no axis {axis}")
                sites.append(Site(leaf, axis % rank))
        if len({self.size((site,)) for site in sites}) > 1:
            shapes = {site.leaf: self.mask_shape(site) for site in sites}
            raise ValueError(f"sites that share a mask must have as many units, not {shapes}")
        return tuple(sites)

    def place(self, groups: tuple[Group, ...] | None, *, units: bool) -> tuple[Group, ...]:
        """A filter's sites as leaves. Where no axis is given, `units` asks for the input axis."""
        if groups is None and units:
            if isinstance(self.architecture.hidden, str):
                raise ValueError(
                    f"cannot tell where the hidden units are: {self.architecture.hidden}. For "
                    "one mask that all uses of a layer share, give the filter sites={leaf: input "
                    f"axis}}, among {self.shapes}. {_OWN_LAYERS}"
                )
            return self.architecture.hidden
        if groups is None:
            return tuple((Site(leaf, None),) for leaf in self.architecture.matrices)
        placed: list[Group] = []
        for group in groups:
            if group[0].axis is not None:
                placed.append(self._along(group))
            else:
                leaves = self._leaves(group[0].leaf)
                placed += [(self._input_of(x) if units else Site(x, None),) for x in leaves]
        every = [site for group in placed for site in group]
        if twice := {site.leaf for site in every if every.count(site) > 1}:
            raise ValueError(f"the sites name {sorted(twice)} more than once")
        return tuple(placed)
