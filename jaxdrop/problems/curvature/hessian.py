"""What the rates and the implicit flow ask of a Hessian."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32

from jaxdrop.numerics.tolerances import tolerances
from jaxdrop.problems.curvature.products import Operator, Vector, hessian_times
from jaxdrop.problems.curvature.scaling import Scaling, equilibrate, normalised
from jaxdrop.problems.curvature.stationary import Stationary

MOST_CG_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class Factor:
    """`H + shift`, ready to use.

    Attributes:
        solve: applies its inverse to a flat vector.
        count: how many eigenvalues of H are under `-shift`; `None` if that cannot be told.
    """

    solve: Operator
    count: Int32[Array, ""] | None


class Found(NamedTuple):
    """What an eigensolver found of the Hessian's non-zero eigenvalues.

    Attributes:
        values: ascending, with infinity for padding.
        rounding: how far each may be off, besides its residual.
        direction: the first one's eigenvector.
        least: the least scaled eigenvalue that is not a zero. It is negative at a saddle.
        trusted_zeros: how many of the zeros follow from the problem's form, whatever the dtype.
        status: `OK`, or the solver's own reason for doubt.
    """

    values: Float[Array, " k"]
    residuals: Float[Array, " k"]
    rounding: Float[Array, " k"]
    direction: Vector
    least: Float[Array, ""]
    zeros: Int32[Array, ""]
    zeros_error: Float[Array, ""]
    trusted_zeros: Int32[Array, ""]
    status: Int32[Array, ""]


@dataclasses.dataclass(frozen=True)
class AbstractHessian(abc.ABC):
    """The Hessian H at a point, on flat vectors of the trainable weights.

    It lives within one trace. What a caller leaves unused is never compiled.

    Attributes:
        scales: about the square root of its diagonal.
    """

    gradient: Operator
    point: Vector
    scales: Vector
    # Whether it comes from the problem's form. Such a risk is smooth, and has no kink to cross.
    structured: ClassVar[bool] = False

    def times(self, vector: Vector) -> Vector:
        return hessian_times(self.gradient, self.point, vector)

    def scaling(self) -> Scaling:
        """Scales fit to judge a zero by, which no row's rounding exceeds."""
        scales, idle = equilibrate(self.gradient, self.point)
        return Scaling(normalised(self.gradient, self.point, scales), idle)

    @property
    @abc.abstractmethod
    def cost(self) -> float | Float[Array, ""]:
        """About how many gradients a factorisation and a few solves cost."""

    @abc.abstractmethod
    def factor(self, shift: ArrayLike, margin: ArrayLike = 0.0, definite: bool = False) -> Factor:
        """`H + shift`, with each weight's own curvature added `margin` times.

        If it should be positive `definite`, solving is quicker, and may give NaN where it is not.
        """

    def for_iteration(self) -> "AbstractHessian":
        """The same, for solves that may be rough, since each corrects the last."""
        return self

    @abc.abstractmethod
    def eigenvalues(self, at: Stationary, count: int | None, known: Float[Array, "k n"]) -> Found:
        """The smallest `count` that are not zero. `known` has null vectors, or zeros, in rows."""

    def newton_step(self, at: Stationary) -> Vector:
        """By conjugate gradients, which stop before the tiny part along the minimizers."""
        slope = jnp.maximum(at.slope, at.noise)
        step, _ = cg(
            lambda vector: self.times(vector / at.scales) / at.scales,
            at.residual / at.scales / slope,
            tol=jnp.maximum(tolerances(slope).minimizer ** 0.5, at.noise / 2 / slope),
            maxiter=min(20 * len(self.point), MOST_CG_STEPS),
        )
        return slope * step / at.scales
