"""The source's experiments. Each repeats a measurement on independent paths."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxdrop.clustering.labels import misclassification
from jaxdrop.clustering.markov.chain import BlockChain
from jaxdrop.clustering.markov.counts import count_transitions, steps_of, trim
from jaxdrop.clustering.markov.estimation import estimators
from jaxdrop.clustering.markov.order import select_order
from jaxdrop.clustering.markov.perturbations import perturb, sample_perturbation
from jaxdrop.clustering.markov.recovery import recover
from jaxdrop.clustering.markov.simulation import simulate
from jaxdrop.clustering.markov.spectra import operator_norm, spectral_error
from jaxdrop.numerics.checks import as_count


def _runs(
    key: PRNGKeyArray,
    chain: BlockChain,
    steps: int,
    runs: int,
    kind: str = "zipf",
    strength: int | float = 0,
) -> Iterator[tuple[BlockChain, np.ndarray]]:
    """Each run's chain, under a perturbation of its own, and its path."""
    for kernel_key, path_key in jax.random.split(key, (as_count("runs", runs), 2)):
        true = chain
        if strength:
            delta = sample_perturbation(kernel_key, kind, states=chain.states)
            true = perturb(chain, delta, strength=strength)
        yield true, np.asarray(simulate(path_key, true, steps=steps))


def scaled_norms(
    key: PRNGKeyArray, chain: BlockChain, *, steps: int, runs: int = 48, trimmed: bool = False
) -> Float[np.ndarray, " runs"]:
    """`sqrt(n/steps) ||counts - N||` in each run. It tends to 2 for long paths.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> scaled_norms(key, block_chain([1], states=100), steps=10_000, runs=2).round()
    array([2., 2.])
    """
    counts = (count_transitions(p, states=chain.states) for _, p in _runs(key, chain, steps, runs))
    norms = [spectral_error(trim(one) if trimmed else one, chain, steps=steps) for one in counts]
    return math.sqrt(chain.states / steps) * np.array(norms)


def clustering_errors(
    key: PRNGKeyArray,
    chain: BlockChain,
    *,
    steps: int,
    runs: int = 10,
    kind: str = "zipf",
    strength: int | float = 0,
    robust: bool = True,
) -> dict[str, np.ndarray]:
    """Each run's misclassification after the `spectral` step, and once `improved`.

    `kind` and `strength` perturb the chain, afresh in each run.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> chain = block_chain([[0.9, 0.1], [0.1, 0.9]], states=100)
    >>> clustering_errors(key, chain, steps=10_000, runs=2)["improved"]
    array([0., 0.])
    """
    errors = []
    for _, path in _runs(key, chain, steps, runs, kind, strength):
        start, found, _ = recover(
            steps_of([np.asarray(path)], chain.states), chain.clusters, robust
        )
        errors.append([misclassification(labels, chain.labels) for labels in (start, found.labels)])
    return dict(zip(("spectral", "improved"), np.transpose(errors), strict=True))


def estimation_errors(
    key: PRNGKeyArray,
    chain: BlockChain,
    *,
    steps: int,
    runs: int = 10,
    kind: str = "zipf",
    strength: int | float = 0,
    robust: bool = True,
) -> dict[str, np.ndarray]:
    """Each run's `||P - estimate||` for each of `estimators`, with clusters found from the path.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> chain = block_chain([[0.9, 0.1], [0.1, 0.9]], states=100)
    >>> estimation_errors(key, chain, steps=10_000, runs=1)["uniform"].round(3)
    array([0.8])
    """
    errors = []
    for true, path in _runs(key, chain, steps, runs, kind, strength):
        found = recover(steps_of([np.asarray(path)], chain.states), chain.clusters, robust)
        counts = count_transitions(path, states=chain.states)
        estimates = estimators(counts, found.improvement.labels)
        truth = true.transition_operator()
        errors.append([operator_norm(estimate - truth) for estimate in estimates.values()])
    return dict(zip(estimates, np.transpose(errors), strict=True))


class OrderErrors(NamedTuple):
    """How often order 0 is chosen for a chain of order 1, and the other way round."""

    underfit: float
    overfit: float


def order_errors(
    key: PRNGKeyArray, chain: BlockChain, *, steps: int, strength: int | float, runs: int = 30
) -> OrderErrors:
    """How far a perturbation of the other order misleads `select_order` between 0 and 1.

    For the underfit, `chain` is mixed with one Zipf row. For the overfit, independent draws from
    its stationary law are mixed with a Zipf matrix.

    >>> from jaxdrop.clustering.markov import block_chain
    >>> chain = block_chain([[0.9, 0.1], [0.1, 0.9]], states=100)
    >>> order_errors(key, chain, steps=10_000, strength=0, runs=2)
    OrderErrors(underfit=0.0, overfit=0.0)
    """

    def first_order_share(key: PRNGKeyArray, base: BlockChain, kind: str) -> float:
        paths = (chain.labels[path] for _, path in _runs(key, base, steps, runs, kind, strength))
        return sum(select_order(path, max_order=1).order for path in paths) / runs

    memoryless = BlockChain(chain.first_order()[1][None], np.ones(1), chain.labels)
    under, over = jax.random.split(key)
    return OrderErrors(
        1 - first_order_share(under, chain, "zipf row"), first_order_share(over, memoryless, "zipf")
    )
