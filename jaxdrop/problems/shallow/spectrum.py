"""The normal spectrum and its slowest mode, put together from the blocks of the Hessian."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics.branches import rarely, replaced_if
from jaxdrop.numerics.status import (
    Status,
    at_precision,
    first_status,
    nan_if_failed,
    worst_status,
)
from jaxdrop.problems.results import Mode, Part, Spectrum
from jaxdrop.problems.shallow import core, outer
from jaxdrop.problems.shallow.eigenvalues import Eigenvalues, joined
from jaxdrop.problems.shallow.location import locate
from jaxdrop.problems.shallow.shrinkage import Shrinkage
from jaxdrop.problems.shallow.unfiltered import Factorization
from jaxdrop.problems.shallow.weights import Weights

# A rate with a larger estimated relative error is withheld.
_RELATIVE_ERROR = 1e-3
# The largest dense matrix that the whole spectrum may need: 0.5 GB in float64.
MAX_ORDER = 8192


def _smallest_with_error(found: Eigenvalues) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The error reaches down to the lowest that any entry could be, not only the smallest."""
    values = found.or_infinity()
    smallest = jnp.min(values)
    errors = jnp.where(found.multiplicities > 0, found.errors - (values - smallest), 0)
    return smallest, jnp.max(errors)


def _status(
    located: Int32[Array, ""], found: Eigenvalues, extra_zeros: Int32[Array, ""]
) -> Int32[Array, ""]:
    smallest, error = _smallest_with_error(found)
    coarse, tied = (at_precision(error.dtype, s) for s in (Status.ROUNDING, Status.EXTRA_ZEROS))
    accurate = error <= _RELATIVE_ERROR * smallest
    return worst_status(located, first_status((~accurate, coarse), (extra_zeros > 0, tied)))


def slowest_mode(shrinkage: Shrinkage, factor: Array, w: Weights, part: Part | None) -> Mode:
    """The slowest mode of the risk with rescaled masks, its eigenvalue multiplied by `factor`."""
    point, vectors, distance, status = locate(shrinkage, w)
    shrinkage = point.shrinkage

    def unfiltered() -> tuple[Eigenvalues, Weights, Array]:
        factors = Factorization(shrinkage, w)
        found = factors.eigenvalues(shrinkage).within(part)
        position = jnp.argmin(found.or_infinity())
        zeros = factors.extra_zeros(shrinkage)
        return found.take(position[None]), factors.direction(position), zeros

    indices = outer.slowest_tail_indices(shrinkage)
    outside = outer.outer_eigenvalues(point, vectors, indices).within(part)
    usual = core.slowest_core_mode(point, jnp.min(outside.or_infinity()))
    inner, inner_direction, zeros = rarely(shrinkage.penalty == 0, unfiltered, usual)
    found = joined(inner.within(part), outside)
    position = jnp.argmin(found.or_infinity())
    direction = replaced_if(
        position > 0,
        lambda: outer.outer_direction(shrinkage, vectors, indices, position - 1),
        optax.tree.scale(1 / optax.tree.norm(inner_direction), inner_direction),
    )
    zeros += outer.outer_zeros(shrinkage)
    status = _status(status, found, zeros)
    value, error = nan_if_failed(status, optax.tree.scale(factor, _smallest_with_error(found)))
    return Mode(
        value=value,
        error=error,
        part=found.parts[position],
        direction=nan_if_failed(status, direction),
        distance=distance,
        extra_zeros=zeros,
        status=status,
    )


def whole_spectrum(shrinkage: Shrinkage, factor: Array, w: Weights) -> Spectrum:
    """The normal spectrum of the risk with rescaled masks, multiplied by `factor`."""
    (width, inputs), outputs = w.w1.shape, len(w.w2)
    order = core.core_size(len(shrinkage.shrunk), width)
    if order > MAX_ORDER:
        raise ValueError(
            f"the whole spectrum needs a dense matrix of order {order:,}, and the limit is "
            f"{MAX_ORDER:,}; sharp_rate gives the smallest eigenvalue at any size"
        )
    size = max(order, (min(outputs, width) + 1) * (min(inputs, width) + 1))
    point, vectors, distance, status = locate(shrinkage, w)
    shrinkage = point.shrinkage

    def unfiltered() -> tuple[Eigenvalues, Array]:
        factors = Factorization(shrinkage, w)
        return factors.eigenvalues(shrinkage).padded(size), factors.extra_zeros(shrinkage)

    def filtered() -> tuple[Eigenvalues, Array]:
        found, zeros = core.core_eigenvalues(point)
        return found.padded(size), zeros

    inner, zeros = jax.lax.cond(shrinkage.penalty == 0, unfiltered, filtered)
    indices = jnp.arange(len(shrinkage.singular), dtype=jnp.int32)
    found = joined(inner, outer.outer_eigenvalues(point, vectors, indices))
    found = found.take(jnp.argsort(found.or_infinity()))
    real = found.multiplicities > 0
    values = jnp.where(real, found.values, jnp.max(found.values, where=real, initial=0))
    error = jnp.max(found.errors, where=real, initial=0)
    zeros += outer.outer_zeros(shrinkage)
    status = _status(status, found, zeros)
    gap = values[0] / _smallest_with_error(found)[1]
    values, error = nan_if_failed(status, (factor * values, factor * error))
    return Spectrum(
        values=values,
        multiplicities=found.multiplicities,
        parts=found.parts,
        residuals=factor * jnp.where(real, found.errors, 0),
        error=error,
        zeros=width * (inputs + outputs) - jnp.sum(found.multiplicities, dtype=jnp.int32),
        zeros_error=jnp.zeros_like(error),
        gap=gap,
        distance=distance,
        extra_zeros=zeros,
        status=status,
    )
