"""A traced function's own calls of `jax.random.bernoulli`, with outcomes that the caller chooses.

The dropout layers of Equinox and Flax all draw their masks that way.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array, Float, UInt32

from jaxdrop.numerics import coins, tracing
from jaxdrop.numerics.checks import is_concrete

# From a call's key, its keep probabilities and what was given for it, to its coins and a note.
Toss = Callable[[Array, Array, Any], tuple[Array, Any]]
_INLINED = "jit", "closed_call", "checkpoint", "remat2"


def _is_toss(equation: Any) -> bool:
    """A call that compares one uniform number of its own with each probability."""
    if equation.params.get("name") != "_bernoulli":
        return False
    (body,) = tracing.inner_jaxprs(equation)
    drawn = [step.size for step in tracing.operations(body) if step.name == "random_bits"]
    return drawn == [equation.outvars[0].aval.size] and body.eqns[-1].primitive.name == "lt"


def _tosses(jaxpr: Any) -> int | None:
    """How many calls there are in the text; `None` if there is any other draw."""
    total = 0
    for equation in jaxpr.eqns:
        if _is_toss(equation):
            total += 1
        elif tracing.draws_random_bits([equation]):
            followed = equation.primitive.name in (*_INLINED, "scan")
            if not followed or (inner := _tosses(*tracing.inner_jaxprs(equation))) is None:
                return None
            total += inner
    return total


def _evaluate(
    closed: Any, arguments: Sequence[Any], toss: Toss, given: Iterator[Any], wanted: Any = None
) -> tuple[list[Any], list[Any]]:
    """The outputs, or the values `wanted`; and each call's note, stacked over any scans."""
    jaxpr, notes = getattr(closed, "jaxpr", closed), []
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values.update(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))

    def read(atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, inputs, more = equation.primitive, read(equation.invars), []
        body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        if _is_toss(equation):
            last = getattr(body, "jaxpr", body).eqns[-1]
            (keep_prob,), _ = _evaluate(body, inputs, toss, given, last.invars[1:])
            keep_prob = jnp.broadcast_to(keep_prob, equation.outvars[0].aval.shape)
            kept, note = toss(inputs[0], keep_prob, next(given))
            outputs, more = [kept], [note]
        elif wanted is not None or not tracing.draws_random_bits([equation]):
            result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            outputs = result if primitive.multiple_results else [result]
        elif primitive.name == "scan":
            outputs, more = _scan(equation, inputs, toss, given)
        else:
            outputs, more = _evaluate(body, inputs, toss, given)
        values.update(zip(equation.outvars, outputs, strict=True))
        notes += more
    return read(wanted or jaxpr.outvars), notes


def _scan(
    equation: Any, inputs: list[Any], toss: Toss, given: Iterator[Any]
) -> tuple[list[Any], list[Any]]:
    constants, carried = tracing.scan_parts(equation)
    own = [next(given) for _ in range(_tosses(*tracing.inner_jaxprs(equation)) or 0)]

    def step(carry: list[Any], row: Any) -> tuple[list[Any], Any]:
        arguments = [*inputs[:constants], *carry, *row[0]]
        outputs, notes = _evaluate(equation.params["jaxpr"], arguments, toss, iter(row[1]))
        return outputs[:carried], (outputs[carried:], notes)

    options = {name: equation.params[name] for name in ("length", "reverse")}
    start, rows = inputs[constants:][:carried], (inputs[constants + carried :], own)
    end, (stacked, notes) = jax.lax.scan(step, start, rows, **options)
    return [*end, *stacked], notes


class _Call(NamedTuple):
    """For each trip of the scans around it: its first word, and whether no earlier call had it."""

    start: Any
    first: Any


class OwnCoins(NamedTuple):
    """The independent coins of a function. Calls with the same key toss the same ones.

    Attributes:
        keep_probs: one for each coin. One that depends on the function's inputs is a guess.
    """

    calls: list[_Call]
    keep_probs: np.ndarray

    def evaluate(
        self, closed: Any, arguments: Sequence[Any], words: UInt32[Array, " words"]
    ) -> tuple[list[Any], Float[Array, ""]]:
        """The outputs with the coins that `words` stand for, and for an outcome its chance."""

        def toss(_: Array, keep_prob: Array, call: _Call) -> tuple[Array, Array]:
            own = jax.lax.dynamic_slice_in_dim(words, call.start, keep_prob.size)
            own = own.reshape(keep_prob.shape)
            chance = jnp.where(call.first, coins.chance(own, keep_prob), 1)
            return coins.kept(own, keep_prob), chance

        outputs, chances = _evaluate(closed, arguments, toss, iter(self.calls))
        each = [jnp.prod(chance).astype(outputs[0].dtype) for chance in chances]
        return outputs, jnp.prod(jnp.stack(each))


def _keys_and_chances(closed: Any, calls: int) -> Any:
    """Each call's keys and probabilities on made-up inputs, for two seeds of the input keys."""
    jaxpr = closed.jaxpr
    fixed = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def made_up(variable: Any, number: int, seed: Array) -> Any:
        shape, dtype = variable.aval.shape, variable.aval.dtype
        if variable in fixed and is_concrete(fixed[variable]):
            return fixed[variable]
        if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            key = jax.random.key(number if variable in fixed else seed, dtype=dtype)
            return jax.random.split(jax.random.fold_in(key, number), shape)
        return jnp.full(shape, 1 / (2 + number) if jnp.issubdtype(dtype, jnp.inexact) else 0, dtype)

    def toss(key: Array, keep_prob: Array, _: None) -> tuple[Array, Any]:
        data = jax.random.key_data(key)
        return keep_prob > 0, (data.reshape(-1, data.shape[-1]), keep_prob.ravel())

    def run(seed: Array) -> Any:
        variables = *jaxpr.constvars, *jaxpr.invars
        values = [made_up(variable, number, seed) for number, variable in enumerate(variables)]
        known = _WithConstants(jaxpr, values[: len(fixed)])
        return _evaluate(known, values[len(fixed) :], toss, iter([None] * calls))[1]

    with jax.core.eval_context():  # the answer fixes shapes, so it is needed while tracing
        return jax.device_get(jax.jit(lambda: jax.lax.map(run, jnp.arange(2)))())


class _WithConstants(NamedTuple):
    jaxpr: Any
    consts: list[Any]


def find_coins(closed: Any) -> OwnCoins | None:
    """`None` if the function draws anything else, or if its coins are not plainly independent."""
    if not (count := _tosses(closed.jaxpr)):
        return None
    calls, keep_probs, words, starts, seen = [], [], 0, dict[Any, int](), set[bytes]()
    for (keys, other_keys), (chances, _) in _keys_and_chances(closed, count):
        if (keys == other_keys).all(axis=-1).any():  # a fixed key: those coins are not random
            return None
        call = _Call(np.zeros(keys.shape[:-2], np.int32), np.zeros(keys.shape[:-2], bool))
        for trip in np.ndindex(call.start.shape):
            law = keys[trip].tobytes(), chances[trip].tobytes()
            if law not in starts:
                before = len(seen)
                seen.update(key.tobytes() for key in keys[trip])
                if len(seen) < before + len(keys[trip]):
                    return None
                starts[law], call.first[trip] = words, True
                keep_probs.append(chances[trip])
                words += chances[trip].size
            call.start[trip] = starts[law]
        calls.append(call)
    return OwnCoins(calls, np.concatenate(keep_probs))
