"""A sweep of the chains. They keep `eta` in their state, so they never need `P`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxdrop.clustering.cut.gibbs import Rows, counts_of, redraw_labels
from jaxdrop.clustering.cut.model import (
    LEAST_CONCENTRATION,
    Counts,
    degree_terms,
    group_terms,
    link_terms,
)
from jaxdrop.clustering.cut.truncated import TRIES, redraw_log_gamma

_METROPOLIS_STEPS, _METROPOLIS_SCALE = 20, 0.1


class Setting(NamedTuple):
    """The graph and the priors. `None` marks what is not inferred."""

    rows: Rows
    degrees: tuple[np.ndarray | Array, np.ndarray | Array]  # the distinct ones, and how many
    prior: tuple[np.ndarray | Array, np.ndarray | Array]
    most_concentration: Any
    prior_probabilities: tuple[np.ndarray | Array, np.ndarray | Array] | None  # log b to log P


class State(NamedTuple):
    labels: Array
    counts: Counts
    log_etas: Array
    concentration: Array
    log_ratios: Array  # infinite without the constraint


def start(setting: Setting, labels: Array, concentration: Array, log_ratios: Array) -> State:
    counts = counts_of(setting.rows, labels, len(log_ratios))
    density = jnp.log(counts.volumes.sum() / len(labels) ** 2)
    log_etas = density + jnp.append(jnp.minimum(log_ratios.min(), 0), jnp.zeros_like(log_ratios))
    return State(labels, counts, log_etas, concentration, log_ratios)


def _redraw_etas(uniforms: Array, setting: Setting, state: State) -> Array:
    """`eta_0`, then the others, then their common scale, which frees them when they are pinned.

    The three take turns in one loop, so that the draw is compiled once.
    """
    shapes, rates = state.counts.posterior(*setting.prior)
    log_rates, is_first = jnp.log(rates), jnp.arange(len(shapes)) == 0

    def turn(old: Array, given: tuple[Array, Array]) -> tuple[Array, None]:
        index, uniforms = given
        free = jnp.full_like(old, jnp.inf)
        low = (-free).at[1:].set(old[0] - state.log_ratios)
        high = free.at[0].set((old[1:] + state.log_ratios).min())
        single = old, shapes, log_rates, low, high
        common = 0 * old, shapes.sum(), jax.nn.logsumexp(old + log_rates), -free, free
        drawn = jax.vmap(redraw_log_gamma)(uniforms, *optax.tree.where(index == 2, common, single))
        new = jnp.where(is_first == (index == 0), drawn, old)
        return jnp.where(index == 2, old + drawn[0], new), None

    turns = jnp.arange(3), uniforms.reshape(3, len(shapes), 2, TRIES)
    return jax.lax.scan(turn, state.log_etas, turns)[0]


def _concentration_terms(setting: Setting, counts: Counts, concentration: Array) -> Array:
    groups = group_terms(counts.sizes, counts.volumes, concentration).sum()
    return groups + degree_terms(*setting.degrees, concentration)


def _redraw_concentration(uniforms: Array, setting: Setting, state: State) -> Array:
    """A random walk in `log gamma`, whose prior is flat."""

    def step(carry: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple, None]:
        (gamma, value), (factor, threshold) = carry, given
        trial = gamma * factor
        reached = _concentration_terms(setting, state.counts, trial)
        accept = (reached - value > threshold) & (trial >= LEAST_CONCENTRATION)
        accept &= trial <= setting.most_concentration
        return (jnp.where(accept, trial, gamma), jnp.where(accept, reached, value)), None

    # One more step, which stands still, spares the compiler a second copy of the terms.
    moves, tests = uniforms.reshape(2, _METROPOLIS_STEPS + 1)
    factors = jnp.exp(_METROPOLIS_SCALE * 2**0.5 * jax.lax.erf_inv(2 * moves - 1)).at[0].set(1)
    first = state.concentration, jnp.array(-jnp.inf)
    return jax.lax.scan(step, first, (factors, jnp.log(tests)))[0][0]


def _redraw_ratio(uniforms: Array, table: tuple, state: State) -> Array:
    """Propose `b` uniformly among those that the etas allow, and weigh by `1 / P` of the prior."""
    move, test = uniforms
    least = jnp.exp(state.log_etas[0] - state.log_etas[1:].min())
    pair = jnp.stack([state.log_ratios[0], jnp.log1p(-move * (1 - least))])
    now, then = jnp.interp(pair, *table)
    return jnp.where(jnp.log(test) < now - then, pair[1], state.log_ratios)


def sweep(key: PRNGKeyArray, setting: Setting, states: State) -> State:
    """One sweep of every chain. The chains are the last axis of each array of `states`."""
    etas, chains = states.log_etas.shape
    # One draw serves the whole sweep, since each call of the generator is slow to compile.
    sizes = 6 * etas * TRIES, len(setting.rows.node), 2 * (_METROPOLIS_STEPS + 1), 2
    uniforms = jnp.split(jax.random.uniform(key, (sum(sizes), chains)), np.cumsum(sizes)[:-1])

    def redrawn(step: Callable[..., Array], uniforms: Array, fixed: Any, states: State) -> Array:
        return jax.vmap(step, (-1, None, -1), -1)(uniforms, fixed, states)

    states = states._replace(log_etas=redrawn(_redraw_etas, uniforms[0], setting, states))
    states = State(*redraw_labels(uniforms[1], setting.rows, *states[:4]), *states[2:])
    if setting.most_concentration is not None:
        gamma = redrawn(_redraw_concentration, uniforms[2], setting, states)
        states = states._replace(concentration=gamma)
    if (table := setting.prior_probabilities) is not None:
        states = states._replace(log_ratios=redrawn(_redraw_ratio, uniforms[3], table, states))
    return states


def block_score(setting: Setting, state: State) -> Array:
    """The score without the constraint, less the graph's constant."""
    own = _concentration_terms(setting, state.counts, state.concentration)
    return own + link_terms(state.counts, *setting.prior)
