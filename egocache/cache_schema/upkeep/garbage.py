"""Finding and removing what nothing needs. What a live writer or a known run uses is never touched."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.sealed import read_attributes, write_group
from egocache.cache_schema.store import Store, subgroups
from egocache.support.digests import digest_json


@dataclass(frozen=True)
class Garbage:
    path: str  # within the cache
    reason: str
    size_bytes: int


@dataclass(frozen=True)
class GarbageReport:
    items: list[Garbage]
    size_bytes: int
    removed: bool
    live_writers: int  # while there are any, only abandoned files are listed

    def describe(self) -> str:
        lines = [f"{decimal(item.size_bytes):>10}  {item.path}: {item.reason}" for item in self.items]
        verb = "Removed" if self.removed else "Would remove"
        lines.append(f"{verb} {len(self.items):,} items, {decimal(self.size_bytes)}.")
        if self.items and not self.removed:
            lines.append("Add --delete to remove them.")
        if self.live_writers:
            lines.append("Something is writing to this cache, so only abandoned files were considered.")
        return "\n".join(lines)


def protect(cache: Cache, run: Path, recipes: Sequence[Recipe]) -> None:
    """Make a run known, so that the entries of its recipes are kept."""
    lineage = in_order(recipes)
    clips = cache.stored_catalog.clips.keys()
    record = {
        "path": str(run.absolute()),
        "recipes": sorted(recipe.key for recipe in lineage),
        "entries": [recipe.entry_key(cache.clip(clip).facets) for recipe in lineage for clip in clips],
    }
    with suppress(OSError), cache.store.lock():  # a read-only cache cannot be collected either
        cache.store.ensure_group(cache.store.runs)
        write_group(cache.store.runs / digest_json(record), record)


def collect(store: Store, *, remove: bool, old_recipes: bool, forget_missing_runs: bool) -> GarbageReport:
    store.state()
    with store.lock():  # no writer can start, and the catalog cannot change
        workspaces = {path: store.is_live(path) for path in subgroups(store.work)}
        found = [(path, "abandoned temporary files") for path, is_live in workspaces.items() if not is_live]
        if not any(workspaces.values()):
            found += _unused(Cache(store.root), old_recipes, forget_missing_runs)
        items = [Garbage(str(path.relative_to(store.root)), reason, _size_bytes(path)) for path, reason in found]
        for path, _ in found if remove else ():
            # Renamed first, so that an interruption leaves no half entry in view.
            shutil.rmtree(path.rename(store.work / uuid.uuid4().hex))
        for path in store.work.glob("*.lock") if remove and not any(workspaces.values()) else ():
            if path.stem in {workspace.name for workspace in workspaces}:
                path.unlink(missing_ok=True)
    return GarbageReport(items, sum(item.size_bytes for item in items), remove, sum(workspaces.values()))


def _unused(cache: Cache, old_recipes: bool, forget_missing_runs: bool) -> Iterator[tuple[Path, str]]:
    store = cache.store
    kept_entries: set[str] = set()
    recipes = store.recipes()
    kept_recipes = {recipe.key for recipe in in_order(r for r in recipes if r.key in cache.current.values())}
    for path in subgroups(store.runs):
        run = read_attributes(path) if any(path.glob("*.json")) else None
        if run is None or (forget_missing_runs and not Path(run["path"]).exists()):
            yield path, "record of a run that is no longer there"
        else:
            kept_entries.update(run["entries"])
            kept_recipes.update(run["recipes"])

    clips = list(cache.stored_catalog.clips.values())
    facets = [clip.facets for clip in clips]
    for recipe in recipes:
        folder = store.recipe_path(recipe)
        if old_recipes and recipe.key not in kept_recipes:
            yield folder, f"recipe {recipe.name}, which is not current and has no run"
            continue
        kept_entries.update(map(recipe.entry_key, facets))
        superseded = f"{recipe.stage} entry for a clip that changed or is gone"
        yield from ((path, superseded) for path in subgroups(folder) if path.name not in kept_entries)

    boxes = {digest for clip in clips for digest in clip.annotations.values()}
    for folder, kept, reason in (
        (store.failures, kept_entries, "record of a failure that no longer applies"),
        (store.boxes, boxes, "boxes of a clip that changed or is gone"),
        (store.catalogs, {store.state().catalog}, "earlier catalog"),
    ):
        yield from ((path, reason) for path in subgroups(folder) if path.name not in kept)


def _size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
