"""Clustering in structured networks: `markov` for sequences, and `cut` for graphs."""

from jaxdrop.clustering import cut, markov

__all__ = ["cut", "markov"]
