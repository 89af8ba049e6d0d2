"""The cache folder: where things lie, and the only ways in which it changes.

Data is built in a workspace and renamed into place, so readers see it whole or not at all and need
no lock. The one mutable file is the root's `zarr.json`, which is replaced atomically under a lock.
"""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import BaseFileLock, Timeout

from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.sealed import METADATA, read_attributes, write_group
from egocache.support.errors import DamagedError, InputError
from egocache.support.files import sync
from egocache.support.locks import file_lock
from egocache.support.settings import command

FORMAT = 2  # the newest that can be read. A cache has the oldest that can describe its catalog.
_URL = re.compile(r"[a-z][a-z0-9+]+:/", re.IGNORECASE)  # one slash, as `Path` drops the other


class State(msgspec.Struct):
    format: int = 1
    catalog: str | None = None
    current: dict[str, str] = {}  # stage -> key of the recipe that readers get


class Failure(msgspec.Struct, frozen=True):
    stage: str
    clip: str
    cause: str
    damaged: bool = False  # the entry exists, and must be replaced


class Store:
    """A cache's folder. Making one touches nothing on disk."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        if _URL.match(os.fspath(root)):  # it is not printed, as it may hold a password
            raise InputError("A cache is a folder, not a URL. Copy one with `egocache pull URL` or `push URL`.")
        self.root = Path(root).expanduser().absolute()
        self.catalogs = self.root / "catalogs"
        self.spare_catalogs = self.root / "spare-catalogs"
        self.boxes = self.root / "boxes"
        self.features = self.root / "features"
        self.failures = self.root / "failures"
        self.runs = self.root / "runs"
        self.work = self.root / ".egocache"

    def create(self) -> None:
        """Make an empty cache, unless there is one. A folder that holds anything else is refused."""
        if self.is_unused():
            self.work.mkdir(parents=True, exist_ok=True)
            with self.lock():
                if not (self.root / METADATA).exists():
                    self._write_state(State())
        self.state()

    def is_unused(self) -> bool:
        """Whether the folder is absent, empty, or left by a creation that was interrupted."""
        return not self.root.is_file() and all(p == self.work or p.match(".*.partial") for p in self.root.glob("*"))

    def state(self) -> State:
        if not self.root.exists():
            ingest = command("ingest", "DATA", "--cache", self.root)
            raise InputError(f"There is no cache at {self.root}. Check --cache, or make one with: {ingest}")
        stored = read_attributes(self.root).get("egocache") if (self.root / METADATA).is_file() else None
        if stored is None:
            raise InputError(f"{self.root} is not an egocache cache. Name a cache, or a new or empty folder.")
        try:
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{self.root} has cache format {stored['format']}, and this egocache reads up to "
                    f"format {FORMAT}. Upgrade egocache."
                )
            return msgspec.convert(stored, State)
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            raise DamagedError(f"{self.root / METADATA} is damaged ({error}). Restore it from a copy.") from None

    @contextmanager
    def changing_state(self) -> Iterator[State]:
        with self.lock():
            state = self.state()
            earlier = state.catalog
            yield state
            if state.catalog and state.catalog != earlier:
                state.format = read_attributes(self.catalogs / state.catalog).get("format", 1)
            self._write_state(state)
            for spare in subgroups(self.spare_catalogs):
                if spare.name != state.catalog:
                    shutil.rmtree(spare, ignore_errors=True)

    def choose(self, recipes: Iterable[Recipe]) -> None:
        """Make these the recipes that readers get by their stages' names."""
        with self.changing_state() as state:
            state.current |= {recipe.stage: recipe.key for recipe in recipes}

    def _write_state(self, state: State) -> None:
        self.write_group(self.root, {"egocache": msgspec.to_builtins(state)})
        sync(self.root)

    def lock(self, name: str = "state") -> BaseFileLock:
        """A lock between processes and machines, which its holder's death releases."""
        self.ensure_group(self.work)
        path = self.work / f"{name}.lock"
        if not path.exists():
            path.touch()
            self.share(path)
        return file_lock(path, is_singleton=True)

    def share(self, *paths: Path) -> None:
        """If the cache's group may write to its folder, let it write to these too, whatever this user's umask."""
        root = self.root.stat()
        if not root.st_mode & stat.S_IWGRP:
            return
        for path in paths:
            with suppress(PermissionError, FileNotFoundError):  # another user's, who has shared it or cleared it away
                mode = path.stat().st_mode
                os.chown(path, -1, root.st_gid)
                path.chmod(mode | (root.st_mode & (stat.S_IRWXG | stat.S_ISGID) if stat.S_ISDIR(mode) else 0o060))

    def write_group(self, path: Path, attributes: Mapping[str, object] | None = None) -> None:
        """Create a plain group and those above it, or replace its attributes."""
        if path != self.root:
            self.ensure_group(path.parent)
            path.mkdir(exist_ok=True)
            self.share(path)
        write_group(path, attributes)
        self.share(path / METADATA)

    def ensure_group(self, path: Path) -> None:
        if path != self.root and not (path / METADATA).exists():
            self.write_group(path)

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A private folder on the cache's file system. While it is open, `gc` knows of a live writer."""
        name = uuid.uuid4().hex
        with self.lock(name):
            try:
                with self.lock():  # waits for a running `gc`
                    (self.work / name).mkdir()
                    self.share(self.work / name)
                yield self.work / name
            finally:
                shutil.rmtree(self.work / name, ignore_errors=True)
        (self.work / f"{name}.lock").unlink(missing_ok=True)

    def is_live(self, workspace: Path) -> bool:
        try:
            with file_lock(self.work / f"{workspace.name}.lock", blocking=False):
                return False
        except Timeout:
            return True

    def commit(self, built: Path, target: Path, *, replace: bool = False) -> None:
        """Move a sealed group from its workspace into place. If another writer was first, theirs stays."""
        self.ensure_group(target.parent)
        self.share(built, *built.rglob("*"))
        if replace and target.exists():
            target.rename(built.with_name(uuid.uuid4().hex))
        try:
            built.rename(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        sync(target.parent)

    def recipe_path(self, recipe: Recipe) -> Path:
        return self.features / recipe.stage / recipe.key

    def add_recipe(self, recipe: Recipe) -> None:
        self.write_group(self.recipe_path(recipe), {"recipe": msgspec.to_builtins(recipe)})

    def read_recipe(self, path: Path) -> Recipe:
        try:
            recipe = msgspec.convert(read_attributes(path).get("recipe"), Recipe)
        except msgspec.ValidationError as error:
            raise DamagedError(f"{path / METADATA} holds no recipe ({error})") from None
        if recipe.key != path.name:
            raise DamagedError(f"{path / METADATA} does not match its key")
        return recipe

    def recipe_paths(self, stage: str | None = None) -> list[Path]:
        stages = [path for path in subgroups(self.features) if stage in (None, path.name)]
        paths = [path for folder in stages for path in subgroups(folder)]
        return [path for path in paths if (path / METADATA).exists() or subgroups(path)]  # else it is being added

    def recipes(self, stage: str | None = None) -> list[Recipe]:
        """The recipes that can be read. `verify` names the others."""
        readable = []
        for path in self.recipe_paths(stage):
            with suppress(DamagedError):
                readable.append(self.read_recipe(path))
        return readable

    def record_failure(self, entry_key: str, failure: Failure) -> None:
        self.write_group(self.failures / entry_key, msgspec.to_builtins(failure))

    def failure(self, entry_key: str) -> Failure | None:
        try:
            return msgspec.convert(read_attributes(self.failures / entry_key), Failure)
        except (DamagedError, msgspec.ValidationError):
            return None

    def clear_failure(self, entry_key: str) -> None:
        shutil.rmtree(self.failures / entry_key, ignore_errors=True)


def subgroups(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.is_dir())


def size_on_disk(folder: Path) -> int:
    """In bytes."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
