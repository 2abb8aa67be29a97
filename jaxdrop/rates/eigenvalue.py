"""The rate by eigenvalue."""

import functools
from typing import Any

import equinox as eqx
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxdrop.numerics import models
from jaxdrop.numerics.calls import call, precise, raise_on_failure
from jaxdrop.numerics.checks import as_count, finite, is_concrete
from jaxdrop.numerics.derivatives import constant, without_derivative
from jaxdrop.numerics.stages import complete, usual_case_first
from jaxdrop.numerics.status import Status
from jaxdrop.problems.coordinates import Span
from jaxdrop.problems.curvature.analysis import by_size
from jaxdrop.problems.interface import AbstractProblem, checked, shaped
from jaxdrop.problems.results import Mode, Part, Rate, Spectrum


@eqx.filter_custom_jvp
def as_rayleigh_quotient(
    value: Float[Array, ""], problem: AbstractProblem, w: Any, direction: Any
) -> Float[Array, ""]:
    """`value`, with the derivative of `direction' Hessian direction` at a fixed direction.

    That is an eigenvalue's derivative, and no eigensolver or SVD has to be differentiated.
    """
    return value


@as_rayleigh_quotient.def_jvp
@precise
def _rayleigh_quotient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, problem, w, direction = primals
    # A second derivative would need the change of the direction too.
    problem, w = without_derivative((problem, w), "a rate has first derivatives only")

    def quotient(problem: AbstractProblem, w: Any) -> Float[Array, ""]:
        coordinates, state = problem.coordinates(w, Span.ALL)
        mode = models.among(direction, state, w)
        return optax.tree.vdot(mode, coordinates.hessian_times(state, mode))

    return value, eqx.filter_jvp(quotient, (problem, w), tuple(tangents[1:3]))[1]


def sharp_rate_kernel(problem: AbstractProblem, w: Any, part: Part | None = None) -> Rate:
    mode = constant(problem).curvature(constant(w)).slowest_mode(part)
    return Rate(
        value=as_rayleigh_quotient(mode.value, problem, w, mode.direction),
        error=mode.error,
        part=mode.part,
        sampling_error=mode.sampling_error,
        distance=mode.distance,
        extra_zeros=mode.extra_zeros,
        status=mode.status,
    )


def _call_then_scan(kernel: Any, problem: AbstractProblem, w: Any, *args: Any, throw: bool) -> Any:
    """`call` on `checked` weights, for a kernel that fails on any NaN among them.

    The scan is a tenth of a rate's time and a copy from the device, so it waits for a failure.
    """
    w = shaped(problem, w)
    result = complete(usual_case_first(kernel, problem, w, *args))
    if not is_concrete(result.status) or np.asarray(result.status).max() > Status.EXTRA_ZEROS:
        finite("weights", w)
        raise_on_failure(result, throw)
    return result


def sharp_rate(
    problem: AbstractProblem, w: Any, *, part: Part | None = None, throw: bool = True
) -> Rate:
    """The flow's exact rate at the minimizer `w`: the least eigenvalue on the normal space.

    It works at any size, balanced or not. Its derivative is taken at the given weights, so let
    them follow the problem: `sharp_rate(problem, sample_minimizer(key, problem))`.

    Args:
        part: one block of a shallow problem. `Part.CORE` gives zeta_W; an absent one infinity.

    >>> rate = jd.sharp_rate(problem, w)
    >>> print(f"{rate.value:.4f}", jd.Part(rate.part).name)
    0.1548 CORE
    """
    part = None if part is None else Part(part)
    return _call_then_scan(sharp_rate_kernel, problem, w, part, throw=throw)


def _slowest_mode(problem: AbstractProblem, w: Any) -> Mode:
    return problem.curvature(w).slowest_mode()


def slowest_mode(problem: AbstractProblem, w: Any, *, throw: bool = True) -> Mode:
    """`sharp_rate` with its eigenvector, as weights of norm 1.

    >>> jd.slowest_mode(problem, w).direction.w1.shape
    (4, 3)
    """
    return _call_then_scan(_slowest_mode, problem, w, throw=throw)


def _normal_spectrum(problem: AbstractProblem, w: Any) -> Spectrum:
    return problem.curvature(w).spectrum()


def normal_spectrum(problem: AbstractProblem, w: Any, *, throw: bool = True) -> Spectrum:
    """The eigenvalues of the Hessian on the normal space at the minimizer `w`.

    A problem without closed forms gets `general_spectrum`.

    A shallow problem is refused if `r (r + 1)/2 + (r + 1) width` is over 8192, where
    `r = min(width, outputs, inputs)`; `sharp_rate` has no such limit.

    >>> spectrum = jd.normal_spectrum(problem, w)
    >>> print(spectrum.multiplicities.sum())  # 20 weights, less 6 along the minimizers
    14
    """
    return call(_normal_spectrum, problem, checked(problem, w), throw=throw)


def _general_spectrum(
    problem: AbstractProblem, w: Any, symmetries: Any, count: int | None, matrix_free: bool | None
) -> Spectrum:
    reason = "the general spectrum has no derivative; sharp_rate has one"
    problem, w = without_derivative((problem, w), reason)
    hessian = functools.partial(by_size, matrix_free=matrix_free)
    return problem.curvature(w).analyse(symmetries, count, hessian).spectrum


def general_spectrum(
    problem: AbstractProblem,
    w: Any,
    *,
    count: int | None = None,
    matrix_free: bool | None = None,
    symmetries: Any = None,
    throw: bool = True,
) -> Spectrum:
    """The normal spectrum from Hessian-vector products alone, whatever closed forms there are.

    Args:
        count: how many of the smallest eigenvalues to give: by default all, or 6 if matrix-free.
        matrix_free: by default, over 2,048 weights. It may give a repeated value only once, and
            counts the zeros exactly up to 31, besides the `symmetries`; more are estimated.
        symmetries: known directions along the minimizers: a pytree like the weights, with a
            leading axis that lists them. They are checked, and shifted out of the way.

    >>> spectrum = jd.general_spectrum(problem, w)
    >>> print(f"{spectrum.values[0]:.4f}", spectrum.zeros)
    0.1548 6
    """
    return call(
        _general_spectrum,
        problem,
        checked(problem, w),
        symmetries,
        count=None if count is None else as_count("count", count),
        matrix_free=matrix_free,
        throw=throw,
    )
