"""The shallow problem's curvature, from the target's singular values."""

from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int32

from jaxdrop.numerics.status import worst_status
from jaxdrop.problems.curvature.interface import Curvature
from jaxdrop.problems.curvature.products import Operator
from jaxdrop.problems.results import Mode, Part, Spectrum
from jaxdrop.problems.shallow.location import locate
from jaxdrop.problems.shallow.shrinkage import Shrinkage
from jaxdrop.problems.shallow.spectrum import slowest_mode, whole_spectrum
from jaxdrop.problems.shallow.tangent import Projector


class ClosedForm(Curvature):
    def _shrinkage(self) -> tuple[Shrinkage, Array]:
        return self.problem.shrinkage(self.w.w1.dtype)

    def slowest_mode(self, part: Part | None = None) -> Mode:
        return slowest_mode(*self._shrinkage(), self.w, part)

    def spectrum(self) -> Spectrum:
        return whole_spectrum(*self._shrinkage(), self.w)

    def normal_space(self) -> tuple[Operator, Int32[Array, ""]]:
        location = locate(self._shrinkage()[0], self.w)
        projector, unravel = Projector(location.point, self.w), ravel_pytree(self.w)[1]

        def normal_part(vector: Array) -> Array:
            return vector - ravel_pytree(projector.tangent(unravel(vector)))[0]

        return normal_part, worst_status(location.status, projector.accuracy()[1])
