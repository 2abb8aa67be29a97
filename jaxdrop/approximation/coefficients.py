"""The coefficients a_U for which `sum_U a_U E psi(1_U * f) = psi(1)`, whatever psi is.

A subset U, or a mask, is an index whose bit i stands for block i.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrop.filters.bernoulli import as_keep_probs, probability
from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_floats, is_concrete

MAX_BLOCKS = 20
# With a law for each subset, the table of laws has the square of that many entries.
_MAX_BLOCKS_WITH_OWN_LAWS = 12


def check_blocks(blocks: int, limit: int = MAX_BLOCKS) -> None:
    if blocks > limit:
        count = f" = {2**blocks:,}" if blocks < 64 else ""
        raise ValueError(
            f"{blocks:,} blocks have 2^{blocks}{count} subsets; the limit is 2^{limit}"
        )


def along_bits(table: Array, mix: Callable[[int, Array, Array], tuple[Array, Array]]) -> Array:
    """For each block, replace the rows without and with it by `mix(block, without, within)`."""
    for block in range(len(table).bit_length() - 1):
        halves = table.reshape(-1, 2, 2**block, *table.shape[1:])
        mixed = jnp.stack(mix(block, halves[:, 0], halves[:, 1]), axis=1)
        # Fused, each pass would compute all the earlier ones twice.
        table = jax.lax.optimization_barrier(mixed.reshape(table.shape))
    return table


def subset_bits(subset: Array, blocks: int) -> Array:
    return (subset[..., None] >> jnp.arange(blocks, dtype=subset.dtype)) & 1 == 1


def independent_coefficients(keep_probs: Float[Array, " r"]) -> Float[Array, " subsets"]:
    inverse = 1 / probability(keep_probs, keep_probs.dtype)

    def of(inverse: Array) -> Array:
        subsets = jnp.arange(2 ** len(inverse), dtype=jnp.int32)
        members = jax.vmap(subset_bits, (0, None))(subsets, len(inverse))
        return jnp.prod(jnp.where(members, inverse[None], 1 - inverse[None]), axis=1)

    low, high = jnp.split(inverse, [len(inverse) // 2])
    return jnp.outer(*jax.lax.optimization_barrier((of(high), of(low)))).ravel()


def subset_coefficients(keep_probs: Any) -> Float[Array, " subsets"]:
    """For independent blocks: `a_U = prod_(i in U) 1/p_i  prod_(i not in U) (1 - 1/p_i)`.

    Returns 2^r values, for r up to 20. Bit i of the index says whether block i is in U.

    >>> print(subset_coefficients([0.5, 0.25]))
    [ 3. -6. -4.  8.]
    """
    keep_probs = jnp.atleast_1d(as_keep_probs(keep_probs))
    check_blocks(len(keep_probs))
    return call(independent_coefficients, keep_probs)


def _for_one_law(law: Float[Array, " masks"]) -> Float[Array, " subsets"]:
    all_kept = along_bits(law, lambda _, without, within: (without + within, within))
    return along_bits(1 / all_kept, lambda _, without, within: (without - within, within))


def _for_own_laws(laws: Float[Array, "subsets masks"]) -> Float[Array, " subsets"]:
    subsets = jnp.arange(len(laws))

    def law_within(subset: Array, law: Array) -> Array:
        return jnp.zeros_like(law).at[subsets & subset].add(law)

    full = (subsets == subsets[-1]).astype(laws.dtype)
    return jax.scipy.linalg.solve_triangular(jax.vmap(law_within)(subsets, laws).T, full)


def law_coefficients(law: Any) -> Float[Array, " subsets"]:
    """The coefficients for blocks that depend on one another.

    Args:
        law: the probability of each of the 2^r masks, for r up to 20. Or a square table whose row U
            is the law used with subset U, for r up to 12.

    >>> print(jnp.round(42 * law_coefficients([0.1, 0.2, 0.3, 0.4]), 9))
    [ 17. -35. -45. 105.]
    """
    shape = np.shape(law)
    if len(shape) not in (1, 2) or len(set(shape)) > 1 or shape[0].bit_count() != 1:
        raise ValueError(f"law must have the shape (2^r,) or (2^r, 2^r), not {shape}")
    limit = MAX_BLOCKS if len(shape) == 1 else _MAX_BLOCKS_WITH_OWN_LAWS
    check_blocks(shape[0].bit_length() - 1, limit)
    law = as_floats("law", law)
    if is_concrete(law):
        given = np.asarray(law)
        if not (given.min() >= 0 and np.abs(given.sum(-1) - 1).max() < trees.epsilon(law) ** 0.5):
            raise ValueError("a law's probabilities must be at least 0, and add up to 1")
        if not given[..., -1].all():
            raise ValueError(
                "the mask of all ones never occurs, so no coefficients cancel the bias"
            )
    return call(_for_one_law if law.ndim == 1 else _for_own_laws, law)
