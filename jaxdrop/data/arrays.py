"""NumPy's `.npy` and `.npz` files. Nothing is unpickled."""

__lazy_modules__ = ["jaxdrop.data.frames", "pandas"]

import math
import zipfile
from pathlib import Path

import numpy as np
import numpy.lib.format as npy
import pandas as pd

from jaxdrop.data.columns import Request
from jaxdrop.data.dataset import MAX_ENTRIES, Dataset, check_size, make_dataset
from jaxdrop.data.frames import as_dataset, from_frame

_INPUT_NAMES = "x", "x_train", "train_x", "data", "inputs", "features", "images", "arr_0"
_OUTPUT_NAMES = "y", "y_train", "train_y", "target", "targets", "outputs", "labels", "arr_1"


def _find_array(names: list[str], candidates: tuple[str, ...], role: str) -> str:
    found = [name for name in names if name.lower() in candidates]
    if len(found) != 1:
        raise ValueError(
            f"cannot tell which of the arrays {names} holds the {role}; name them x and y"
        )
    return found[0]


def _choose_arrays(names: list[str], targets: list[str]) -> tuple[str, str]:
    if len(targets) > 1 or not set(targets) <= set(names):
        raise ValueError(f"the target must be one of the arrays {names}, not {targets}")
    output = targets[0] if targets else _find_array(names, _OUTPUT_NAMES, "outputs")
    rest = [name for name in names if name != output]
    return rest[0] if len(rest) == 1 else _find_array(rest, _INPUT_NAMES, "inputs"), output


def _check_shape(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if shape:
        check_size(shape[0], math.prod(shape[1:]) * len(dtype.names or "1"))


def _check_packed(archive: zipfile.ZipFile, name: str) -> None:
    """By its header, so that an array's size is known before it is unpacked."""
    if f"{name}.npy" in archive.namelist():
        with archive.open(f"{name}.npy") as stream:
            short = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
            shape, _, dtype = read(stream)
        _check_shape(shape, dtype)


def _as_dataset(x: np.ndarray, y: np.ndarray, source: str, request: Request) -> Dataset:
    if not (request.drop_incomplete and x.ndim and y.ndim and len(x) == len(y) > 0):
        return make_dataset(x, y, source, request.classes)
    gaps = np.zeros(len(x), bool)
    for array in x, y:
        if array.dtype.kind == "f":
            gaps |= np.isnan(array).any(axis=tuple(range(1, array.ndim)))
    return make_dataset(x[~gaps], y[~gaps], source, request.classes, int(gaps.sum()))


def read_npz(path: Path, request: Request) -> Dataset:
    """The arrays `x` and `y`, or their usual synonyms."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > 8 * MAX_ENTRIES:
            raise ValueError(f"it unpacks to over {8 * MAX_ENTRIES:,} bytes; use a subset")
        with np.load(path, allow_pickle=False) as arrays:
            given, output = _choose_arrays(arrays.files, request.targets)
            for name in given, output:
                _check_packed(archive, name)
            x, y = np.asarray(arrays[given]), np.asarray(arrays[output])
    return _as_dataset(x, y, f"{path}, target {output!r}", request)


def _read_array(path: Path) -> np.ndarray:
    """Mapped first, so that its size is known before it is read."""
    try:
        mapped = npy.open_memmap(path, mode="r")
    except ValueError as fault:
        raise ValueError(
            f"{path.name} is not a whole .npy file of numbers or text: {fault}"
        ) from fault
    _check_shape(mapped.shape, mapped.dtype)
    return np.array(mapped)


def array_files(folder: Path) -> dict[str, Path]:
    files = sorted(folder.iterdir())
    return {p.stem: p for p in files if p.suffix.lower() == ".npy" and not p.name.startswith(".")}


def _read_pair(inputs: Path, outputs: Path, request: Request) -> Dataset:
    source = f"{inputs}, target {outputs.name!r}"
    return _as_dataset(_read_array(inputs), _read_array(outputs), source, request)


def read_npy_folder(folder: Path, request: Request) -> Dataset:
    files = array_files(folder)
    names = _choose_arrays(list(files), [name.removesuffix(".npy") for name in request.targets])
    return _read_pair(files[names[0]], files[names[1]], request)


def _as_frame(array: np.ndarray) -> "pd.DataFrame":
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.names and array.ndim == 1:
        return pd.DataFrame(array)
    if array.ndim != 2:
        raise ValueError(
            f"an array of shape {array.shape} is no table; name the .npy file of its outputs as "
            "the target"
        )
    return pd.DataFrame(array, columns=range(1, array.shape[1] + 1), copy=False)


def read_npy(path: Path, request: Request) -> Dataset:
    """Inputs whose outputs are in another file, or else a table."""
    targets = request.targets
    if len(targets) == 1 and targets[0].lower().endswith(".npy"):
        beside = path.parent / targets[0]
        outputs = beside if beside.exists() else Path(targets[0])
    elif not targets and path.stem.lower() in _INPUT_NAMES:
        # The last column of `x.npy` is no target when `y.npy` lies beside it.
        files = array_files(path.parent)
        paired = any(name.lower() in _OUTPUT_NAMES for name in files)
        outputs = files[_find_array(list(files), _OUTPUT_NAMES, "outputs")] if paired else path
    else:
        outputs = path
    if outputs != path:
        if request.ignore:
            raise ValueError("only a table has columns to ignore")
        return _read_pair(path, outputs, request)
    table = _as_frame(_read_array(path))
    if not targets and path.stem.lower().partition("_")[0] == "x":
        raise ValueError("its name says that it holds inputs; give the target, a column or a file")
    return as_dataset(from_frame(table), str(path), request)
