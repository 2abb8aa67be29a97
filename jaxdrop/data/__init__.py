"""Users' files and the built-in data set, as samples for `whiten`, symbols or a graph."""

from jaxdrop.data.dataset import Dataset
from jaxdrop.data.graphs import load_graph
from jaxdrop.data.loading import load, load_digits
from jaxdrop.data.symbols import load_symbols

__all__ = ["Dataset", "load", "load_digits", "load_graph", "load_symbols"]
