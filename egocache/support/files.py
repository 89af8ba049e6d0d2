"""Writes that survive a crash whole or not at all."""

import csv
import io
import json
import os
import re
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

# Apostrophes that were there count too, so that adding one can always be undone.
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_MACHINE = f"{zlib.crc32(os.uname().nodename.encode()):08x}"
_PARTIAL = re.compile(r"\.[0-9a-f]{32}(\.(?P<machine>[0-9a-f]{8})\.(?P<process>\d{1,9}))?\.partial")
_DAY_S = 24 * 3600


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to. If all goes well, that file then takes the place of `path` in one step."""
    partial = path.absolute().with_name(f".{uuid.uuid4().hex}.{_MACHINE}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Remove what killed processes left of `replacing`. Another machine's files get a day to be finished."""
    import psutil

    for path in folder.glob(".*.partial"):
        if name := _PARTIAL.fullmatch(path.name):
            with suppress(OSError):  # another process was first, or the file is another user's
                is_orphan = name["machine"] == _MACHINE and not psutil.pid_exists(int(name["process"]))
                if is_orphan or time.time() - path.stat().st_mtime > _DAY_S:
                    path.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, document: object) -> None:
    write_atomically(path, json_bytes(document))


def json_bytes(document: object) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], encoding: str = "utf-8") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, csv_bytes(header, rows, encoding))


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]], encoding: str = "utf-8") -> bytes:
    """Text that a spreadsheet would take for a formula gets an apostrophe, which keeps it text."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in chain([header], rows):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row)
    return text.getvalue().encode(encoding)


def unguarded(cell: str) -> str:
    """The text that `csv_bytes` was given for this cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
