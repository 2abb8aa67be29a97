"""The one wrapper between a public function and its kernel."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.numerics.branches import every_branch
from jaxdrop.numerics.checks import is_concrete
from jaxdrop.numerics.memory_maps import release_kernels_if_crowded
from jaxdrop.numerics.status import Result, Status, StatusError


def precise[Output](function: Callable[..., Output]) -> Callable[..., Output]:
    """Trace `function` at the highest matmul precision, since GPUs default to TF32."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Output:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def _is_array(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
@dataclasses.dataclass(frozen=True)
class Split:
    """A pytree as its arrays and a static rest.

    `equinox.filter_jit` does the same, but adds 0.2 ms to a call, and a rate takes under 1 ms.
    """

    arrays: list[Any]
    rest: tuple[Any, tuple[Any, ...]]

    @classmethod
    def of(cls, tree: Any) -> "Split":
        leaves, structure = jax.tree.flatten(tree)
        arrays = [leaf if _is_array(leaf) else None for leaf in leaves]
        others = tuple(
            x if array is None else None for x, array in zip(leaves, arrays, strict=True)
        )
        return cls(arrays, (structure, others))

    def joined(self) -> Any:
        structure, others = self.rest
        pairs = zip(self.arrays, others, strict=True)
        return structure.unflatten(other if array is None else array for array, other in pairs)


# Set once a kernel is traced. Counting memory maps takes longer than a warm call.
_traced = threading.Event()


def make_room() -> None:
    """Call it between kernels. It releases the compiled ones if there are too many."""
    if _traced.is_set():
        _traced.clear()
        release_kernels_if_crowded()


@functools.cache
def jitted(kernel: Callable[..., Any]) -> Any:
    """The kernel as a function from one `Split` of `(args, kwargs)` to another."""

    def run(inputs: Split) -> Split:
        _traced.set()
        args, kwargs = inputs.joined()
        with every_branch():
            return Split.of(precise(kernel)(*args, **kwargs))

    run.__name__ = kernel.__name__
    return jax.jit(run)


def raise_on_failure[Output](result: Output, throw: bool = True) -> Output:
    """`result`, or `StatusError` if it is a failure and no transformation hides its status."""
    if throw and isinstance(result, Result) and is_concrete(result.status):
        worst = Status(int(np.asarray(result.status).max()))
        if worst > Status.EXTRA_ZEROS:
            raise StatusError(worst, result)
    return result


def call[Output](
    kernel: Callable[..., Output], *args: Any, throw: bool = True, **kwargs: Any
) -> Output:
    """Run `kernel` under `jit`. Arrays are traced; every other argument is static."""
    outputs = jitted(kernel)(Split.of((args, kwargs)))
    if is_concrete(next((x for x in outputs.arrays if x is not None), None)):
        make_room()
    return raise_on_failure(outputs.joined(), throw)


def output_shapes(kernel: Callable[..., Any], *args: Any) -> Any:
    """The shapes and dtypes that `call` would give. It traces once for each shape of input."""
    return jitted(kernel).eval_shape(Split.of((args, {}))).joined()


@contextlib.contextmanager
def compiling_together(inputs: Any) -> Iterator[Callable[..., Any]]:
    """Gives an `output_shapes` that also compiles the kernel, on another thread, for `call`.

    XLA then works on one stage of a job while Python traces the next. That needs the job's
    `inputs` to be concrete and not committed to a device, or the calls would compile other kernels.
    """
    probes = jax.tree.leaves((inputs, jax.device_put(0)))  # under `jit`, even a constant is traced
    plain = all(is_concrete(x) and not getattr(x, "committed", False) for x in probes)
    if jax.config.values["jax_disable_jit"] or not plain:
        yield output_shapes
        return
    with ThreadPoolExecutor() as pool:

        def prepare(kernel: Callable[..., Any], *args: Any) -> Any:
            lowered = jitted(kernel).lower(Split.of((args, {})))
            pool.submit(lowered.compile)  # a fault recurs in the call
            return lowered.out_info.joined()

        yield prepare


def as_traced(tree: Any) -> Any:
    """`tree` with its numbers and lists of numbers as arrays, so that new ones do not recompile."""

    def is_numbers(node: Any) -> bool:
        if isinstance(node, list):
            return bool(node) and all(map(is_numbers, node))
        return isinstance(node, int | float)

    def is_leaf(node: Any) -> bool:
        # A number inside a model is a setting.
        return isinstance(node, eqx.Module) or is_numbers(node)

    return jax.tree.map(lambda x: jnp.asarray(x) if is_numbers(x) else x, tree, is_leaf=is_leaf)


def compiled[Output](method: Callable[..., Output]) -> Callable[..., Output]:
    """A method of a pytree that runs through `call`. Numbers among its arguments are traced."""

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Output:
        args, kwargs = as_traced((args, kwargs))
        return call(method, self, *args, **kwargs)

    return wrapped
