"""The rate by eigenvalue."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float

from jaxdrop.numerics import trees
from jaxdrop.numerics.calls import call, precise
from jaxdrop.numerics.checks import finite
from jaxdrop.numerics.derivatives import constant, without_derivative
from jaxdrop.numerics.status import StatusError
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
        return trees.inner(direction, jax.jvp(jax.grad(problem.risk), (w,), (direction,))[1])

    return value, eqx.filter_jvp(quotient, (problem, w), tuple(tangents[1:3]))[1]


def sharp_rate_kernel(problem: AbstractProblem, w: Any, part: Part | None = None) -> Rate:
    mode = constant(problem).slowest_mode(constant(w), part)
    return Rate(
        value=as_rayleigh_quotient(mode.value, problem, w, mode.direction),
        error=mode.error,
        part=mode.part,
        distance=mode.distance,
        extra_zeros=mode.extra_zeros,
        status=mode.status,
    )


def sharp_rate(
    problem: AbstractProblem, w: Any, *, part: Part | None = None, throw: bool = True
) -> Rate:
    """The flow's exact rate at the minimizer `w`: the least eigenvalue on the normal space.

    It works at any size, balanced or not. To differentiate it, let the minimizer follow the
    problem: `sharp_rate(problem, sample_minimizer(key, problem))`.

    Args:
        part: search one block only. `Part.CORE` gives zeta_W; an absent block gives infinity.

    >>> rate = jd.sharp_rate(problem, w)
    >>> print(f"{rate.value:.4f}", jd.Part(rate.part).name)
    0.1211 CORE
    """
    part = None if part is None else Part(part)
    w = shaped(problem, w)
    try:
        return call(sharp_rate_kernel, problem, w, part, throw=throw)
    except StatusError:
        # A scan for NaN is a tenth of this call and a copy from the device, so it waits for need.
        finite("weights", w)
        raise


def slowest_mode(problem: AbstractProblem, w: Any, *, throw: bool = True) -> Mode:
    """`sharp_rate` with its eigenvector, as weights of norm 1.

    >>> jd.slowest_mode(problem, w).direction.w1.shape
    (4, 3)
    """
    return call(type(problem).slowest_mode, problem, checked(problem, w), throw=throw)


def normal_spectrum(problem: AbstractProblem, w: Any, *, throw: bool = True) -> Spectrum:
    """Every eigenvalue of the Hessian on the normal space at the minimizer `w`.

    A shallow problem is refused if `r (r + 1)/2 + (r + 1) width` is over 8192, where
    `r = min(width, outputs, inputs)`; `sharp_rate` has no such limit.

    >>> spectrum = jd.normal_spectrum(problem, w)
    >>> print(spectrum.multiplicities.sum())  # 20 weights, less 6 along the minimizers
    14
    """
    return call(type(problem).spectrum, problem, checked(problem, w), throw=throw)
