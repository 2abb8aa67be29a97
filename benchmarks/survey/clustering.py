"""The survey's entries for `jaxdrop.clustering`."""

from functools import cached_property, partial
from typing import Any

import jax
import networkx as nx
import numpy as np

from benchmarks.survey.plain_clustering import ALTERNATIVES
from benchmarks.survey.tables import Table, each
from jaxdrop.clustering import cut, markov


class Inputs:
    def __init__(self, size: str, seed: int) -> None:
        self.states, self.nodes = (2003, 1501) if size == "large" else (53, 41)
        self.key, self.generator = jax.random.key(seed), np.random.default_rng(seed)
        q = 0.4 * np.eye(4) + 0.6 * self.generator.dirichlet(np.ones(4), 4)
        self.chain, self.steps = markov.block_chain(q, states=self.states), 97 * self.states
        self.model, self.groups = cut.Model(concentration=2 + seed), np.arange(self.nodes) % 3
        self.shapes = self.generator.uniform(0.9, 1.1, 4) * self.nodes, np.ones(3)

    @cached_property
    def path(self) -> np.ndarray:
        return np.asarray(markov.simulate(self.key, self.chain, steps=self.steps))

    @cached_property
    def counts(self) -> Any:
        return markov.count_transitions(self.path, states=self.states)

    @cached_property
    def graph(self) -> cut.Graph:
        """The same for each seed, since a graph's degrees fix the sampler's shapes."""
        chances = np.where(self.groups[:, None] == self.groups, 21, 3) / self.nodes
        half = np.triu(np.random.default_rng(0).random(chances.shape) < chances, 1)
        return cut.as_graph(half + half.T)

    @cached_property
    def networkx(self) -> Any:
        return nx.from_scipy_sparse_array(self.graph.adjacency)

    @cached_property
    def partitions(self) -> np.ndarray:
        return self.generator.integers(3, size=(self.nodes // 20 + 9, self.nodes))


def _experiment(function: Any, inputs: Inputs, **options: Any) -> partial:
    return partial(function, inputs.key, inputs.chain, steps=inputs.steps, runs=1, **options)


_CALLS = {
    **each(lambda i: (i.path, 4), markov.cluster),
    **each(lambda i: (i.path,), markov.count_transitions, markov.select_order),
    **each(lambda i: (i.counts,), markov.trim),
    **each(lambda i: (i.counts,), markov.spectral_labels, clusters=4),
    **each(
        lambda i: (i.counts, i.chain.labels),
        *(markov.improve, markov.fit_chain, markov.estimators, markov.fit_spectra),
    ),
    **each(lambda i: (i.counts, i.chain), markov.spectral_error),
    **each(
        lambda i: (i.chain,),
        *(markov.mixing_time, markov.pseudo_spectral_gap, markov.transition_singular_values),
    ),
    **each(
        lambda i: (i.chain,), markov.count_singular_values, markov.distance_to_stationarity, steps=9
    ),
    **each(lambda i: (i.chain, np.eye(i.states)), markov.perturb, strength=0.1),
    **each(lambda i: (np.arange(5), i.steps), markov.order_penalty),
    **each(lambda i: i.partitions[:2], markov.misclassification, cut.normalised_mutual_information),
    "block_chain": lambda i: partial(markov.block_chain, i.chain.transitions, states=i.states),
    "simulate": lambda i: partial(markov.simulate, i.key, i.chain, steps=i.steps),
    "sample_perturbation": lambda i: partial(
        markov.sample_perturbation, i.key, "zipf", states=i.states
    ),
    "order_errors": partial(_experiment, markov.order_errors, strength=0),
    **{
        function.__name__: partial(_experiment, function)
        for function in (markov.scaled_norms, markov.clustering_errors, markov.estimation_errors)
    },
    **each(lambda i: (i.networkx,), cut.as_graph),
    **each(lambda i: (i.graph.adjacency / 3,), cut.similarity_graph),
    **each(lambda i: (i.generator.random((i.nodes // 4, 97, 3)),), cut.image_graph),
    **each(lambda i: (i.key, i.graph, 3), cut.sample, cut.partition, chains=23, sweeps=37),
    **each(lambda i: (i.key, i.graph, 3), cut.perturbed_cuts, runs=3),
    **each(lambda i: (i.graph, 3), cut.spectral_cut),
    **each(lambda i: (i.graph, i.partitions[0], i.model), cut.score, cut.polish),
    **each(lambda i: (i.graph, i.groups), cut.modularity, cut.ratio_cut, cut.normalised_cut),
    **each(
        lambda i: i.shapes,
        *(cut.log_constraint_probability, cut.shift_series),
        *(cut.negative_multinomial, cut.large_scale_shortcut),
    ),
    **each(lambda i: (i.partitions,), cut.variation_of_information),
    **each(lambda i: (i.key, i.partitions, np.sum), cut.landscape),
}
TABLE = Table(
    (markov, cut), _CALLS, ALTERNATIVES, set(_CALLS) - {"simulate", "sample_perturbation"}, Inputs
)
