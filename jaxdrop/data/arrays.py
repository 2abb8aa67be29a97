"""Binary files: a folder in MNIST's IDX format, and NumPy's `.npz`."""

import gzip
import math
import zipfile
from pathlib import Path

import numpy as np

from jaxdrop.data.dataset import MAX_ENTRIES, Dataset, check_size, make_dataset

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_INPUT_NAMES = "x", "x_train", "train_x", "data", "inputs", "features", "images", "arr_0"
_OUTPUT_NAMES = "y", "y_train", "train_y", "target", "targets", "outputs", "labels", "arr_1"


def _read_idx(path: Path) -> np.ndarray:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not magic[3]:
            raise ValueError(f"{path.name} is not an IDX file")
        header = stream.read(4 * magic[3])
        if len(header) < 4 * magic[3]:
            raise ValueError(f"{path.name} is cut short in its header")
        shape, dtype = np.frombuffer(header, ">u4").tolist(), np.dtype(_IDX_TYPES[magic[2]])
        check_size(shape[0], math.prod(shape[1:]))
        size = math.prod(shape) * dtype.itemsize
        content = stream.read(size + 1)
    if len(content) != size:
        fault = "is cut short of" if len(content) < size else "is longer than"
        raise ValueError(f"{path.name} {fault} the shape {tuple(shape)} in its header")
    return np.frombuffer(content, dtype).reshape(shape)


def _find_idx(folder: Path, role: str) -> Path:
    files = [p for p in sorted(folder.iterdir()) if p.is_file() and not p.name.startswith(".")]
    found = [p for p in files if role in p.name.lower() and "idx" in p.name.lower()]
    found = [p for p in found if "train" in p.name.lower()] or found
    # An archive next to its unpacked copy is the same data.
    found = [p for p in found if p.with_suffix("") not in found or p.suffix.lower() != ".gz"]
    if len(found) != 1:
        names = ", ".join(p.name for p in found) or "none"
        raise ValueError(f"expected one IDX file named like train-{role}-idx*, but found {names}")
    return found[0]


def read_idx_folder(folder: Path, classes: bool | None) -> Dataset:
    """The folder's training images and labels, or its only ones."""
    images, labels = _find_idx(folder, "images"), _find_idx(folder, "labels")
    source = f"{folder}, {images.name}"
    return make_dataset(_read_idx(images), _read_idx(labels), source, classes)


def _find_array(names: list[str], candidates: tuple[str, ...], role: str) -> str:
    found = [name for name in names if name.lower() in candidates]
    if len(found) != 1:
        raise ValueError(
            f"cannot tell which of the arrays {names} holds the {role}; name them x and y"
        )
    return found[0]


def read_npz(path: Path, targets: list[str], classes: bool | None) -> Dataset:
    """The arrays `x` and `y`, or their usual synonyms. Pickled arrays are refused."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > 8 * MAX_ENTRIES:
            raise ValueError(f"it unpacks to over {8 * MAX_ENTRIES:,} bytes; use a subset")
    with np.load(path, allow_pickle=False) as arrays:
        names = arrays.files
        if len(targets) > 1 or not set(targets) <= set(names):
            raise ValueError(f"the target must be one of the arrays {names}, not {targets}")
        output = targets[0] if targets else _find_array(names, _OUTPUT_NAMES, "outputs")
        rest = [name for name in names if name != output]
        given = rest[0] if len(rest) == 1 else _find_array(rest, _INPUT_NAMES, "inputs")
        x, y = np.asarray(arrays[given]), np.asarray(arrays[output])
    return make_dataset(x, y, f"{path}, target {output!r}", classes)
