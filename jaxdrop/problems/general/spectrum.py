"""The choice of eigensolver, and the verdict on what it found."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxdrop.numerics import models, trees
from jaxdrop.numerics.status import Status, at_precision, first_status, nan_if_failed
from jaxdrop.problems.coordinates import AbstractCoordinates
from jaxdrop.problems.general.dense import dense_eigenvalues
from jaxdrop.problems.general.matrix_free import smallest_eigenvalues
from jaxdrop.problems.general.stationary import Found, Stationary, polish
from jaxdrop.problems.results import Mode, Part, Spectrum, minimizer_tolerance

# The most weights for which the Hessian is formed by default, and at all.
DENSE_BY_DEFAULT, DENSE_AT_MOST = 2048, 8192
DEFAULT_COUNT = 6
# Generic vectors that count the zeros; fewer serve to certify a rate.
_PROBES, _PROBES_FOR_A_RATE = 32, 3


class Analysis(NamedTuple):
    """A spectrum, its slowest mode, and the projector on its normal space, for flat vectors."""

    spectrum: Spectrum
    mode: Mode
    normal_part: Callable[[Array], Array]


def check_dense_size(size: int, advice: str) -> None:
    if size > DENSE_AT_MOST:
        raise ValueError(
            f"a dense Hessian of {size:,} weights is over the limit of {DENSE_AT_MOST:,}; {advice}"
        )


def _orthonormal_rows(symmetries: Any, state: Any, like: Array) -> Float[Array, "known n"]:
    if symmetries is None:
        return jnp.zeros((0, len(like)), like.dtype)
    symmetries = models.trainable(symmetries)
    given, needed = ([x.shape for x in jax.tree.leaves(tree)] for tree in (symmetries, state))
    if [shape[1:] for shape in given] != needed or len({shape[:1] for shape in given}) != 1:
        raise ValueError(
            f"symmetries must be shaped like the weights, {needed}, with one more leading axis "
            f"that lists them, not {given}"
        )
    rows = jax.vmap(lambda direction: ravel_pytree(direction)[0])(symmetries).astype(like.dtype)
    _, singular, basis = jnp.linalg.svd(rows, full_matrices=False)
    return jnp.where((singular > 10 * minimizer_tolerance(like) * singular[0])[:, None], basis, 0)


def report(at: Stationary, found: Found, expand: Callable[[Array], Any]) -> Analysis:
    """The results for what was `found`, with the first reason, if any, not to trust them."""
    smallest, level, real = found.values[0], at.zero_level, jnp.isfinite(found.values)
    gap = smallest / level
    remaining = at.slope / jnp.abs(smallest)
    status = first_status(
        (~jnp.isfinite(at.slope + at.curvature), Status.INVALID_INPUT),
        (at.has_kink(), Status.KINK),
        (~at.near | (gap < -at.least_gap), Status.NOT_A_MINIMIZER),
        (~real[0], Status.NOT_EXPONENTIAL),
        (gap < at.least_gap, at_precision(level.dtype, Status.NO_GAP)),
        (remaining > minimizer_tolerance(level) * at.length, Status.NOT_A_MINIMIZER),
        (True, found.status),
    )
    residuals = jnp.where(real, found.residuals, 0)
    values = jnp.where(real, found.values, jnp.max(found.values, where=real, initial=0))
    values, errors, direction = nan_if_failed(status, (values, residuals + level, found.direction))
    shared: dict[str, Any] = {
        "distance": at.moved + remaining,
        "extra_zeros": jnp.int32(0),
        "status": status,
    }
    parts = jnp.full(len(values), int(Part.WHOLE), jnp.int32)
    spectrum = Spectrum(
        values=values,
        multiplicities=real.astype(jnp.int32),
        parts=parts,
        residuals=residuals,
        error=jnp.max(errors),
        zeros=found.zeros,
        zeros_error=found.zeros_error,
        gap=gap,
        **shared,
    )
    mode = Mode(
        value=values[0], error=errors[0], part=parts[0], direction=expand(direction), **shared
    )
    return Analysis(spectrum, mode, found.normal_part)


def stationary(coordinates: AbstractCoordinates, state: Any) -> tuple[Stationary, Callable]:
    """The polished point as a flat vector, and the map from flat vectors to weights."""
    start, unravel = ravel_pytree(state)

    @jax.jit
    def gradient(point: Array) -> Array:
        return ravel_pytree(coordinates.gradient(unravel(point)))[0]

    curvature, noise = coordinates.curvature_bound(state), coordinates.gradient_noise(state)
    # At a kink a change in the last digits may flip the gradient; that is not rounding.
    most = trees.epsilon(start) ** 0.75 * curvature * jnp.maximum(jnp.linalg.norm(start), 1)
    at = polish(gradient, start, curvature, jnp.minimum(noise, most))
    return at, lambda vector: coordinates.expand(unravel(vector))


def analyse(
    coordinates: AbstractCoordinates,
    state: Any,
    symmetries: Any = None,
    *,
    count: int | None = None,
    matrix_free: bool | None = None,
    rate_only: bool = False,
) -> Analysis:
    size = sum(leaf.size for leaf in jax.tree.leaves(state))
    matrix_free = size > DENSE_BY_DEFAULT if matrix_free is None else matrix_free
    if not matrix_free:
        check_dense_size(size, "use matrix_free=True")
    at, expand = stationary(coordinates, state)
    known = _orthonormal_rows(symmetries, state, at.point)
    count, probes = (1, _PROBES_FOR_A_RATE) if rate_only else (count, _PROBES)
    if matrix_free:
        found = smallest_eigenvalues(at, count or DEFAULT_COUNT, probes, known)
    else:
        found = dense_eigenvalues(at, count)
    if len(known):
        lifted = jnp.abs(jnp.sum(known * at.hessian_rows(known), axis=1))
        wrong = jnp.max(lifted) > at.least_gap * at.zero_level
        found = found._replace(
            status=first_status((wrong, Status.NOT_A_SYMMETRY), (True, found.status))
        )
    return report(at, found, expand)
