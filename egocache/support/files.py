"""Writes that survive a crash whole or not at all."""

import csv
import io
import json
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

# Apostrophes that were there count too, so that adding one can always be undone.
_FORMULA = re.compile(r"['\s]*[=+\-@]")


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, document: object) -> None:
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], encoding: str = "utf-8") -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe, which keeps it text."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in chain([header], rows):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.getvalue().encode(encoding))


def unguarded(cell: str) -> str:
    """The text that `write_csv` was given for this cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
