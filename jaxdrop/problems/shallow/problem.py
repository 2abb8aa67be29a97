"""The shallow linear network as a problem."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxdrop.filters.bernoulli import AbstractBernoulli, as_plain_bernoulli, probability
from jaxdrop.numerics import trees
from jaxdrop.numerics.branches import may_assume_not
from jaxdrop.numerics.checks import as_count, as_floats, finite, is_concrete
from jaxdrop.problems.coordinates import AbstractCoordinates, Span
from jaxdrop.problems.interface import AbstractProblem, require_own_risk
from jaxdrop.problems.network import Network
from jaxdrop.problems.shallow.closed_form import ClosedForm
from jaxdrop.problems.shallow.reduction import reduce
from jaxdrop.problems.shallow.shrinkage import Shrinkage, shrink
from jaxdrop.problems.shallow.weights import Weights, as_weights, unit_norms


def _misfit(target: Float[Array, "e h"], w: Weights) -> Float[Array, ""]:
    return jnp.sum((target.astype(w.w1.dtype) - w.w2 @ w.w1) ** 2)


class ShallowLinear(AbstractProblem):
    """A linear network with one hidden layer, trained with dropout on whitened data.

    With `q = keep_prob` for Dropout, `q = keep_prob^2` for DropConnect and `lam = (1 - q)/q`:

        I(W) = |Y - W2 W1|^2 + lam sum_i |u_i|^2 |v_i|^2      with rescaled masks
        J(W) = I(sqrt(q) W)                                   with masks of zeros and ones

    Attributes:
        target: Y, `(outputs, inputs)`, usually `whiten(x, y).target`.
        width: the number of hidden units.
        filter: `Dropout` or `DropConnect`.

    >>> jd.ShallowLinear(jnp.eye(2, 3), width=4, filter=jd.Dropout(keep_prob=0.7)).width
    4
    """

    target: Float[Array, "e h"]
    width: int = eqx.field(static=True)
    filter: AbstractBernoulli

    def __init__(self, target: Any, width: Any, filter: Any) -> None:
        self.target = finite("target", as_floats("target", target, ndim=2))
        if is_concrete(self.target) and not np.asarray(self.target).any():
            raise ValueError("target is zero, so there is nothing to learn and no rate")
        self.width = as_count("width", width)
        self.filter = as_plain_bernoulli(filter)

    def coefficients(self, dtype: DTypeLike) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The penalty lam, and the gain g for which the risk is `I(sqrt(g) W)`."""
        survival = probability(self.filter.keep_prob, dtype) ** self.filter.masks_per_path
        return (1 - survival) / survival, jnp.ones((), dtype) if self.filter.rescale else survival

    def shrinkage(self, dtype: DTypeLike) -> tuple[Shrinkage, Float[Array, ""]]:
        """What the minimizers share, and the factor on the risk, its Hessian and its rates.

        `I(sqrt(g) W)` is `g^2` times the risk I of the target `Y / g`, so the theory is written
        once, for I.
        """
        require_own_risk(self, "shrinkage")
        penalty, gain = self.coefficients(dtype)
        return shrink(self.target.astype(dtype) / gain, penalty, self.width), gain**2

    def check(self, w: Any) -> Weights:
        w = as_weights(w)
        outputs, inputs = self.target.shape
        expected = (self.width, inputs), (outputs, self.width)
        if (w.w1.shape, w.w2.shape) != expected:
            raise ValueError(
                f"this problem needs w1 of shape {expected[0]} and w2 of shape {expected[1]}, "
                f"not {w.w1.shape} and {w.w2.shape}"
            )
        dtype = trees.dtype_of((w, self.target))
        return w if dtype == w.w1.dtype else Weights(w.w1.astype(dtype), w.w2.astype(dtype))

    def risk(self, w: Weights) -> Float[Array, ""]:
        penalty, gain = self.coefficients(w.w1.dtype)
        incoming, outgoing = unit_norms(w)
        misfit = self.target.astype(w.w1.dtype) - gain * (w.w2 @ w.w1)
        return jnp.sum(misfit**2) + penalty * gain**2 * (incoming @ outgoing)

    def network(self, w: Weights) -> Network:
        return Network(jax.tree_util.Partial(_misfit, self.target), filter=self.filter)

    def coordinates(self, w: Weights, span: Span = Span.RUN) -> tuple[AbstractCoordinates, Any]:
        if span == Span.ALL:
            return super().coordinates(w, span)
        penalty, gain = self.coefficients(w.w1.dtype)
        # Dropout leaves no weight on the target's unused axes, so one stands for them all.
        spare = 1 if span == Span.RATES and may_assume_not(penalty == 0) else self.width
        return reduce(self.target.astype(w.w1.dtype), penalty, gain, w, spare)

    def curvature(self, w: Weights) -> ClosedForm:
        return ClosedForm(self, w)
