"""Block Markov chains: sequences whose next symbol depends on the last one's cluster alone."""

from jaxdrop.clustering.labels import misclassification
from jaxdrop.clustering.markov.chain import BlockChain, block_chain
from jaxdrop.clustering.markov.counts import count_transitions, trim
from jaxdrop.clustering.markov.estimation import estimators, fit_chain
from jaxdrop.clustering.markov.experiments import (
    OrderErrors,
    clustering_errors,
    estimation_errors,
    order_errors,
    scaled_norms,
)
from jaxdrop.clustering.markov.mixing import (
    distance_to_stationarity,
    mixing_time,
    pseudo_spectral_gap,
)
from jaxdrop.clustering.markov.order import OrderSelection, order_penalty, select_order
from jaxdrop.clustering.markov.perturbations import perturb, sample_perturbation
from jaxdrop.clustering.markov.recovery import Improvement, improve, spectral_labels
from jaxdrop.clustering.markov.simulation import simulate
from jaxdrop.clustering.markov.spectra import (
    FitSpectra,
    count_singular_values,
    fit_spectra,
    spectral_error,
    transition_singular_values,
)
from jaxdrop.clustering.markov.symbols import Clustering, cluster

__all__ = [
    "BlockChain",
    "Clustering",
    "FitSpectra",
    "Improvement",
    "OrderErrors",
    "OrderSelection",
    "block_chain",
    "cluster",
    "clustering_errors",
    "count_singular_values",
    "count_transitions",
    "distance_to_stationarity",
    "estimation_errors",
    "estimators",
    "fit_chain",
    "fit_spectra",
    "improve",
    "misclassification",
    "mixing_time",
    "order_errors",
    "order_penalty",
    "perturb",
    "pseudo_spectral_gap",
    "sample_perturbation",
    "scaled_norms",
    "select_order",
    "simulate",
    "spectral_error",
    "spectral_labels",
    "transition_singular_values",
    "trim",
]
