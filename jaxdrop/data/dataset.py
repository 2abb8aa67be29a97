"""Samples as two matrices, and the rule that tells class labels from numeric outputs."""

import dataclasses
import unicodedata

import numpy as np
from jaxtyping import Float

MAX_ENTRIES = 2**29
MAX_COLUMNS = 2**14
# Whole numbers with this few values are labels even if some are skipped.
FEW_CLASSES = 20
DROP_OPTION = "--drop-incomplete (in Python, drop_incomplete=True)"


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Samples are rows.

    Attributes:
        x: the inputs.
        y: the outputs; one-hot if `classes`.
        source: where they came from, and which part of it gave `y`.
        classes: whether the outputs were read as class labels.
        full_scale: the value of a white pixel, for a format of images in bytes; or else 1.
        one_hot: the text columns among the inputs. Each became a column for each of its values,
            in its place and in sorted order.
        dropped: how many incomplete rows were left out.
    """

    x: Float[np.ndarray, "samples inputs"]
    y: Float[np.ndarray, "samples outputs"]
    source: str
    classes: bool
    full_scale: int = 1
    one_hot: tuple[str, ...] = ()
    dropped: int = 0


def check_size(samples: int, columns: int) -> None:
    """Refuse a matrix that is too large to whiten, before it is allocated."""
    if columns > MAX_COLUMNS or samples * columns > MAX_ENTRIES:
        raise ValueError(
            f"{samples:,} samples of {columns:,} columns are past the limits of "
            f"{MAX_COLUMNS:,} columns and {MAX_ENTRIES:,} numbers; use a subset"
        )


def _look_like_labels(y: np.ndarray) -> bool:
    if y.ndim != 1:
        return False
    if y.dtype.kind not in "iuf":
        return True
    if y.dtype.kind == "f" and (y != y.round()).any():
        return False
    values = np.unique(y).astype(float)
    counted = values[0] in (0, 1) and bool(np.all(np.diff(values) == 1))
    repeated = 2 * len(values) <= len(y)
    return repeated and (counted or len(values) <= FEW_CLASSES)


def _numbers(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"the {name} must be real numbers, not {array.dtype}")
    check_size(len(array), array[0].size)
    matrix = array.reshape(len(array), -1).astype(float, copy=False)
    if not (finite := np.isfinite(matrix)).all():
        sample, column = np.argwhere(~finite)[0]
        raise ValueError(
            f"the {name} have a NaN or infinity in sample {sample}, column {column}"
            + f"; to drop such samples, use {DROP_OPTION}" * bool(np.isnan(matrix[sample, column]))
        )
    return matrix


def make_dataset(
    x: np.ndarray, y: np.ndarray, source: str, classes: bool | None, dropped: int = 0
) -> Dataset:
    """Flatten each sample, and make `y` one-hot if it holds labels. `None` judges by its values."""
    if x.ndim == 0 or y.ndim == 0 or x.size == 0 or y.size == 0:
        raise ValueError(f"there are no samples: the shapes are {x.shape} and {y.shape}")
    if len(x) != len(y):
        raise ValueError(f"there are {len(x):,} input samples but {len(y):,} output samples")
    source += f"; {dropped:,} incomplete row{'s' * (dropped > 1)} dropped" * (dropped > 0)
    x = _numbers("inputs", x)
    y = y.ravel() if y.size == len(y) else y
    numeric = _numbers("outputs", y) if y.dtype.kind in "biuf" or classes is False else y
    if not (_look_like_labels(y) if classes is None else classes):
        return Dataset(x, _numbers("outputs", numeric), source, classes=False, dropped=dropped)
    if y.ndim != 1:
        raise ValueError(f"class labels must be one column, but the outputs have shape {y.shape}")
    names, labels = np.unique(y, return_inverse=True)
    if y.dtype.kind == "U":
        forms = [unicodedata.normalize("NFKC", name) for name in names]
        names, merged = np.unique(forms, return_inverse=True)
        labels = merged[labels]
    if len(names) == len(y) > 1:
        raise ValueError("every sample has a different class label; choose another target")
    check_size(len(y), len(names))
    one_hot = (labels[:, None] == np.arange(len(names))).astype(float)
    return Dataset(x, one_hot, source, classes=True, dropped=dropped)
