"""CIFAR's binary format: a record is one label (two in CIFAR-100) and three planes of 32 x 32."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from jaxdrop.data.dataset import Dataset, check_size, make_dataset

_PIXELS = 3 * 32 * 32
# For each number of labels in a record, their names and how many classes each has.
_LABELS = {1: {"label": 10}, 2: {"coarse": 20, "fine": 100}}
_LUMA = np.array([0.299, 0.587, 0.114])


def training_files(folder: Path) -> list[Path]:
    pattern = re.compile(r"(data_batch_\d+|train)\.bin", re.IGNORECASE)
    return [path for path in sorted(folder.iterdir()) if pattern.fullmatch(path.name)]


def _records(path: Path) -> np.ndarray:
    content = np.fromfile(path, np.uint8)
    for count, labels in _LABELS.items():
        if content.size and content.size % (_PIXELS + count) == 0:
            records = content.reshape(-1, _PIXELS + count)
            if (records[:, :count] < list(labels.values())).all():
                return records
    raise ValueError(
        f"{path.name} is not in CIFAR's binary format, or is cut short: it must be whole records "
        f"of {_PIXELS + 1} or {_PIXELS + 2} bytes that start with their labels"
    )


def read_cifar(files: list[Path], targets: list[str], classes: bool | None, grey: bool) -> Dataset:
    check_size(sum(path.stat().st_size for path in files) // _PIXELS, _PIXELS)
    parts = [_records(path) for path in files]
    if len({part.shape[1] for part in parts}) > 1:
        raise ValueError("it has files of both CIFAR-10 and CIFAR-100")
    records = np.concatenate(parts)
    names = list(_LABELS[records.shape[1] - _PIXELS])
    chosen = [name.lower() for name in targets] or names[-1:]
    if len(chosen) > 1 or chosen[0] not in names:
        raise ValueError(f"the target must be one of {names}, not {targets}")
    images = records[:, -_PIXELS:]
    if grey:
        images = np.einsum("c,ncp->np", _LUMA, images.reshape(len(images), 3, -1))
    source = f"{files[0]}{f' and {len(files) - 1} more' * (len(files) > 1)}, target {chosen[0]!r}"
    labels = records[:, names.index(chosen[0])]
    found = make_dataset(images, labels, source + ", grey" * grey, classes is not False)
    return dataclasses.replace(found, full_scale=255)
