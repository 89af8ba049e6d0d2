"""Noticing that the annotation files behind a catalog have changed since they were ingested.

A check costs one `stat` for each file. Only a file whose size or times differ is read, so touching one is no change.
"""

import math
import os
import re
import time
from bisect import bisect_left
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from egocache.support.digests import remembered_digest, stamp_of
from egocache.support.errors import InputError
from egocache.support.settings import command

Listings = dict[str, list[str]]  # the names in each folder, kept between calls as many videos can share a folder


class FilePattern(NamedTuple):
    """The files in a folder whose names match a shell pattern, in any letter case."""

    folder: Path
    name: str


@dataclass(frozen=True)
class ChangedFile:
    path: str
    change: Literal["changed", "appeared", "gone"]
    dataset: str  # the path to ingest

    def describe(self) -> str:
        return f"{self.path} has {self.change}"


def ingest_command(changes: Iterable[ChangedFile], cache: str | Path) -> str:
    """The command that takes these changes in."""
    return command("ingest", *dict.fromkeys(change.dataset for change in changes), "--cache", cache)


class WatchedFiles(msgspec.Struct, frozen=True):
    """One dataset's annotation files, as they were when it was ingested."""

    dataset: str  # the path to ingest
    paths: list[str]  # files or folders, present or not
    patterns: list[tuple[str, str]]  # as in `FilePattern`
    found: dict[str, tuple[str, str]]  # the stamp and digest of each that was present

    @classmethod
    def of(
        cls,
        dataset: Path,
        watched: Collection[Path | FilePattern],
        read_since_ns: float = math.inf,
        listings: Listings | None = None,
    ) -> Self:
        """Refuses a file that was saved since `read_since_ns`, as its earlier content may be what was read."""
        paths = {str(item.absolute()) for item in watched if isinstance(item, Path)}
        patterns = {(str(item.folder.absolute()), item.name) for item in watched if isinstance(item, FilePattern)}
        record = cls(str(dataset), sorted(paths), sorted(patterns), {})
        for path in map(Path, record._present(listings)):
            with suppress(OSError):
                record.found[str(path)] = stamp_of(path), remembered_digest(path)
                if read_since_ns < path.stat().st_mtime_ns <= time.time_ns():
                    raise InputError(f"{path} changed while it was being read. Run the same command again.")
        return record

    def changes(self, listings: Listings | None = None) -> list[ChangedFile]:
        """There are none if the dataset is out of reach: moved, deleted, or on a disk that is not there."""
        present = self._present(listings)
        if not (os.path.isfile(self.dataset) or (present and os.path.isdir(self.dataset))):  # noqa: PTH112, PTH113
            return []
        changes = [ChangedFile(path, "gone", self.dataset) for path in self.found.keys() - present]
        for path in present:
            with suppress(OSError):  # a file that this user may not read is out of reach too
                stamp, digest = self.found.get(path, ("", ""))
                if stamp_of(Path(path)) != stamp and remembered_digest(Path(path)) != digest:
                    changes.append(ChangedFile(path, "changed" if path in self.found else "appeared", self.dataset))
        return sorted(changes, key=lambda change: change.path)

    def _present(self, listings: Listings | None) -> set[str]:
        listings = {} if listings is None else listings
        present = set(filter(os.path.exists, self.paths))
        for folder, pattern in self.patterns:
            if folder not in listings:
                listings[folder] = _sorted_names(folder)
            present.update(f"{folder}/{name}" for name in _matching(listings[folder], pattern.lower()))
        return present


def _sorted_names(folder: str) -> list[str]:
    with suppress(OSError):
        return sorted((path.name for path in Path(folder).glob("[!.]*")), key=str.lower)
    return []


def _matching(names: list[str], pattern: str) -> list[str]:
    """Looks only at names with the pattern's plain beginning, or a folder of videos would take quadratic time."""
    prefix = re.split(r"[*?[]", pattern)[0]
    first, stop = (bisect_left(names, bound, key=str.lower) for bound in (prefix, prefix + "\U0010ffff"))
    return [name for name in names[first:stop] if fnmatchcase(name.lower(), pattern)]
