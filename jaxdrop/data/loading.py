"""Choosing the reader for a path."""

__lazy_modules__ = ["jaxdrop.data.tables", "sklearn"]

import os
from collections.abc import Sequence
from pathlib import Path

from sklearn import datasets

from jaxdrop.data import arrays, cifar, idx
from jaxdrop.data.dataset import MAX_FILE_BYTES, Dataset, make_dataset
from jaxdrop.data.faults import check_bytes, naming
from jaxdrop.data.tables import read_table

_FORMATS = {".npy": "npy", ".npz": "npz", ".bin": "cifar"}


def load_digits() -> Dataset:
    """scikit-learn's 1,797 images of digits, 8 x 8, with one-hot labels.

    >>> load_digits().y.shape
    (1797, 10)
    """

    x, y = datasets.load_digits(return_X_y=True)
    return make_dataset(x, y, "scikit-learn's digits", classes=True)


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _format(path: Path) -> str:
    if path.is_dir():
        names = [file.name.lower() for file in path.iterdir()]
        if "data_batch_1" in names or {"train", "meta"} <= set(names):
            raise ValueError("this is CIFAR's pickled version, which is unsafe; use its binary one")
        if cifar.training_files(path):
            return "cifar"
        only_arrays = arrays.array_files(path) and not any("idx" in name for name in names)
        return "npy folder" if only_arrays else "idx"
    check_bytes(path, MAX_FILE_BYTES)
    return "idx" if idx.is_idx(path) else _FORMATS.get(path.suffix.lower(), "table")


def _read(
    path: Path, targets: list[str], ignore: list[str], classes: bool | None, grey: bool
) -> Dataset:
    format = _format(path)
    if ignore and format not in ("table", "npy"):
        raise ValueError("only a table has columns to ignore")
    if grey and format != "cifar":
        raise ValueError("only CIFAR's images can be read in grey")
    if targets and format == "idx":
        raise ValueError("IDX files have no columns to choose a target from")
    match format:
        case "idx":
            return idx.read_idx(path, classes)
        case "cifar":
            files = cifar.training_files(path) if path.is_dir() else [path]
            return cifar.read_cifar(files, targets, classes, grey)
        case "npy folder":
            return arrays.read_npy_folder(path, targets, classes)
        case "npy":
            return arrays.read_npy(path, targets, ignore, classes)
        case "npz":
            return arrays.read_npz(path, targets, classes)

    return read_table(path, targets, ignore, classes)


def load(
    path: str | os.PathLike[str],
    *,
    target: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    classes: bool | None = None,
    grey: bool = False,
) -> Dataset:
    """Read a text table, or NumPy, IDX or CIFAR files. Any fault is a `ValueError`.

    Args:
        target: a table's output columns, the array or `.npy` file of outputs, or CIFAR's labels.
        ignore: columns of a table to leave out, such as names or identifiers.
        classes: whether the target holds class labels. By default its values decide.
        grey: read CIFAR's images in grey, as 1,024 inputs.
    """
    with naming(path, "give a table saved as CSV UTF-8, or unpacked NumPy, IDX or CIFAR files"):
        return _read(Path(path), _names(target), _names(ignore), classes, grey)
