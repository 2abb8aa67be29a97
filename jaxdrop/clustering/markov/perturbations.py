"""Chains that are nearly block chains: `(1 - strength) P + strength Delta`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrop.clustering.markov.chain import BlockChain, as_stochastic, block_chain, check_dense
from jaxdrop.numerics.calls import call
from jaxdrop.numerics.checks import as_choice, as_count, as_scalar
from jaxdrop.numerics.lattice import fast_key


def _by_rejection(
    key: PRNGKeyArray,
    shape: tuple[int, int],
    propose: Callable[[Array, Array], tuple[Array, Array]],
) -> Array:
    """`propose` maps two uniform arrays to values, and to whether each is accepted."""

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, drawn = state
        uniforms = jax.random.uniform(jax.random.fold_in(key, turn), (2, *shape))
        value, accepted = propose(*(1 - uniforms))
        return turn + 1, jnp.where(jnp.isnan(drawn) & accepted, value, drawn)

    first = jnp.array(0), jnp.full(shape, jnp.nan)
    return jax.lax.while_loop(lambda state: jnp.isnan(state[1]).any(), attempt, first)[1]


def _zipf(uniform: Array, _: Array) -> tuple[Array, Array]:
    """Zipf's law of exponent 3/2, by Hormann and Derflinger's (1996) rejection-inversion."""
    tail = uniform * (1 + 2 / 1.5**0.5)  # of the density x^(-3/2), with a mass of 1 for the value 1
    point = 4 / tail**2
    value = jnp.floor(point + 0.5)
    within = tail <= 2 * jax.lax.rsqrt(value + 0.5) + jax.lax.rsqrt(value) / value
    # The first test implies the second, and does not fail by rounding when the value is huge.
    return value, (value - point <= 0.47) | within


def _dirichlet(key: PRNGKeyArray, states: int) -> Array:
    """Gamma(1/n) is Exp(1) times Beta(1/n, 1 - 1/n). `jax.random.dirichlet` draws one at a time."""

    def log_beta(first: Array, second: Array) -> tuple[Array, Array]:  # Johnk's method
        own = states * jnp.log(first)
        total = jnp.logaddexp(own, jnp.log(second) * states / max(states - 1, 1))
        return own - total, total <= 0

    beta_key, key = jax.random.split(key)
    logs = _by_rejection(beta_key, (states, states), log_beta)
    return jax.nn.softmax(logs - jax.random.gumbel(key, logs.shape))


_WEIGHTS: dict[str, Callable[[PRNGKeyArray, int], Array]] = {
    "dirichlet": _dirichlet,
    "uniform": lambda key, n: jax.random.exponential(key, (n, n)),
    "exponential row": lambda key, n: jax.random.exponential(key, (1, n)),
    "zipf": lambda key, n: _by_rejection(key, (n, n), _zipf),
    "zipf row": lambda key, n: _by_rejection(key, (1, n), _zipf),
    "sparse": lambda key, n: jnp.where(jax.random.bernoulli(key, 5 / n, (n, n)), 1, 0) + 0.1 / n,
}


def _sample(key: PRNGKeyArray, kind: str, states: int) -> Float[Array, "rows states"]:
    weights = _WEIGHTS[kind](fast_key(key), states)
    return weights / weights.sum(axis=1, keepdims=True)


def sample_perturbation(
    key: PRNGKeyArray, kind: str, *, states: int
) -> Float[Array, "rows states"]:
    """A random transition matrix `Delta`, or one row that serves every state.

    | kind | rows, before they are normalised |
    |---|---|
    | `dirichlet` | Dirichlet(1/n), which the source calls uniform |
    | `uniform` | Dirichlet(1) |
    | `exponential row` | one row of Exp(1) |
    | `zipf`, `zipf row` | Zipf(3/2) entries |
    | `sparse` | Bernoulli(5/n) entries, plus 0.1/n |

    >>> sample_perturbation(key, "zipf row", states=4).shape
    (1, 4)
    """
    check_dense("a perturbation", states := as_count("states", states))
    return call(_sample, key, as_choice("kind", kind, _WEIGHTS), states)


def perturb(chain: BlockChain, perturbation: Any, *, strength: int | float) -> BlockChain:
    """The mixed chain. It has no blocks, so each state is a cluster of its own.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> perturb(block_chain([1], states=2), [1, 0], strength=0.5).transition_matrix()
    array([[0.75, 0.25],
           [0.75, 0.25]])
    """
    share = as_scalar("strength", strength, 0, 1, "[]")
    delta = as_stochastic("perturbation", perturbation)
    if delta.shape not in ((1, chain.states), (chain.states, chain.states)):
        raise ValueError(
            f"perturbation must have {chain.states} columns, and as many rows or one, "
            f"but its shape is {delta.shape}"
        )
    mixed = (1 - share) * chain.transition_matrix() + share * delta
    return block_chain(mixed, labels=np.arange(chain.states))
