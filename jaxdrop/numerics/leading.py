"""The largest eigenvalues of a symmetric operator, each as often as it occurs.

One Krylov space holds one vector of each eigenspace. So Lanczos runs again, orthogonal to what it
has found, until that brings nothing new. Given the vectors of a nearby operator, it starts from
them, and runs again only for a direction among them that it has lost.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.lanczos import RitzPairs, ritz_pairs

_MAX_CYCLES = 500


class _Search(NamedTuple):
    found: RitzPairs
    start: Float[Array, " n"]
    passes: Array
    again: Bool[Array, ""]


def leading_eigenpairs(
    operator: Callable[[Array], Array], earlier: Float[Array, "count n"], tolerance: Array
) -> tuple[RitzPairs, Bool[Array, ""]]:
    """As many pairs as `earlier` has rows (zero if none are known), and whether they settled."""
    (count, length), epsilon = earlier.shape, trees.epsilon(earlier)
    size = 2 * (count + 3)
    if length <= 2 * size:  # the matrix is no larger than a basis
        matrix = jax.lax.map(operator, jnp.eye(length, dtype=earlier.dtype))
        values, vectors = jnp.linalg.eigh(matrix)
        values, vectors = values[::-1][:count], vectors.T[::-1][:count]
        residuals = jnp.linalg.norm(vectors @ matrix - values[:, None] * vectors, axis=1)
        return RitzPairs(values, vectors, residuals), jnp.array(True)
    generic, cold = trees.generic_like(earlier[0]) / length**0.5, ~earlier.any()

    def allowed(values: Array) -> Array:
        scale = jnp.max(jnp.abs(values), where=jnp.isfinite(values), initial=0)
        return tolerance * jnp.abs(values) + 50 * epsilon * scale

    def real(values: Array) -> Array:
        """An exhausted Krylov space is padded with exact zeros."""
        return jnp.where((values == 0) & values.any(), -jnp.inf, values)

    def one_pass(search: _Search) -> _Search:
        old, least = search.found, search.found.values[-1]

        def unsettled(values: Array, residuals: Array) -> Array:
            both = jnp.concatenate([real(values)[:count], old.values])
            matters = (both >= jnp.sort(both)[-count])[:count]
            coarse = residuals[:count] > allowed(both)[:count]
            # A value below all that were found needs only to be known to stay there.
            may_rise = values[0] + 10 * residuals[0] > least
            return jnp.any(matters & coarse) | (may_rise & coarse[0])

        new = ritz_pairs(
            operator,
            search.start,
            unsettled=unsettled,
            size=size,
            max_cycles=_MAX_CYCLES,
            rank=lambda values: -real(values),
            orthogonal_to=old.vectors,
        )
        values = jnp.where(new.vectors.any(axis=1), new.values, -jnp.inf)
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), old, new._replace(values=values))
        order = jnp.argsort(-both.values)[:count]
        found = jax.tree.map(lambda rows: rows[order], both)
        gained = ~(values[0] <= least + allowed(old.values)[-1]) | jnp.isinf(found.values[-1])

        overlaps = earlier @ both.vectors.T
        missing, mixes = jnp.linalg.eigh(earlier @ earlier.T - overlaps @ overlaps.T)
        lost = mixes[:, -1] @ earlier + jnp.roll(generic, search.passes + 1) * jnp.where(
            cold, 1, 0.1
        )
        again = gained & (cold | (missing[-1] > 0.5) | jnp.isinf(found.values[-1]))
        again &= (search.passes < count) & ~jnp.isnan(new.values[0])
        found = found._replace(residuals=found.residuals + 0 * new.values[0])
        return _Search(found, lost, search.passes + 1, again)

    nothing = RitzPairs(jnp.full(count, -jnp.inf, earlier.dtype), 0 * earlier, 0 * earlier[:, 0])
    start = jnp.sum(earlier, axis=0) + 0.1 * generic
    search = _Search(nothing, start, jnp.int32(0), jnp.array(True))
    found = jax.lax.while_loop(lambda search: search.again, one_pass, search).found
    return found, jnp.all(
        (found.residuals <= 2 * allowed(found.values)) & jnp.isfinite(found.values)
    )
