"""The Bayesian Cut: a posterior over the splits of a graph into groups that are denser inside."""

from jaxdrop.clustering.cut.approximations import (
    large_scale_shortcut,
    negative_multinomial,
    shift_series,
)
from jaxdrop.clustering.cut.constraint import log_constraint_probability
from jaxdrop.clustering.cut.graph import Graph, as_graph
from jaxdrop.clustering.cut.images import image_graph, similarity_graph
from jaxdrop.clustering.cut.inference import Partition, partition
from jaxdrop.clustering.cut.landscapes import Landscape, landscape, perturbed_cuts
from jaxdrop.clustering.cut.model import Model
from jaxdrop.clustering.cut.polishing import polish
from jaxdrop.clustering.cut.sampler import Samples, sample
from jaxdrop.clustering.cut.scoring import score
from jaxdrop.clustering.cut.spectral import modularity, normalised_cut, ratio_cut, spectral_cut
from jaxdrop.clustering.labels import normalised_mutual_information, variation_of_information

__all__ = [
    "Graph",
    "Landscape",
    "Model",
    "Partition",
    "Samples",
    "as_graph",
    "image_graph",
    "landscape",
    "large_scale_shortcut",
    "log_constraint_probability",
    "modularity",
    "negative_multinomial",
    "normalised_cut",
    "normalised_mutual_information",
    "partition",
    "perturbed_cuts",
    "polish",
    "ratio_cut",
    "sample",
    "score",
    "shift_series",
    "similarity_graph",
    "spectral_cut",
    "variation_of_information",
]
