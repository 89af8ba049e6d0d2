"""A cache in a folder, as one end of a copy, and the verified copying of sealed groups.

A sealed group (a catalog, boxes or an entry) is named by its path within the cache, and is copied whole or not at all.
"""

import re
import shutil
from pathlib import Path
from typing import Any

from egocache.cache_schema.sealed import METADATA, SealedGroup, read_attributes
from egocache.cache_schema.store import Store
from egocache.support.errors import DamagedError
from egocache.support.files import sync

# Names at the source may come from anyone. Only those of these shapes are ever used as local paths.
RECIPE = r"features/\w[\w. -]*/[0-9a-f]{32}"
SEALED_GROUP = rf"(?:catalogs|boxes|{RECIPE})/[0-9a-f]{{32}}"
_ARRAY_FILE = re.compile(r"\w+/(zarr\.json|c(\.0)+)")


def files_of(group: Path) -> list[str]:
    """The files that a sealed group lists."""
    SealedGroup(group)  # checks the list's own checksum
    names = list(read_attributes(group)["files"])
    if not all(map(_ARRAY_FILE.fullmatch, names)):
        raise DamagedError("it lists files that egocache never writes")
    return names


class Folder:
    """A cache on a file system, which others may be reading and writing meanwhile."""

    def __init__(self, store: Store) -> None:
        self.store, self.name = store, str(store.root)

    def exists(self, group: str) -> bool:
        return (self.store.root / group).exists()

    def is_sound(self, group: str, original: Path) -> bool:
        """Whether the group is here and need not be copied. Like `status`, this compares sizes, not checksums."""
        try:
            self._refuse_if_marked(group)
            SealedGroup(self.store.root / group).check_sizes()
        except DamagedError:
            return False
        return True

    def fetch(self, group: str, target: Path) -> Path:
        """A verified copy of the group, made at `target`."""
        self._refuse_if_marked(group)
        target.mkdir()
        try:
            self._copy_file(f"{group}/{METADATA}", target / METADATA)
            for name in files_of(target):
                (target / name).parent.mkdir(exist_ok=True)
                self._copy_file(f"{group}/{name}", target / name)
        except FileNotFoundError:
            raise DamagedError("one of its files is missing") from None
        return SealedGroup.checked(target).path

    def add(self, group: str, copy: Path) -> None:
        """Take in a group that `is_sound` said was needed, from a folder in this store's workspace."""
        for path in [*copy.rglob("*"), copy]:
            sync(path)
        self.store.commit(copy, self.store.root / group, replace=self.exists(group) and not self.is_sound(group, copy))
        self.store.clear_failure(Path(group).name)

    def publish(self) -> None:
        """Let readers see what was written to `store`. Here they already do."""

    def _copy_file(self, name: str, target: Path) -> Any:
        shutil.copyfile(self.store.root / name, target)

    def _refuse_if_marked(self, group: str) -> None:
        if (failure := self.store.failure(Path(group).name)) and failure.damaged:
            raise DamagedError(failure.cause)
