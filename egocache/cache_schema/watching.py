"""Noticing that the annotation files behind a catalog have changed since they were ingested."""

from pathlib import Path
from typing import NamedTuple


class FilePattern(NamedTuple):
    """The files in a folder whose names match a shell pattern, in any letter case."""

    folder: Path
    name: str
