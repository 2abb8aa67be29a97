"""Choosing the reader for a path."""

__lazy_modules__ = [
    "jaxdrop.data.formats",
    "jaxdrop.data.frames",
    "jaxdrop.data.tables",
    "pandas",
    "sklearn",
]

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from sklearn import datasets

from jaxdrop.data import arrays, cifar, idx
from jaxdrop.data.columns import Request
from jaxdrop.data.dataset import Dataset, make_dataset
from jaxdrop.data.files import MAX_FILE_BYTES, File, check_bytes, naming
from jaxdrop.data.formats import read_excel, read_parquet
from jaxdrop.data.frames import as_dataset, from_frame
from jaxdrop.data.tables import read_text_table

_FORMATS = {".npy": "npy", ".npz": "npz", ".bin": "cifar"}
_ONLY_CIFAR = "only CIFAR's images can be read in grey"


def load_digits() -> Dataset:
    """scikit-learn's 1,797 images of digits, 8 x 8, with one-hot labels.

    >>> load_digits().y.shape
    (1797, 10)
    """

    x, y = datasets.load_digits(return_X_y=True)
    return make_dataset(x, y, "scikit-learn's digits", classes=True)


def _names(names: str | int | Sequence[str | int]) -> list[str]:
    return list(map(str, [names] if isinstance(names, str | int) else names))


def _format(path: Path) -> str:
    if path.is_dir():
        names = [file.name.lower() for file in path.iterdir()]
        if "data_batch_1" in names or {"train", "meta"} <= set(names):
            raise ValueError("this is CIFAR's pickled version, which is unsafe; use its binary one")
        if cifar.training_files(path):
            return "cifar"
        only_arrays = arrays.array_files(path) and not any("idx" in name for name in names)
        return "npy folder" if only_arrays else "idx"
    check_bytes(path.stat().st_size, MAX_FILE_BYTES)
    return "idx" if idx.is_idx(path) else _FORMATS.get(path.suffix.lower(), "table")


def _read_table(path: Path, request: Request) -> Dataset:
    file, source = File(path, MAX_FILE_BYTES), str(path)
    if file.suffix in (".xlsx", ".xlsm"):
        sheet, table = read_excel(file, request)
        return as_dataset(table, f"{source}, sheet {sheet!r}", request)
    if file.suffix in (".parquet", ".pq"):
        return as_dataset(read_parquet(file), source, request)
    return read_text_table(file, request)


def _read(path: Path, request: Request, grey: bool) -> Dataset:
    format = _format(path)
    if request.ignore and format not in ("table", "npy"):
        raise ValueError("only a table has columns to ignore")
    if grey and format != "cifar":
        raise ValueError(_ONLY_CIFAR)
    if request.targets and format == "idx":
        raise ValueError("IDX files have no columns to choose a target from")
    match format:
        case "idx":
            return idx.read_idx(path, request.classes)
        case "cifar":
            files = cifar.training_files(path) if path.is_dir() else [path]
            return cifar.read_cifar(files, request.targets, request.classes, grey)
        case "npy folder":
            return arrays.read_npy_folder(path, request)
        case "npy":
            return arrays.read_npy(path, request)
        case "npz":
            return arrays.read_npz(path, request)
    return _read_table(path, request)


def load(
    path: "str | os.PathLike[str] | pd.DataFrame",
    *,
    target: str | int | Sequence[str | int] = (),
    ignore: str | int | Sequence[str | int] = (),
    classes: bool | None = None,
    drop_incomplete: bool = False,
    header: bool | None = None,
    grey: bool = False,
) -> Dataset:
    """Read a table, or NumPy, IDX or CIFAR files. Any fault is a `ValueError`.

    A table is a pandas DataFrame, or a file of text, LIBSVM, ARFF, Excel or Parquet. Its text
    columns become one-hot.

    Args:
        target: a table's output columns, the array or `.npy` file of outputs, or CIFAR's labels.
        ignore: columns of a table to leave out, such as names or identifiers.
        classes: whether the target holds class labels. By default its values decide.
        drop_incomplete: leave out the rows that have a gap, which are otherwise refused.
        header: whether a text table or a sheet has a row of names. By default its cells decide.
        grey: read CIFAR's images in grey, as 1,024 inputs.

    >>> import pandas as pd
    >>> plots = pd.DataFrame({"soil": ["clay", "sand", "clay", None], "y": [2.4, 1.1, 2.9, 3.0]})
    >>> load(plots, drop_incomplete=True).source
    "DataFrame, target 'y'; one-hot: 'soil'; 1 incomplete row dropped"
    """
    request = Request(_names(target), _names(ignore), classes, drop_incomplete, header)
    if isinstance(path, str | os.PathLike):
        with naming(path, "give a table saved as CSV UTF-8, or name the file by its format"):
            return _read(Path(path), request, grey)
    if not isinstance(path, pd.DataFrame):
        raise ValueError(f"give a path or a pandas DataFrame, not a {type(path).__name__}")
    if grey:
        raise ValueError(_ONLY_CIFAR)
    return as_dataset(from_frame(path), "DataFrame", request)
