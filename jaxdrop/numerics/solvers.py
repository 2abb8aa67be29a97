"""What the package's diffrax solvers share."""

from typing import Any

import diffrax


class AbstractFirstSameAsLast(diffrax.AbstractAdaptiveSolver):
    """Its state is the field at a step's end, which is also the next step's first stage."""

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.func(terms, t0, y0, args)
