"""Finding damage by checksums, marking entries for the next extraction, and saving what a damaged catalog held."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.sealed import METADATA, SealedGroup
from egocache.cache_schema.store import FORMAT, Failure, State, Store, subgroups
from egocache.support.errors import DamagedError
from egocache.support.settings import command
from egocache.support.terminal import log, progress


@dataclass(frozen=True)
class Damage:
    path: str
    what: str  # a stage, "catalog" or "boxes"
    clip: str  # empty if no clip uses it now
    cause: str
    mend: str  # the command that repairs it


def find_damage(store: Store) -> tuple[int, list[Damage]]:
    """How many groups were checked, and those that are damaged."""
    damage: list[Damage] = []
    key, clips = store.state().catalog, recover(store)[0].clips.values()
    ingest_again = command("ingest", "DATA", "--cache", store.root)
    # Each group to check, with what it is, whose it is, and the command that repairs it.
    catalogs = [store.catalogs / key, *store.spare_catalogs.glob(key)] if key else []
    groups = dict.fromkeys(catalogs, ("catalog", "", ingest_again))
    for clip in clips:
        for digest in filter(None, (clip.annotations["faces"], clip.annotations["bodies"])):
            groups[store.boxes / digest] = "boxes", clip.id, ingest_again
    unused = command("gc", "--delete", "--cache", store.root)
    for folder in store.recipe_paths():
        stage, owners = folder.parent.name, {}
        repair = command("extract", "--stage", f"{stage}@{folder.name[:8]}", "--cache", store.root)
        try:
            recipe = store.read_recipe(folder)
            owners = {recipe.entry_key(clip.facets): clip.id for clip in clips}
        except DamagedError as error:
            damage.append(Damage(str(folder), stage, "", str(error), "Repeat the extract command that made it"))
        for path in subgroups(folder):
            groups[path] = stage, owners.get(path.name, ""), repair if path.name in owners else unused

    with progress("Verifying", len(groups), "entries") as advance:
        for path, (what, clip_id, repair) in groups.items():
            try:
                SealedGroup.checked(path)
            except DamagedError as error:
                damage.append(Damage(str(path), what, clip_id, str(error), repair))
                if store.features in path.parents:
                    mark_damaged(store, path, clip_id, str(error))
            advance(1)
    return len(groups), damage


def mark_damaged(store: Store, entry: Path, clip_id: str, cause: str) -> None:
    with suppress(OSError):  # a read-only cache can still be checked
        store.record_failure(entry.name, Failure(entry.parent.parent.name, clip_id, cause, damaged=True))


def create_or_repair(store: Store) -> None:
    """If the record of what is in force is damaged, take the latest catalog, and each stage's only recipe."""
    try:
        store.create()
    except DamagedError:
        if not (catalogs := subgroups(store.spare_catalogs) or subgroups(store.catalogs)):
            raise
        latest = max(catalogs, key=lambda path: path.stat().st_mtime_ns)
        current = {r.stage: r.key for r in store.recipes() if len(store.recipe_paths(r.stage)) == 1}
        with store.lock():
            store.write_group(store.root, {"egocache": msgspec.to_builtins(State(FORMAT, latest.name, current))})
        log.warning("%s was damaged, and is rebuilt. Check the current recipes in `status`.", store.root / METADATA)


def recover(store: Store) -> tuple[Catalog, set[str] | None]:
    """The catalog in force, and None.

    If both its copies are damaged: the latest intact catalog, and the datasets and videos that the damaged one names.
    """
    key, catalog, sources = store.state().catalog, Catalog(), set()
    with suppress(DamagedError):
        return Catalog.read(store, key), None
    for path in sorted(subgroups(store.catalogs), key=lambda path: path.stat().st_mtime_ns):
        with suppress(DamagedError):
            catalog = Catalog.read(store, path.name)
    with suppress(OSError):  # one bad byte can end the JSON, and leave the rest legible
        for text in re.findall(rb'"source": ("[^\n]*"),\n', (store.catalogs / str(key) / METADATA).read_bytes()):
            with suppress(ValueError):
                sources.add(json.loads(text))
    return catalog, sources or {clip.source for clip in catalog.clips.values()}
