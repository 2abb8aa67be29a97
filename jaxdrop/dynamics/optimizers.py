"""Any optax optimiser, with the extra arguments that it asks for."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import Array

# An optimiser does not say what it takes, and some refuse what they do not, so each set is tried.
_PROTOCOLS = (
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
    ("value", "grad", "value_fn"),
    ("value",),
    ("grad_fn",),
    (),
)
_REFUSALS = TypeError, ValueError, AttributeError


def as_optimizer(optimizer: Any) -> Any:
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer must be one such as optax.adam(0.01), not {optimizer!r}")
    return optimizer


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _refusal(memory: Any, error: Exception) -> ValueError:
    def is_state(node: Any) -> bool:
        return type(node).__name__.endswith("State")

    states = filter(is_state, jax.tree.leaves(memory, is_leaf=is_state))
    names = ", ".join(dict.fromkeys(type(state).__name__ for state in states)) or "no state"
    return ValueError(
        f"the optimizer with {names} fails on what dropout_sgd can give it, a batch's mean "
        f"gradient and {', '.join(_PROTOCOLS[0])}: {error}"
    )


class Optimizer:
    """It moves `parameters`: the weights, or for `optax.lookahead` a fast and a slow copy."""

    def __init__(self, optimizer: Any, state: Any) -> None:
        self.optimizer = optax.with_extra_args_support(optimizer)
        self.looks_ahead = getattr(optimizer.init, "__module__", "") == optax.lookahead.__module__
        self.parameters = optax.LookaheadParams.init_synced(state) if self.looks_ahead else state

    def result(self, parameters: Any) -> Any:
        """The weights to report."""
        return parameters.slow if self.looks_ahead else parameters

    def step(
        self,
        loss: Callable[[Any], Array],
        project: Callable[[Any], Any],
        parameters: Any,
        memory: Any,
    ) -> tuple[Array, Any, Any]:
        """The loss before the step, and the new parameters and memory."""
        value, gradient = jax.value_and_grad(loss)(
            parameters.fast if self.looks_ahead else parameters
        )
        offered = {
            "value": value,
            "grad": gradient,
            "value_fn": loss,
            "obj_fn": loss,
            "grad_fn": lambda state, _: jax.grad(loss)(state),
        }
        errors = []
        for names in _PROTOCOLS:
            try:
                extra = {name: offered[name] for name in names}
                updates, changed = self.optimizer.update(gradient, memory, parameters, **extra)
                if _shapes(updates) != _shapes(parameters):
                    raise ValueError("its updates have other shapes than the weights")
            except _REFUSALS as error:
                errors.append(error)
                continue
            moved = optax.apply_updates(parameters, updates)
            if self.looks_ahead:
                return value, optax.LookaheadParams(*map(project, moved)), changed
            return value, project(moved), changed
        raise _refusal(memory, errors[0]) from errors[0]
