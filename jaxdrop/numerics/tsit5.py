"""Tsit5 with its stages written out, for reverse mode."""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import numpy as np
import optax

from jaxdrop.numerics.solvers import AbstractFirstSameAsLast


class UnrolledTsit5(AbstractFirstSameAsLast):
    """For an autonomous field. diffrax's Tsit5 loops over a stack, whose derivative is slow."""

    term_structure: ClassVar[Any] = diffrax.ODETerm
    interpolation_cls: ClassVar[Callable[..., Any]] = diffrax.LocalLinearInterpolation

    def order(self, terms: Any) -> int:
        return 5

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> tuple[Any, Any, dict[str, Any], Any, Any]:
        tableau, fields = diffrax.Tsit5.tableau, [solver_state]
        field = jax.jit(lambda y: terms.vf(t0, y, args))  # traced once

        def move(weights: np.ndarray) -> Any:
            def of(*leaves: jax.Array) -> jax.Array:
                return (t1 - t0) * sum(float(a) * k for a, k in zip(weights, leaves, strict=True))

            return jax.tree.map(of, *fields)

        # The last stage is at the step's end.
        for weights in tableau.a_lower:
            y1 = optax.tree.add(y0, move(weights))
            fields.append(field(y1))
        ends = {"y0": y0, "y1": y1}
        return y1, move(tableau.b_error), ends, fields[-1], diffrax.RESULTS.successful
