"""Noticing that the annotation files behind a catalog have changed since they were ingested.

A check costs one `stat` for each file. Only a file whose size or times differ is read, so touching one is no change.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

import msgspec

from egocache.support.digests import remembered_digest, stamp_of
from egocache.support.settings import command


@dataclass(frozen=True)
class ChangedFile:
    path: str
    change: Literal["changed", "appeared", "gone"]
    dataset: str  # the path to ingest


def ingest_command(changes: Iterable[ChangedFile], cache: str | Path) -> str:
    """The command that takes these changes in."""
    return command("ingest", *dict.fromkeys(change.dataset for change in changes), "--cache", cache)


class WatchedFiles(msgspec.Struct, frozen=True):
    """One dataset's annotation files, as they were when it was ingested."""

    dataset: str  # the path to ingest
    paths: list[str]  # files or folders, present or not; their names match in any letter case
    found: dict[str, tuple[str, str]]  # the stamp and digest of each that was present

    @classmethod
    def of(cls, dataset: Path, paths: Iterable[Path]) -> Self:
        record = cls(str(dataset), sorted({str(path.absolute()) for path in paths}), {})
        for path in record._present():
            with suppress(OSError):
                record.found[path] = stamp_of(Path(path)), remembered_digest(Path(path))
        return record

    def changes(self) -> list[ChangedFile]:
        """There are none if the dataset is out of reach: moved, deleted, or on a disk that is not there."""
        present = self._present()
        if not (os.path.isfile(self.dataset) or (present and os.path.isdir(self.dataset))):  # noqa: PTH112, PTH113
            return []
        changes = [ChangedFile(path, "gone", self.dataset) for path in self.found.keys() - present]
        for path in present:
            with suppress(OSError):  # a file that this user may not read is out of reach too
                stamp, digest = self.found.get(path, ("", ""))
                if stamp_of(Path(path)) != stamp and remembered_digest(Path(path)) != digest:
                    changes.append(ChangedFile(path, "changed" if path in self.found else "appeared", self.dataset))
        return sorted(changes, key=lambda change: change.path)

    def _present(self) -> set[str]:
        present = set(filter(os.path.exists, self.paths))
        for folder, name in map(os.path.split, set(self.paths) - present):
            with suppress(OSError, KeyError):
                present.add(_by_lower_case(folder, Path(folder).stat().st_mtime_ns)[name.lower()])
        return present


@lru_cache(maxsize=64)
def _by_lower_case(folder: str, _modified_ns: int) -> dict[str, str]:
    """Thousands of videos can share a folder, so it is listed again only when it has changed."""
    return {path.name.lower(): str(path) for path in Path(folder).iterdir()}
