"""Every fault in reading a user's file, as one `ValueError` that names the file."""

import contextlib
import csv
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

MAX_TEXT_BYTES = 2**28


@contextlib.contextmanager
def naming(path: str | os.PathLike[str], if_not_text: str = "save it as UTF-8") -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as fault:
        raise ValueError(f"{path}: not UTF-8 text; {if_not_text}") from fault
    except (OSError, EOFError, ValueError, csv.Error, zipfile.BadZipFile, zlib.error) as fault:
        raise ValueError(f"{path}: {getattr(fault, 'strerror', None) or fault}") from fault


def check_bytes(path: Path, most: int) -> None:
    if path.stat().st_size > most:
        raise ValueError(f"it is over the limit of {most:,} bytes; use a subset")


def read_text(path: str | os.PathLike[str]) -> str:
    check_bytes(Path(path), MAX_TEXT_BYTES)
    return Path(path).read_text(encoding="utf-8-sig")
