"""A sweep on disk: `results.csv`, and `sweep.json` with what produced it."""

import contextlib
import dataclasses
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffrax
import filelock
import jax
import numpy as np
import pandas as pd

import jaxdrop
from jaxdrop.rates.runs import Model, Run, run_of, setting_names
from jaxdrop.sweeps.grid import Grid

FORMAT_VERSION = 1
RESULTS, RECORD = "results.csv", "sweep.json"
_LOCK = ".sweep.lock"
FIGURES = {
    along: f"rate_against_{along}.png" for along in ("width", "keep_prob", "depth", "weight_decay")
}
_SHOWN_VALUES = 6
Row = dict[str, Any]
_PARSERS: dict[str, Any] = (
    dict.fromkeys(("width", "seed", "depth", "descent_steps"), int)
    | dict.fromkeys(("filter", "start", "inputs", "status", "part"), str)
    | dict.fromkeys(
        ("keep_prob", "std", "weight_decay", "explicit", "eigenvalue", "simulated"), float
    )
    | dict.fromkeys(("simulated_error", "difference", "window_fit", "descent"), float)
    | dict.fromkeys(("rescale", "bias", "agrees"), lambda text: str(text).lower() == "true")
)
# The settings that a folder may leave out.
_MODEL = Model()
_SHALLOW = {
    "inputs": _MODEL.inputs,
    "bias": _MODEL.bias,
    "weight_decays": [_MODEL.weight_decay],
    "depths": [_MODEL.depth],
}


def in_own_units(columns: np.ndarray) -> np.ndarray:
    """Second moments from their factor, as a matrix in which every column counts alike."""
    sizes = np.linalg.norm(columns, axis=0)
    sizes = np.where(sizes == 0, 1, sizes)
    return np.vstack([(columns / sizes).T @ (columns / sizes), np.log(sizes)])


def _fingerprint(target: np.ndarray) -> dict[str, Any]:
    """Numbers, not a hash: another machine whitens the same data to other last digits."""
    probe = np.cos(np.arange(target.size) ** 2.0 % 1009)
    return {
        "shape": list(target.shape),
        "dtype": str(target.dtype),
        "singular_values": np.linalg.svd(target, compute_uv=False).tolist(),
        "probe": float(probe @ target.ravel()),
    }


def _same_target(stored: dict[str, Any], given: dict[str, Any]) -> bool:
    if any(stored[name] != given[name] for name in ("shape", "dtype")):
        return False
    old, new = (np.append(each["singular_values"], each["probe"]) for each in (stored, given))
    return bool(np.abs(old - new).max() <= np.finfo(given["dtype"]).eps ** 0.5 * new[0])


def describe(grid: Grid, target: np.ndarray, data: str | None) -> dict[str, Any]:
    """The contents of `sweep.json`."""
    versions = {package.__name__: package.__version__ for package in (jaxdrop, jax, diffrax)}
    environment = versions | {
        "python": platform.python_version(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
    }
    return {
        "format_version": FORMAT_VERSION,
        "settings": dataclasses.asdict(grid),
        "data": data,
        "target": _fingerprint(target),
        "environments": [environment],
    }


def as_table(rows: list[Row], columns: list[str], record: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=columns).sort_values(
        setting_names(columns), ignore_index=True
    )
    if "part" in table:
        table["part"] = table["part"].fillna("none").astype(str)
    table.attrs.update(record.items())
    return table


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        version, _, _ = (record[name] for name in ("format_version", "settings", "target"))
    except (ValueError, KeyError, TypeError) as fault:
        raise ValueError(f"{folder / RECORD} is not the record of a jaxdrop sweep") from fault
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this jaxdrop reads {FORMAT_VERSION}; "
            "upgrade it"
        )
    return record


def load_sweep(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """The rows that a sweep has finished. `.attrs` has its settings, versions and devices."""
    record, path = _read_record(Path(folder)), Path(folder) / RESULTS
    try:
        table = pd.read_csv(path, dtype=str)
        if missing := [name for name in (*Run._fields, "status") if name not in table]:
            raise ValueError(f"it has no column {missing[0]!r}")
        # Python reads back the very floats that it wrote; pandas' own parser may not.
        for name in table.columns.intersection(list(_PARSERS)):
            table[name] = table[name].map(_PARSERS[name])
    except ValueError as fault:
        raise ValueError(f"{path} is not as the sweep wrote it: {fault}") from fault
    table.attrs.update(record.items())
    return table


def replace_file(path: Path, content: bytes) -> None:
    """A kill or a full disk leaves the old file or the new one, never a part."""
    # One name, so that the next write replaces what a kill left.
    temporary = path.with_name(f".{path.name}.partial")
    try:
        with temporary.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    except OSError as fault:
        raise OSError(fault.errno, fault.strerror, str(path)) from fault
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system holds the lock for this process, so a kill releases it."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # a finished sweep can still be read from here
        yield
        return
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"another sweep is running in {folder}; wait for it, or choose another folder"
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot delete an open file
            (folder / _LOCK).unlink()
        lock.release()


def save(folder: Path, table: pd.DataFrame) -> None:
    replace_file(folder / RESULTS, table.to_csv(index=False).encode())


def _finished_rows(folder: Path, grid: Grid) -> list[Row]:
    if not (folder / RESULTS).exists():
        return []
    table = load_sweep(folder)
    rows = [{str(name): value for name, value in row.items()} for row in table.to_dict("records")]
    if list(table) != grid.columns() or len(set(map(run_of, rows)) & set(grid.runs())) != len(rows):
        raise ValueError(
            f"{folder / RESULTS} has rows or columns that this sweep did not write; "
            "move it away to start again"
        )
    return rows


def _brief(setting: Any) -> str:
    if isinstance(setting, list) and len(setting) > _SHOWN_VALUES:
        return f"{len(setting):,} values from {setting[0]} to {setting[-1]}"
    return str(setting)


def open_folder(folder: Path, grid: Grid, record: dict[str, Any]) -> tuple[list[Row], Any]:
    """Claim a locked folder, or check that it holds this sweep. Returns its rows and its record."""
    if not (folder / RECORD).exists():
        if taken := [name for name in (RESULTS, *FIGURES.values()) if (folder / name).exists()]:
            raise ValueError(f"{folder} has a {taken[0]} that is no sweep's; choose another folder")
        replace_file(folder / RECORD, json.dumps(record, indent=2).encode())
        return [], record
    stored, settings = _read_record(folder), record["settings"]
    theirs = _SHALLOW | stored["settings"]
    differences = [
        f"its {name}: {_brief(theirs.get(name))}"
        for name in settings
        if theirs.get(name) != settings[name]
    ]
    differences += [] if _same_target(stored["target"], record["target"]) else ["other data"]
    if differences:
        raise ValueError(
            f"{folder} holds a different sweep ({'; '.join(differences)}); choose another folder"
        )
    rows, (environment,) = _finished_rows(folder, grid), record["environments"]
    if len(rows) < len(grid.runs()) and environment not in stored["environments"]:
        stored["environments"].append(environment)
        replace_file(folder / RECORD, json.dumps(stored, indent=2).encode())
    return rows, stored
