"""Images as graphs."""

from typing import Any

import numpy as np
import scipy.sparse

from jaxdrop.clustering.cut.graph import Graph, as_graph
from jaxdrop.numerics.checks import as_count, as_scalar

_LINKS_AT_FULL_SIMILARITY = 100


def similarity_graph(similarities: Any) -> Graph:
    """`floor(100 S)` links for a symmetric matrix `S` in [0, 1], with its diagonal set to one.

    >>> similarity_graph([[0, 0.295], [0.295, 0]]).adjacency.toarray()
    array([[100.,  29.],
           [ 29., 100.]])
    """
    shape = np.shape(similarities)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"similarities must be a square matrix, but its shape is {shape}")
    matrix = scipy.sparse.csr_array(similarities, dtype=float)
    if not ((matrix.data >= 0) & (matrix.data <= 1 + 1e-9)).all():
        raise ValueError("similarities must lie in [0, 1]")
    matrix = matrix + scipy.sparse.diags_array(1 - matrix.diagonal())
    return as_graph((_LINKS_AT_FULL_SIMILARITY * (1 + 1e-9) * matrix).floor())  # 100 * 0.29 < 29


def image_graph(
    image: Any, *, superpixels: int = 400, scale: int | float = 0.0625
) -> tuple[Graph, np.ndarray]:
    """The graph of an image's superpixels, and each pixel's node. It needs `jaxdrop[images]`.

    Superpixels that touch have the similarity `exp(-(distance / scale)^2)`, by the distance of
    their mean RGB colours in [0, 1]. `image` is grey, RGB or RGBA, in integers or in [0, 1].

    >>> graph, nodes = image_graph(jnp.zeros((20, 20)), superpixels=4)
    >>> graph.size, nodes.shape
    (4, (20, 20))
    """
    from skimage import color, segmentation, util

    pixels = util.img_as_float(np.asarray(image))
    if pixels.shape[2:] not in ((), (3,), (4,)) or pixels.ndim < 2:
        raise ValueError(f"an image must be grey, RGB or RGBA, but its shape is {pixels.shape}")
    # Signed integers are divided by their type's range, which leaves 0 to 255 next to black.
    if not (pixels.min() >= 0 and pixels.max() <= 1) or 0 < pixels.max() < 1e-9:
        raise ValueError("an image must hold unsigned integers, or floats in [0, 1]")
    pixels = color.gray2rgb(pixels) if pixels.ndim == 2 else pixels
    pixels = color.rgba2rgb(pixels) if pixels.shape[2] == 4 else pixels
    nodes = segmentation.slic(pixels, as_count("superpixels", superpixels), start_label=0)
    areas = np.bincount(flat := nodes.ravel())
    means = np.transpose([np.bincount(flat, one) / areas for one in pixels.reshape(-1, 3).T])
    shifts = np.s_[1:, :], np.s_[:, 1:], np.s_[1:, 1:], np.s_[1:, :-1]
    backs = np.s_[:-1, :], np.s_[:, :-1], np.s_[:-1, :-1], np.s_[:-1, 1:]
    here, there = (np.concatenate([nodes[s].ravel() for s in side]) for side in (shifts, backs))
    touching = scipy.sparse.csr_array((here != there, (here, there)), (len(areas),) * 2)
    pairs = (touching + touching.T).nonzero()
    distances = np.linalg.norm(means[pairs[0]] - means[pairs[1]], axis=1)
    similarities = np.exp(-((distances / as_scalar("scale", scale)) ** 2))
    return similarity_graph(scipy.sparse.csr_array((similarities, pairs), touching.shape)), nodes
