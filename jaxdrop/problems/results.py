"""What a problem reports about its Hessian at a minimizer."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics.status import Code, Result, Status, failed, nan_if_failed


class Part(Code):
    """The block of the Hessian that an eigenvalue belongs to."""

    CORE = 0
    TAIL = 1
    UNUSED = 2
    WHOLE = 3

    @property
    def description(self) -> str:
        return {
            Part.CORE: "how the hidden units share the fitted directions",
            Part.TAIL: "directions of the target that the minimizer leaves out",
            Part.UNUSED: "inputs or outputs that the target does not use",
            Part.WHOLE: "the Hessian of a risk with no known blocks",
        }[self]


class AtMinimizer(Result):
    """Base of results that hold at a minimizer.

    Attributes:
        distance: an estimate of how far the given weights are from a minimizer.
        extra_zeros: how many more zero eigenvalues there are than at a regular minimizer.
    """

    distance: Float[Array, ""]
    extra_zeros: Int32[Array, ""]

    def detail(self) -> str:
        far = self.status == int(Status.NOT_A_MINIMIZER)
        return f"distance to a minimizer: about {self.distance:.2g}" if far else ""


class Rate(AtMinimizer):
    """The smallest eigenvalue of the Hessian on the normal space.

    Attributes:
        value: the rate. The distance to the minimizers falls as `exp(-value t)`.
        error: an estimate of its absolute error, from the eigensolver, rounding and sampling.
        part: the `Part` that sets it.
        sampling_error: the share of `error` that fixed masks cause; `None` for an exact risk.
    """

    value: Float[Array, ""]
    error: Float[Array, ""]
    part: Int32[Array, ""]
    sampling_error: Float[Array, ""] | None = eqx.field(default=None, kw_only=True)


class Mode(Rate):
    """A `Rate` with its `direction`: the unit eigenvector, shaped like the weights."""

    direction: Any


def with_sampling_error[AnyRate: Any](rate: AnyRate, error: Float[Array, ""] | None) -> AnyRate:
    """`rate` with this error added. A value that its sampling error nearly covers is no rate."""
    if error is None:
        return rate
    lifted = ~failed(rate.status) & ~(error <= rate.value / 3)
    status = jnp.where(lifted, int(Status.LIFTED_BY_SAMPLING), rate.status)
    value, total = nan_if_failed(status, (rate.value, rate.error + error))
    return dataclasses.replace(rate, value=value, error=total, sampling_error=error, status=status)


class Spectrum(AtMinimizer):
    """The eigenvalues of the Hessian on the normal space: all, or if matrix-free the smallest.

    Attributes:
        values: ascending. Padding comes last and repeats the largest value.
        multiplicities: zero for padding. Equal values are not merged.
        parts: the `Part` of each value.
        residuals: `|H v - value v|` for each; for a closed form, an estimate of its rounding.
        error: an estimate of the largest absolute error.
        zeros: how many eigenvalues are zero, and left out.
        zeros_error: 0 if that count is exact, and else its standard error.
        gap: the smallest value over the level up to which a value counts as zero. Without closed
            forms, it and the residuals are taken with each weight in its own scale.
    """

    values: Float[Array, " n"]
    multiplicities: Int32[Array, " n"]
    parts: Int32[Array, " n"]
    residuals: Float[Array, " n"]
    error: Float[Array, ""]
    zeros: Int32[Array, ""]
    zeros_error: Float[Array, ""]
    gap: Float[Array, ""]

    def expanded(self) -> np.ndarray:
        """Each value as often as it occurs. The length depends on the data, so not under `jit`."""
        return np.repeat(np.asarray(self.values), np.asarray(self.multiplicities))
