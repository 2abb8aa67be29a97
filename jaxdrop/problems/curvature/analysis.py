"""From weights near a minimizer to the spectrum there, by any curvature."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxdrop.numerics.status import nan_if_failed
from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.curvature.dense import DENSE_BY_DEFAULT, Dense, check_dense_size
from jaxdrop.problems.curvature.hessian import AbstractHessian, Found
from jaxdrop.problems.curvature.matrix_free import MatrixFree
from jaxdrop.problems.curvature.products import Operator, Vector
from jaxdrop.problems.curvature.stationary import Stationary, polish
from jaxdrop.problems.curvature.verdict import newton_along, verdict
from jaxdrop.problems.results import Mode, Part, Spectrum


class Analysis(NamedTuple):
    """A spectrum, its slowest mode, and the projector on its normal space, for flat vectors."""

    spectrum: Spectrum
    mode: Mode
    normal_part: Operator


def by_size(gradient: Operator, point: Vector, matrix_free: bool | None = None) -> AbstractHessian:
    """The curvature of a risk of which only the gradient is known."""
    if len(point) > DENSE_BY_DEFAULT if matrix_free is None else matrix_free:
        return MatrixFree.at(gradient, point)
    check_dense_size(len(point), "use matrix_free=True")
    return Dense.at(gradient, point)


def orthonormal_rows(symmetries: Any, state: Any) -> Float[Array, "known n"]:
    like = ravel_pytree(state)[0]
    if symmetries is None:
        return jnp.zeros((0, len(like)), like.dtype)
    given, needed = ([x.shape for x in jax.tree.leaves(tree)] for tree in (symmetries, state))
    if [shape[1:] for shape in given] != needed or len({shape[:1] for shape in given}) != 1:
        raise ValueError(
            f"symmetries must be shaped like the weights, {needed}, with one more leading axis "
            f"that lists them, not {given}"
        )
    rows = jax.vmap(lambda direction: ravel_pytree(direction)[0])(symmetries).astype(like.dtype)
    _, singular, basis = jnp.linalg.svd(rows, full_matrices=False)
    return jnp.where((singular > 10 * tolerances(like).minimizer * singular[0])[:, None], basis, 0)


def _normal_part(curvature: AbstractHessian, found: Found) -> Operator:
    """A shift between the zeros' rounding and the rate tells the two apart."""
    shift = jnp.sqrt(found.rounding[0] * found.values[0])
    solve = curvature.factor(shift).solve

    def normal_part(vector: Array) -> Array:
        # `shift * solve` is near 1 on the zeros and near 0 elsewhere; this cubic is flat at both.
        twice = shift * solve(shift * solve(jnp.where(found.zeros > 0, vector, 0)))
        return vector - 3 * twice + 2 * shift * solve(twice)

    return normal_part


def _distance(at: Stationary, found: Found) -> Float[Array, ""]:
    left = jnp.nan_to_num(jnp.linalg.norm(newton_along(at, found)), posinf=0)
    left = jnp.maximum(jnp.where(at.near, left, 0), jnp.linalg.norm(at.residual / at.scales**2))
    return jnp.linalg.norm(at.point - at.start) + left


def analyse(
    gradient: Operator,
    start: Vector,
    hessian_at: Callable[[Array], AbstractHessian],
    expand: Callable[[Array], Any],
    known: Float[Array, "known n"],
    count: int | None,
) -> Analysis:
    """The smallest `count` eigenvalues, by default as many as the curvature has at hand."""

    def in_scales(at: Stationary) -> AbstractHessian:
        return dataclasses.replace(hessian_at(at.point), scales=at.scales)

    at = polish(
        gradient, start, hessian_at(start).scaling(), lambda at: in_scales(at).newton_step(at)
    )
    curvature = in_scales(at)
    found = curvature.eigenvalues(at, count, known)
    status, real = verdict(at, curvature, found, known), jnp.isfinite(found.values)
    residuals, rounding = (jnp.where(real, x, 0) for x in (found.residuals, found.rounding))
    values = jnp.where(real, found.values, jnp.max(found.values, where=real, initial=0))
    values, errors, direction = nan_if_failed(
        status, (values, residuals + rounding, found.direction)
    )
    shared: dict[str, Any] = {
        "distance": _distance(at, found),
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
        gap=found.least / at.zero_level,
        **shared,
    )
    mode = Mode(
        value=values[0], error=errors[0], part=parts[0], direction=expand(direction), **shared
    )
    return Analysis(spectrum, mode, _normal_part(curvature, found))
