"""Status codes, and the result type that carries one."""

import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Int32


class Code(enum.IntEnum):
    """An enumeration that results hold as an int32 array, and that can be made from one."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        return cls(int(value)) if isinstance(value, jax.Array) else None


class Status(Code):
    """How a computation ended. `EXTRA_ZEROS` is a caveat; the codes after it are failures."""

    OK = 0
    EXTRA_ZEROS = 1
    INVALID_INPUT = 2
    ZERO_TARGET = 3
    NOT_A_MINIMIZER = 4
    NOT_EXPONENTIAL = 5
    ROUNDING = 6
    NEEDS_FLOAT64 = 7
    MAX_STEPS = 8
    DIVERGED = 9
    UNRESOLVED = 10
    TOO_FEW_RECORDS = 11
    KINK = 12
    ESCAPED = 13
    NO_GAP = 14
    LIFTED_BY_SAMPLING = 15
    TOO_FEW_SAMPLES = 16
    NOT_A_SYMMETRY = 17
    NO_DECAY = 18
    UNSTABLE_STEP = 19
    UNDER_THE_FLOOR = 20

    @property
    def message(self) -> str:
        """What happened, and what to do about it."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "ok",
    Status.EXTRA_ZEROS: (
        "the Hessian has more zeros than a regular minimizer has; "
        "the result describes its positive eigenvalues only"
    ),
    Status.INVALID_INPUT: (
        "an input is NaN, infinite or out of range; check that the data and weights are finite, "
        "the target is not zero and keep_prob is in (0, 1]"
    ),
    Status.ZERO_TARGET: (
        "the whitened target is zero: no linear function of the inputs explains the outputs"
    ),
    Status.NOT_A_MINIMIZER: (
        "the weights are not a minimizer: a saddle, an unfinished run, or one too slow to finish "
        "in its dtype; run gradient_flow to convergence from a generic start, in float64"
    ),
    Status.NOT_EXPONENTIAL: (
        "a normal eigenvalue is zero, so convergence is not exponential; change keep_prob slightly"
    ),
    Status.ROUNDING: (
        "rounding dominates the result: the problem is too close to a degenerate one; "
        "change keep_prob or the width, or standardise the data"
    ),
    Status.NEEDS_FLOAT64: (
        "float32 is too coarse here; call jax.config.update('jax_enable_x64', True) "
        "and pass float64 arrays"
    ),
    Status.MAX_STEPS: (
        "the run was not finished after max_steps steps; raise max_steps, or go on from its weights"
    ),
    Status.DIVERGED: "the run diverged; lower the step size or start from smaller weights",
    Status.UNRESOLVED: (
        "the iteration did not settle: the point is nearly degenerate, or too stiff to resolve"
    ),
    Status.TOO_FEW_RECORDS: (
        "the window holds fewer than two records with a gradient; widen it or record more"
    ),
    Status.KINK: (
        "the risk has a kink here, as a ReLU makes, so it has no flow, Hessian or rate; "
        "use a smooth activation such as softplus, or train by gradient_descent"
    ),
    Status.ESCAPED: (
        "the weights keep growing, so the run seems to have no limit; "
        "add weight decay, or give gradient_flow a final time t1"
    ),
    Status.NO_GAP: (
        "no clear gap separates the Hessian's zeros from its other eigenvalues: it is too "
        "ill-conditioned for its dtype; standardise or whiten the data"
    ),
    Status.LIFTED_BY_SAMPLING: (
        "sampling lifted the zero eigenvalues, or moved the minimizer, by more than the rate "
        "can bear; use an exact risk, or more samples and the limit of this sampled problem's flow"
    ),
    Status.TOO_FEW_SAMPLES: (
        "the precision was not reached, or masks too rare for these samples may carry the mean; "
        "raise samples, ask for less, or use an exact risk"
    ),
    Status.NOT_A_SYMMETRY: (
        "the Hessian is not zero along a direction given as a symmetry, or rescaling a hidden "
        "unit changes the loss"
    ),
    Status.NO_DECAY: (
        "the curves show no exponential decay that their records resolve; "
        "run longer, record more often or average more runs"
    ),
    Status.UNSTABLE_STEP: "SGD does not settle at so large a step; stay under stable_step",
    Status.UNDER_THE_FLOOR: (
        "the noise floor at this step is above the excess, so SGD never comes that close; "
        "lower the step or raise the batch size"
    ),
}


def failed(status: Int32[Array, "*batch"]) -> Bool[Array, "*batch"]:
    """Whether a status is a failure, as opposed to success or a caveat."""
    return status > int(Status.EXTRA_ZEROS)


class Result(eqx.Module):
    """Base of all results. A caveat keeps its value; a failure has NaN in its place."""

    status: Int32[Array, ""] = eqx.field(kw_only=True)

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether the value can be used."""
        return ~failed(self.status)

    def detail(self) -> str:
        """Figures to add to the message of a failure."""
        return ""


class StatusError(RuntimeError):
    """A failure outside `jit`. It holds the `status` and the whole `result`."""

    def __init__(self, status: Status, result: Any = None) -> None:
        super().__init__(status, result)
        self.status, self.result = status, result

    def __str__(self) -> str:
        single = self.result is not None and self.result.status.ndim == 0
        detail = self.result.detail() if single else ""
        return self.status.message + (f" ({detail})" if detail else "")


def first_status(*cases: tuple[ArrayLike, ArrayLike | Status]) -> Int32[Array, ""]:
    """The status of the first `(condition, status)` whose condition holds, or else `OK`."""
    status = jnp.int32(Status.OK)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status


def worst_status(*statuses: Int32[Array, ""]) -> Int32[Array, ""]:
    """The first failure among `statuses`, or else the caveat if there is one."""
    return first_status(*((failed(s), s) for s in statuses), *((s > 0, s) for s in statuses))


def at_precision(dtype: DTypeLike, status: Status) -> Status:
    """A `status` that rests on rounding or on a tie. In float32, more digits may resolve either."""
    return status if dtype == jnp.float64 else Status.NEEDS_FLOAT64


def nan_if_failed[Tree](status: Int32[Array, ""], tree: Tree) -> Tree:
    """Blank every array of floats on a failure, so that no plausible number survives it."""

    def blank(leaf: Any) -> Any:
        return jnp.where(failed(status), jnp.nan, leaf) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(blank, tree)
