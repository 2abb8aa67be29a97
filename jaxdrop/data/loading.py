"""Choosing the reader for a path."""

import csv
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from jaxdrop.data.arrays import read_idx_folder, read_npz
from jaxdrop.data.dataset import MAX_FILE_BYTES, Dataset, make_dataset


def load_digits() -> Dataset:
    """scikit-learn's 1,797 images of digits, 8 x 8, with one-hot labels.

    >>> load_digits().y.shape
    (1797, 10)
    """
    from sklearn import datasets  # slow to import, and needed for nothing else

    x, y = datasets.load_digits(return_X_y=True)
    return make_dataset(x, y, "scikit-learn's digits", classes=True)


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _read(path: Path, targets: list[str], ignore: list[str], classes: bool | None) -> Dataset:
    if ignore and (path.is_dir() or path.suffix.lower() == ".npz"):
        raise ValueError("only a table has columns to ignore")
    if path.is_dir():
        if targets:
            raise ValueError("a folder of IDX files has no columns to choose a target from")
        return read_idx_folder(path, classes)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes; use a subset")
    if path.suffix.lower() == ".npz":
        return read_npz(path, targets, classes)
    from jaxdrop.data.tables import read_table  # pandas is slow to import

    return read_table(path, targets, ignore, classes)


def load(
    path: str | os.PathLike[str],
    *,
    target: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    classes: bool | None = None,
) -> Dataset:
    """Read a folder of IDX files, a `.npz` file or a text table. Any fault is a `ValueError`.

    Args:
        target: the output columns of a table, or the output array of a `.npz` file.
        ignore: columns of a table to leave out, such as names or identifiers.
        classes: whether the target holds class labels. By default its values decide.
    """
    try:
        return _read(Path(path), _names(target), _names(ignore), classes)
    except UnicodeDecodeError as fault:
        raise ValueError(
            f"{path}: not UTF-8 text; give a table saved as CSV UTF-8, a .npz file "
            "or a folder of IDX files"
        ) from fault
    except (OSError, EOFError, ValueError, csv.Error, zipfile.BadZipFile, zlib.error) as fault:
        raise ValueError(f"{path}: {getattr(fault, 'strerror', None) or fault}") from fault
