"""What a problem reports about its Hessian at a minimizer."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics.status import Code, Result, Status


class Part(Code):
    """The block of the Hessian that an eigenvalue belongs to."""

    CORE = 0
    TAIL = 1
    UNUSED = 2

    @property
    def description(self) -> str:
        return {
            Part.CORE: "how the hidden units share the fitted directions",
            Part.TAIL: "directions of the target that the minimizer leaves out",
            Part.UNUSED: "inputs or outputs that the target does not use",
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
        error: an estimate of its absolute error, from the eigensolver and from rounding.
        part: the `Part` that sets it.
    """

    value: Float[Array, ""]
    error: Float[Array, ""]
    part: Int32[Array, ""]


class Mode(Rate):
    """A `Rate` with its `direction`: the unit eigenvector, shaped like the weights."""

    direction: Any


class Spectrum(AtMinimizer):
    """Every eigenvalue of the Hessian on the normal space.

    Attributes:
        values: ascending. Padding comes last and repeats the largest value.
        multiplicities: zero for padding. Equal values are not merged.
        parts: the `Part` of each value.
        error: an estimate of the largest absolute error.
    """

    values: Float[Array, " n"]
    multiplicities: Int32[Array, " n"]
    parts: Int32[Array, " n"]
    error: Float[Array, ""]

    def expanded(self) -> np.ndarray:
        """Each value as often as it occurs. The length depends on the data, so not under `jit`."""
        return np.repeat(np.asarray(self.values), np.asarray(self.multiplicities))
