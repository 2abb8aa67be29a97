"""A fixed number of steps with thinned records: the loop of descent and of SGD."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Int32


class Stepped(NamedTuple):
    """The last carry, the stacked records, and the step at which the run overflowed or ended."""

    carry: Any
    records: Any
    steps: Int32[Array, ""]
    sound: Bool[Array, ""]


def take_steps(
    step: Callable[[Array, Any], Any],
    record: Callable[[Array, Any], tuple[Any, Any]],
    is_sound: Callable[[Any], Array],
    carry: Any,
    *,
    steps: int,
    records: int,
    unroll: int = 1,
) -> Stepped:
    """Apply `step(count, carry)`; now and then, and at both ends, `record(count, carry)`.

    Soundness is tested at the records only. If it is lost, the stretch since the last sound
    record is run again, one step at a time, to find where.
    """

    def segment(length: int, carries: tuple[Any, Any], count: Array) -> tuple[Any, Any]:
        carry, found = record(count, carries[0])
        now = jax.lax.stop_gradient((count, carry))
        last_sound = optax.tree.where(is_sound(now[1]), now, carries[1])
        carry = jax.lax.fori_loop(
            0, length, lambda i, c: step(count + jnp.int32(i), c), carry, unroll=unroll
        )
        return (carry, last_sound), found

    # Equal strides, then a shorter one if there is a remainder, then the last record.
    stride = max(-(-steps // (records - 1)), 1)
    starts, whole = np.arange(0, steps, stride), steps // stride
    carries, pieces = (carry, jax.lax.stop_gradient((jnp.int32(0), carry))), []
    for length, counts in (
        (stride, starts[:whole]),
        (steps % stride, starts[whole:]),
        (0, [steps]),
    ):
        if len(counts):
            body = jax.checkpoint(functools.partial(segment, length), prevent_cse=False)
            carries, piece = jax.lax.scan(body, carries, jnp.asarray(counts, jnp.int32))
            pieces.append(piece)
    carry, last_sound = carries
    taken, _ = jax.lax.while_loop(
        lambda now: (now[0] < steps) & is_sound(now[1]),
        lambda now: (now[0] + 1, jax.lax.stop_gradient(step(*now))),
        last_sound,
    )
    stacked = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *pieces)
    return Stepped(carry, stacked, taken, is_sound(carry))
