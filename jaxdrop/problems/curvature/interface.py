"""What the verbs ask of a problem's curvature."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdrop.numerics import models
from jaxdrop.problems.coordinates import Span
from jaxdrop.problems.curvature.analysis import Analysis, analyse, by_size, orthonormal_rows
from jaxdrop.problems.curvature.hessian import AbstractHessian, Factor
from jaxdrop.problems.curvature.products import Operator, Vector
from jaxdrop.problems.results import Mode, Part, Spectrum

HessianAt = Callable[[Operator, Array], AbstractHessian]


@dataclasses.dataclass(frozen=True)
class Curvature:
    """The Hessian of a problem's risk at the weights `w`. Nothing is computed until it is asked.

    This class needs the risk alone. A subclass overrides what its problem's form makes cheaper.
    Flat vectors list the trainable weights in the order of their pytree.
    """

    problem: Any
    w: Any

    def hessian(self) -> AbstractHessian:
        """The form in which it is solved: dense up to 2,048 weights, and matrix-free past that."""
        coordinates, state = self.problem.coordinates(self.w, Span.ALL)
        return by_size(*coordinates.flattened(state)[:2])

    def times(self, vector: Vector) -> Vector:
        return self.hessian().times(vector)

    def factor(self, shift: ArrayLike) -> Factor:
        """`H + shift`, to solve with and to count the eigenvalues under `-shift`."""
        return self.hessian().factor(shift)

    def analyse(
        self, symmetries: Any = None, count: int | None = None, hessian: HessianAt | None = None
    ) -> Analysis:
        """The smallest `count` eigenvalues at the minimizer near `w`, and the verdict on them.

        A function `hessian(gradient, point)` on flat vectors takes the place of the problem's.
        """
        coordinates, state = self.problem.coordinates(self.w, Span.ALL)
        gradient, start, unravel = coordinates.flattened(state)

        def hessian_at(point: Array) -> AbstractHessian:
            return hessian(gradient, point) if hessian else coordinates.hessian(unravel(point))

        given = self.problem.symmetries(self.w) if symmetries is None else symmetries
        known = orthonormal_rows(models.among(given, state, self.w), state)
        return analyse(
            gradient, start, hessian_at, lambda v: models.padded(unravel(v), self.w), known, count
        )

    def slowest_mode(self, part: Part | None = None) -> Mode:
        """The smallest eigenpair on the normal space, within `part` if given."""
        if part not in (None, Part.WHOLE):
            raise ValueError(f"the Hessian of a {type(self.problem).__name__} has no known parts")
        return self.analyse(count=1).mode

    def spectrum(self) -> Spectrum:
        """The eigenvalues on the normal space."""
        return self.analyse().spectrum

    def normal_space(self) -> tuple[Operator, Int32[Array, ""]]:
        """The projector on the normal space, for flat vectors; and a status."""
        analysis = self.analyse(count=1)
        return analysis.normal_part, analysis.mode.status

    def sampling_error(self, direction: Any, value: Array) -> Float[Array, ""] | None:
        """How far the eigenvalue `value` may be from the true risk's; `None` if this is exact."""
        return None

    def resampled(self, key: PRNGKeyArray) -> "Curvature":
        """An independent estimate of the same curvature: this one itself, if it is exact."""
        return self
