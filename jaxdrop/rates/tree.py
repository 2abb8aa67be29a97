"""A tree's conserved quantities, the limit that they fix, and the published bounds.

The bounds are (2.36) and (2.37) of Senén Cerdà (2023).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_scalar, is_concrete
from jaxdrop.numerics.status import Result, Status, first_status, nan_if_failed
from jaxdrop.problems.interface import AbstractProblem, as_kind, checked, require_own_risk
from jaxdrop.problems.linear.tree import Tree


def _squares_below(tree: Tree, leaves: Float[Array, " leaves"]) -> Float[Array, " edges"]:
    """For each inner edge, the sum of the squared leaf weights under it."""
    return (
        jnp.zeros(len(tree.parents), leaves.dtype).at[tree.paths[:, :-1]].add(leaves[:, None] ** 2)
    )


def _conserved(tree: Tree, w: Float[Array, " edges"]) -> Float[Array, " inner"]:
    return (w**2 - _squares_below(tree, w[tree.paths[:, -1]]))[tree.inner_edges]


def conserved_quantities(tree: AbstractProblem, w: Any) -> Float[Array, " inner"]:
    """`C_g = W_g^2 - (the sum of W_l^2 over the leaf edges below g)`, for g in `tree.inner_edges`.

    >>> fork = jd.Tree([1.0], [[1.0, 2.0]], parents=[-1, 0, 0], filter=jd.Dropout(keep_prob=0.5))
    >>> print(jd.conserved_quantities(fork, [3.0, 1.0, 2.0]))
    [4.]
    """
    tree = as_kind(Tree, tree, "imbalance has those of two layers")
    return call(_conserved, tree, checked(tree, w))


def _positive_start(tree: Tree, w0: Any) -> Float[Array, " edges"]:
    conserved = conserved_quantities(tree, w0)
    if is_concrete(conserved) and (np.asarray(conserved) <= 0).any():
        raise ValueError(
            f"every conserved quantity must be positive, but the least is {conserved.min():.3g}; "
            "start from sample_tree_weights, or use gradient_flow"
        )
    return checked(tree, w0)


def _sample_tree_weights(key: PRNGKeyArray, tree: Tree, delta: Any, bound: Any) -> Array:
    dtype, leaves = trees.dtype_of((tree.x, tree.y)), tree.paths[:, -1]
    delta, bound = jnp.asarray(delta, dtype), jnp.asarray(bound, dtype)
    uniform = jax.random.uniform(key, (len(tree.parents),), dtype)
    inner = 2 * delta + (bound - 2 * delta) * uniform
    w = inner.at[leaves].set((2 * uniform[leaves] - 1) * delta / len(leaves) ** 0.5)
    return jnp.where(bound > 2 * delta, w, jnp.nan)


def sample_tree_weights(
    key: PRNGKeyArray, tree: AbstractProblem, *, delta: ArrayLike = 0.4, bound: ArrayLike = 1.0
) -> Float[Array, " edges"]:
    """A start for which `tree_bounds` hold: large inner weights and small leaves, as in (2.23).

    Inner weights are uniform from `2 delta` to `bound`, so that every `C_g` is over `2 delta^2`.
    Leaf weights are uniform within `delta / sqrt(leaves)` of zero.

    >>> fork = jd.Tree([1.0], [[1.0, 2.0]], parents=[-1, 0, 0], filter=jd.Dropout(keep_prob=0.5))
    >>> print(jd.conserved_quantities(fork, jd.sample_tree_weights(key, fork)) > 0.32)
    [ True]
    """
    tree = as_kind(Tree, tree, "use sample_weights")
    delta, bound = as_scalar("delta", delta), as_scalar("bound", bound)
    if is_concrete(delta) and is_concrete(bound) and bound <= 2 * delta:
        raise ValueError(f"bound must be over 2 delta, but they are {bound} and {delta}")
    return call(_sample_tree_weights, key, tree, delta, bound)


class TreeLimit(Result):
    """The `weights` at which the flow ends."""

    weights: Float[Array, " edges"]


def _tree_limit(tree: Tree, w0: Float[Array, " edges"]) -> TreeLimit:
    above, leaves, depth = tree.paths[:, :-1], tree.paths[:, -1], tree.paths.shape[1]
    conserved = jnp.zeros_like(w0).at[tree.inner_edges].set(_conserved(tree, w0))
    # An inner weight cannot pass through zero while its C is positive.
    require_own_risk(tree, "coefficients")
    targets = tree.coefficients(w0.dtype)[1] * jnp.prod(jnp.sign(w0[above]), axis=1)

    def inner_squares(logs: Array) -> Array:
        return conserved + _squares_below(tree, targets * jnp.exp(-logs))

    def defect(logs: Array) -> Array:
        """`logs` are those of the paths' inner products. Its slopes are between 1 and the depth."""
        return logs - jnp.sum(jnp.log(inner_squares(logs)[above]), axis=1) / 2

    start = jnp.zeros_like(targets)
    logs = jax.lax.fori_loop(0, 50 * depth, lambda _, x: x - defect(x) / depth, start)
    w = jnp.sign(w0) * jnp.sqrt(inner_squares(logs).at[leaves].set(1))
    w = w.at[leaves].set(targets * jnp.exp(-logs))
    status = first_status(
        (~(jnp.all(conserved[above] > 0) & trees.all_finite(targets)), Status.INVALID_INPUT),
        (~(jnp.max(jnp.abs(defect(logs))) <= trees.epsilon(w) ** 0.75), Status.UNRESOLVED),
    )
    return TreeLimit(nan_if_failed(status, w), status=status)


