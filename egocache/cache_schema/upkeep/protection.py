"""Records of the runs that were trained from a cache, which keep their features from `gc`."""

import grp
import os
import pwd
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.sealed import METADATA, read_attributes, write_group
from egocache.cache_schema.store import Store, subgroups
from egocache.support.digests import digest_json
from egocache.support.errors import EgocacheError


def protect(cache: Reader, run: Path, recipes: Sequence[Recipe]) -> None:
    """Make a run known, so that the entries of its recipes are kept."""
    lineage = in_order(recipes)
    record = {
        "path": str(run.absolute()),
        "recipes": sorted(recipe.key for recipe in lineage),
        "entries": [recipe.entry_key(cache.clip(clip).facets) for recipe in lineage for clip in cache.catalog.clips],
    }
    try:
        with cache.store.lock():
            cache.store.write_group(cache.store.runs / digest_json(record), record)
    except (OSError, EgocacheError):  # the cache is read-only, or cannot be locked
        with suppress(OSError):
            _own_records(cache.store).mkdir(parents=True, exist_ok=True)
            write_group(_own_records(cache.store) / digest_json(record), record)


def protected(store: Store, forget_missing_runs: bool) -> tuple[set[str], set[str], list[Path]]:
    """The keys of the recipes and of the entries that runs use, and the records in the cache that can go."""
    recipes: set[str] = set()
    entries: set[str] = set()
    forgotten = []
    for path in [*subgroups(store.runs), *subgroups(_own_records(store))]:
        run = read_attributes(path) if (path / METADATA).exists() else None
        # Another user's run may be in a folder that this one cannot see.
        may_forget = forget_missing_runs and path.stat().st_uid == os.geteuid()
        if run and not (may_forget and not Path(run["path"]).exists()):
            recipes.update(run["recipes"])
            entries.update(run["entries"])
        elif path.parent == store.runs:
            forgotten.append(path)
    return recipes, entries, forgotten


def has_read_only_users(store: Store) -> bool:
    """Whether the folders' permissions let anyone read the cache who may not write to it."""
    root = store.root.resolve()
    can_arrive = all(_access_of_others(folder, stat.S_IXOTH) for folder in (root, *root.parents))
    return can_arrive and _access_of_others(root, stat.S_IXOTH) != _access_of_others(root, stat.S_IWOTH)


def _access_of_others(folder: Path, permission: int) -> int:
    """Who besides the owner has a permission: as bits, its group and everyone else."""
    status = folder.stat()
    bits = status.st_mode & (permission << 3 | permission)
    with suppress(KeyError):
        group = grp.getgrgid(status.st_gid)
        if group.gr_name == pwd.getpwuid(status.st_uid).pw_name and not group.gr_mem:  # the owner's private group
            bits &= permission
    return bits // permission


def _own_records(store: Store) -> Path:
    """Where this user's runs are recorded if the cache does not take the record."""
    return user_state_path("egocache") / "runs" / digest_json(str(store.root.resolve()))
