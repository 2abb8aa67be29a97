"""MNIST's IDX format, plain or gzipped."""

import dataclasses
import gzip
import math
import re
from pathlib import Path

import numpy as np

from jaxdrop.data.dataset import Dataset, check_size, make_dataset

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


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


def is_idx(path: Path) -> bool:
    return re.search(r"idx\d-\w+(\.gz)?$", path.name, re.IGNORECASE) is not None


def _labels_of(images: Path) -> Path:
    prefix, found, _ = images.name.lower().partition("images")
    beside = [
        p for p in sorted(images.parent.iterdir()) if p.name.lower().startswith(f"{prefix}labels")
    ]
    if not (found and beside):
        raise ValueError(
            "give an IDX file of images, with its labels beside it under the same name"
        )
    return beside[0]


def read_idx(path: Path, classes: bool | None) -> Dataset:
    """A file of images with its labels, or a folder's training images, or its only ones."""
    images = _find_idx(path, "images") if path.is_dir() else path
    labels = _find_idx(path, "labels") if path.is_dir() else _labels_of(path)
    source = f"{images.parent}, {images.name}"
    pixels = _read_idx(images)
    found = make_dataset(pixels, _read_idx(labels), source, classes)
    return dataclasses.replace(found, full_scale=255 if pixels.dtype == np.uint8 else 1)
