"""The branching at which a dropout tree is accurate enough. The theory gives no usable one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.approximation.audit import as_inputs, draws_at_once, over_inputs, over_outputs
from jaxdrop.approximation.first_layer import FirstLayer
from jaxdrop.approximation.trees import DropoutTree
from jaxdrop.numerics import chunks
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_scalar

_MAX_DOUBLINGS, _MAX_RUNS = 24, 10**6
# Enough runs that the bound is met with up to about a third of the allowed failures.
_EXPECTED_FAILURES = 30


class AccurateTree(NamedTuple):
    """A `tree` that misses the tolerance somewhere on the grid with a chance under `failure_bound`.

    The bound is from `runs` draws, and holds with the confidence asked for. Between the grid's
    points nothing is known.
    """

    tree: DropoutTree
    failure_bound: float
    runs: int


def _largest_errors(
    key: PRNGKeyArray, tree: DropoutTree, grid: Array, runs: int, count: Any
) -> tuple[Float[Array, " runs"], Array]:
    """Over the grid: in each run with `count` copies at every level, and with mean masks."""
    targets = over_inputs(tree.target, tree, grid)
    count = count if isinstance(count, int) else count.astype(targets.dtype)

    def largest(model: Callable[[Array], Array]) -> Array:
        return jnp.sqrt(jnp.max(over_outputs((over_inputs(model, tree, grid) - targets) ** 2)))

    def run(index: Array) -> Array:
        masks = tree.draw(jax.random.fold_in(key, index), [count] * len(tree.branching), count)
        return largest(lambda x: tree.under(masks, x))

    indices = jnp.arange(runs, dtype=jnp.int32)
    return chunks.map_over(run, indices, draws_at_once(tree, grid)), largest(tree.replaced)


def accurate_tree(
    key: PRNGKeyArray,
    network: Any,
    grid: Any,
    *,
    filter: Any,
    tolerance: float,
    failure_prob: float | None = None,
    confidence: float = 0.95,
    shared: bool = True,
    first_layer: FirstLayer | None = None,
) -> AccurateTree:
    """Double the branching until `P[max over the grid of |error| > tolerance] < failure_prob`.

    It decides the tree's shape, so it cannot run under `jit`. The options are `DropoutTree`'s; a
    `first_layer` gets as many copies as the branching.

    Args:
        grid: the inputs, in rows, at which the error is measured.
        failure_prob: by default the tolerance, and at most 0.05.
        confidence: with which Clopper and Pearson's bound holds, over all doublings together.

    >>> from jaxdrop.approximation import Perceptron
    >>> network = Perceptron([jnp.ones((2, 1)), jnp.ones((1, 2))], jnp.tanh)
    >>> grid, filter = jnp.linspace(-1, 1, 20), jd.DropConnect(keep_prob=0.5)
    >>> accurate_tree(key, network, grid, filter=filter, tolerance=0.1).tree.branching
    (1024,)
    """
    tolerance = float(as_scalar("tolerance", tolerance))
    failure_prob = min(tolerance, 0.05) if failure_prob is None else failure_prob
    as_scalar("failure_prob", failure_prob, _EXPECTED_FAILURES / _MAX_RUNS, 1, "[)")
    doubt = (1 - float(as_scalar("confidence", confidence, 0, 1))) / (_MAX_DOUBLINGS + 1)
    runs, doublings = math.ceil(_EXPECTED_FAILURES / failure_prob), 0

    def tree_with(count: int) -> DropoutTree:
        first = first_layer and first_layer.with_copies(count)
        return DropoutTree(network, filter, branching=count, shared=shared, first_layer=first)

    grid = as_inputs(smallest := tree_with(1), grid)
    while doublings <= _MAX_DOUBLINGS:
        count, own = 2**doublings, jax.random.fold_in(key, doublings)
        # A shared tree has the same shapes at every size, so one compilation serves the search.
        tree, copies = (smallest, np.int32(count)) if shared else (tree_with(count), count)
        errors, bias = jax.device_get(call(_largest_errors, own, tree, grid, runs, copies))
        if not bias < tolerance:
            raise ValueError(
                f"even with mean masks the error is {bias:.2g}; lower the first layer's scale"
            )
        failures = np.sum(~(errors <= tolerance))
        bound = float(scipy.special.betaincinv(failures + 1, max(runs - failures, 1e-9), 1 - doubt))
        if bound < failure_prob:
            return AccurateTree(tree_with(count), bound, runs)
        # The error falls as 1/sqrt(N), so sizes far too small are skipped.
        excess = np.nan_to_num(np.quantile(errors, 1 - failure_prob) / tolerance, nan=1, posinf=1)
        doublings += int(np.clip(2 * np.log2(max(excess, 1)) - 1, 1, 8))
    raise ValueError(f"no branching up to 2^{_MAX_DOUBLINGS} reaches this tolerance; ask for less")
