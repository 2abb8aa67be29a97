"""The search for the slowest mode near a limit, whatever steps it is made of."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from jaxdrop.numerics.status import Status, first_status
from jaxdrop.numerics.tolerances import tolerances

_MAX_SEARCHES = 4
# A window that is under this share of the decay time found might have favoured a faster mode.
_LEAST_WINDOW = 0.7


class Estimate(NamedTuple):
    direction: Any
    rate: Float[Array, ""]
    error: Float[Array, ""]
    linearised: Bool[Array, ""]


class AbstractNeighbourhood(abc.ABC):
    """The flow near a limit, in terms of the displacement from it."""

    @abc.abstractmethod
    def covers(self, rate: Array) -> Bool[Array, ""]:
        """Whether these steps can measure so slow a rate."""

    @abc.abstractmethod
    def pilot_run(self, key: PRNGKeyArray) -> tuple[Estimate, Bool[Array, ""]]:
        """Run until the gradient nears rounding. Gives the last slope, and whether the run escaped.

        A restart from the gradient favours fast modes, so only this unbroken run can show that no
        much slower mode hides under the others.
        """

    @abc.abstractmethod
    def measure(self, estimate: Estimate, active: Bool[Array, ""]) -> Estimate:
        """Isolate the mode and time it. Under `vmap` an idle lane must hold up no other."""

    def slowest(self, key: PRNGKeyArray) -> tuple[Estimate, Int32[Array, ""]]:
        rough, escaped = self.pilot_run(key)

        def too_short(carry: tuple[Estimate, Array, Array]) -> Bool[Array, ""]:
            estimate, assumed, searches = carry
            slower = estimate.rate < _LEAST_WINDOW * assumed
            return self.covers(estimate.rate) & slower & (searches < _MAX_SEARCHES)

        def search(carry: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
            estimate, _, searches = carry
            return self.measure(estimate, too_short(carry)), estimate.rate, searches + 1

        start = rough, jnp.where(escaped, 0, 2 * rough.rate), jnp.array(0)
        found, assumed, _ = jax.lax.while_loop(too_short, search, start)
        settled = (found.error <= tolerances(assumed).simulated_error * found.rate) & (
            found.rate >= _LEAST_WINDOW * assumed
        )
        return found, first_status((escaped, Status.NOT_A_MINIMIZER), (~settled, Status.UNRESOLVED))
