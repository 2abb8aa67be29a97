"""Opening a user's file within the size limits, and naming it in every fault."""

import codecs
import contextlib
import csv
import gzip
import importlib.util
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 2**31
MAX_TEXT_BYTES = 2**28
BLOCK = 2**20


@contextlib.contextmanager
def naming(name: str | os.PathLike[str], if_not_text: str = "save it as UTF-8") -> Iterator[None]:
    """Every fault of reading, as one `ValueError`."""
    try:
        yield
    except UnicodeDecodeError as fault:
        raise ValueError(f"{name}: not UTF-8 text; {if_not_text}") from fault
    except (OSError, EOFError, ValueError, csv.Error, zipfile.BadZipFile, zlib.error) as fault:
        raise ValueError(f"{name}: {getattr(fault, 'strerror', None) or fault}") from fault


def check_bytes(size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"it is over the limit of {most:,} bytes, unpacked; use a subset")


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ValueError(f"this format needs an optional reader: pip install 'jaxdrop[{extra}]'")


class File:
    """A file that can be read more than once, unpacked if its name ends in `.gz`."""

    def __init__(self, path: str | os.PathLike[str], most: int) -> None:
        self.path, self.most = Path(path), most
        self.packed = self.path.suffix.lower() == ".gz"
        self.suffix = (Path(self.path.stem) if self.packed else self.path).suffix.lower()
        check_bytes(self.path.stat().st_size, most)
        self._piped = None
        if not self.path.is_file():
            with self.path.open("rb") as pipe:
                self._piped = pipe.read(most + 1)

    def direct_path(self, skipped: int, separator: str) -> Path | None:
        """A path that pandas can read on all cores, if it would skip these first lines as we do."""
        if self._piped is not None or self.packed:
            return None
        with self.open() as stream:
            head = stream.read(BLOCK // 16).removeprefix(codecs.BOM_UTF8)
        above = head.split(b"\n")[:-1][:skipped]
        cells = [x for line in above for x in line.rstrip(b"\r").split(separator.encode())]
        # It joins lines at a quotation mark that opens a cell, and miscounts at a lone CR.
        plain = all(re.fullmatch(rb'[^"]*|"[^"]*"', cell) for cell in cells)
        plain &= not (re.search(rb"\r[^\n]", head) or head.startswith(codecs.BOM_UTF8))
        return self.path.absolute() if plain and len(above) == skipped else None

    def open(self) -> Any:
        if self._piped is not None:
            stream = io.BytesIO(self._piped)
            return gzip.open(stream) if self.packed else stream
        return gzip.open(self.path) if self.packed else self.path.open("rb")

    def open_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.open(), encoding="utf-8-sig")

    def blocks(self) -> Iterator[bytes]:
        """The unpacked bytes, up to the limit, in constant memory."""
        size = 0
        with self.open() as stream:
            while block := stream.read(BLOCK):
                check_bytes(size := size + len(block), self.most)
                yield block

    def head(self, characters: int) -> str:
        with self.open_text() as text:
            return text.read(characters)

    def text(self) -> str:
        if self.packed or self._piped is not None:
            sum(1 for _ in self.blocks())  # so that the limit holds before memory is spent
        return self.head(-1)
