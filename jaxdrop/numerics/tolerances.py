"""Every tolerance that depends on the dtype. All are relative."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdrop.numerics.trees import dtype_of


class Tolerances(NamedTuple):
    """Those of one dtype.

    Attributes:
        gradient: where a flow has converged. It leaves room for the rounding of a large gradient.
        minimizer: the distance within which weights count as a minimizer. Its square is about
            `gradient`, so one Newton step closes it. Diagnostics are as accurate by default.
        step: a step's error. A flow of thousands of steps is then right to about 1e-5, or 1e-3.
        negligible_error: an implicit step's error that is not worth a shorter step.
        ritz_value: the residual at which Lanczos has a rate, well under the error that is allowed.
        ritz_vector: the same where it only isolates a mode, whose rate is then timed.
        rate_rounding: the most that the bound on a rate's rounding may be. The bound has the
            `zero_margin` in it, so real errors are smaller.
        simulated_error: a simulated rate with a larger estimated error is withheld.
        zero_margin: how many times its expected blur a zero eigenvalue may be.
        least_gap: how many times that an eigenvalue must be, to count as no zero.
        tells_zeros: whether a value at rounding can be taken for zero. Under float32's rounding
            real data have eigenvalues, from weak weight decay or nearly equal columns.
        differences: whether there are digits to spare for the difference of two gradients near a
            limit, and for a small gradient to show that the limit is near.
    """

    gradient: float
    minimizer: float
    step: float
    negligible_error: float
    ritz_value: float
    ritz_vector: float
    rate_rounding: float
    simulated_error: float
    zero_margin: float
    least_gap: float
    tells_zeros: bool
    differences: bool


_FLOAT64 = Tolerances(
    gradient=1e-12,
    minimizer=1e-6,
    step=3e-7,
    negligible_error=1e-10,
    ritz_value=1e-7,
    ritz_vector=1e-6,
    rate_rounding=1e-3,
    simulated_error=1e-2,
    zero_margin=100,
    least_gap=1e3,
    tells_zeros=True,
    differences=True,
)
_FLOAT32 = Tolerances(
    gradient=1e-5,
    minimizer=1e-3,
    step=1e-5,
    negligible_error=0.0,
    ritz_value=1e-5,
    ritz_vector=1e-4,
    rate_rounding=5e-3,
    simulated_error=2e-3,
    zero_margin=10,
    least_gap=1e2,
    tells_zeros=False,
    differences=False,
)


def tolerances(tree: Any) -> Tolerances:
    """Those of the arrays' dtype."""
    return _FLOAT64 if dtype_of(tree) == jnp.float64 else _FLOAT32
