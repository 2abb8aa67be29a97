"""Users' files and the built-in data set, as inputs and outputs ready for `whiten`."""

from jaxdrop.data.dataset import Dataset
from jaxdrop.data.loading import load, load_digits

__all__ = ["Dataset", "load", "load_digits"]