def tree_limit(tree: AbstractProblem, w0: Any, *, throw: bool = True) -> TreeLimit:
    """The flow's limit without running it: `P_k = z_k`, with the conserved quantities of `w0`.

    They must be positive. `sharp_rate` at the limit is then the run's exact rate.

    >>> fork = jd.Tree([1.0], [[1.0, 2.0]], parents=[-1, 0, 0], filter=jd.Dropout(keep_prob=0.5))
    >>> limit = jd.tree_limit(fork, [1.0, 0.0, 0.0]).weights
    >>> print(jnp.round(limit[0] * limit[1:], 6))
    [0.5 1. ]
    """
    tree = as_kind(Tree, tree, "take the limit of gradient_flow")
    return call(_tree_limit, tree, _positive_start(tree, w0), throw=throw)


class TreeBounds(Result):
    """Descent with a step of at most `step_size` shrinks `D - D_opt` as `exp(-step rate t / 2)`.

    Attributes:
        rate: `tau = 4 nu exp(-1/2) C_min^(L - 1)`.
        excess_risk: `D - D_opt` at the start.
    """

    step_size: Float[Array, ""]
    rate: Float[Array, ""]
    excess_risk: Float[Array, ""]


def _tree_bounds(tree: Tree, w0: Float[Array, " edges"]) -> TreeBounds:
    require_own_risk(tree, "coefficients")
    (leaves, depth), (gain, targets) = tree.paths.shape, tree.coefficients(w0.dtype)
    least = jnp.min(_conserved(tree, w0), initial=jnp.inf)
    excess = gain * jnp.sum((targets - jnp.prod(w0[tree.paths], axis=1)) ** 2)
    # The least M that bounds the start, with M^L over every target.
    bound = jnp.maximum(jnp.max(jnp.abs(w0)), jnp.max(jnp.abs(targets)) ** (1 / depth))
    growth = bound ** (2 * (depth - 1))
    steps = (
        math.exp(0.5) * least**depth / (16 * leaves * depth * growth * excess),
        1 / (12 * gain * len(w0) * leaves * growth),
        1 / (2 * gain * least ** (depth - 1)),
    )
    rate = 4 * gain * math.exp(-0.5) * least ** (depth - 1)
    status = first_status((~((least > 0) & jnp.isfinite(excess)), Status.INVALID_INPUT))
    return TreeBounds(
        *nan_if_failed(status, (jnp.min(jnp.stack(steps)), rate, excess)), status=status
    )


def tree_bounds(tree: AbstractProblem, w0: Any, *, throw: bool = True) -> TreeBounds:
    """The published step size and rate for descent from `w0`, whose `C_g` must be positive.

    >>> fork = jd.Tree([1.0], [[1.0, 2.0]], parents=[-1, 0, 0], filter=jd.Dropout(keep_prob=0.5))
    >>> print(f"{jd.tree_bounds(fork, [1.0, 0.0, 0.0]).rate:.3f}")
    4.852
    """
    tree = as_kind(Tree, tree, "use sharp_rate")
    return call(_tree_bounds, tree, _positive_start(tree, w0), throw=throw)
