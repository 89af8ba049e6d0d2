"""Finding and removing what nothing needs.

What a live writer or a run uses is never touched. What cannot be made again, or may be wanted by someone else, is
listed apart and goes only when the user names it.
"""

import os
import shutil
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import IMPORTED, Recipe, in_order
from egocache.cache_schema.sealed import read_attributes
from egocache.cache_schema.store import Store, size_on_disk, subgroups
from egocache.cache_schema.upkeep.protection import has_read_only_users, protected
from egocache.support.errors import DamagedError, InputError


@dataclass(frozen=True)
class Garbage:
    path: str  # within the cache
    reason: str
    size_bytes: int


@dataclass(frozen=True)
class Spared:
    name: str  # a recipe or a clip, for `gc --remove`
    reason: str
    size_bytes: int


@dataclass(frozen=True)
class GarbageReport:
    items: list[Garbage]
    size_bytes: int
    removed: bool
    live_writers: int  # while there are any, only abandoned files are listed
    spared: list[Spared] = field(default_factory=list)

    def describe(self) -> str:
        lines = [f"{decimal(item.size_bytes):>10}  {item.path}: {item.reason}" for item in self.items]
        verb = "Removed" if self.removed else "Would remove"
        lines.append(f"{verb} {len(self.items):,} items, {decimal(self.size_bytes)}.")
        if self.items and not self.removed:
            lines.append("Add --delete to remove them.")
        if self.spared:
            lines.append("These are not in use, but are kept until you name them with --remove NAME:")
            lines += [f"{decimal(item.size_bytes):>10}  {item.name}: {item.reason}" for item in self.spared]
        if self.live_writers:
            lines.append("Something is writing to this cache, so only abandoned files were considered.")
        return "\n".join(lines)


def collect(
    store: Store, *, remove: bool, old_recipes: bool, forget_missing_runs: bool, named: Sequence[str] = ()
) -> GarbageReport:
    """List what nothing needs and, with `remove`, delete it. `named` holds recipes and clips that need no sparing."""
    store.state()
    with store.lock():  # no writer can start, and the catalog cannot change
        workspaces = {path: store.is_live(path) for path in subgroups(store.work)}
        found = {path: "abandoned temporary files" for path, is_live in workspaces.items() if not is_live}
        spared: list[Spared] = []
        if not any(workspaces.values()):
            sweep = _Sweep(Reader(store.root), named)
            sweep.run(old_recipes, forget_missing_runs)
            found |= sweep.found
            spared = [Spared(name, reason, size) for (name, reason), size in sorted(sweep.spared_bytes.items())]
        items = [Garbage(str(path.relative_to(store.root)), why, size_on_disk(path)) for path, why in found.items()]
        if remove:
            _remove(store, found)
    return GarbageReport(items, sum(item.size_bytes for item in items), remove, sum(workspaces.values()), spared)


def _remove(store: Store, paths: Collection[Path]) -> None:
    if recipes := {path.name for path in paths} & {*store.state().current.values()}:
        with store.changing_state() as state:
            state.current = {stage: key for stage, key in state.current.items() if key not in recipes}
    for path in paths:
        # Renamed first, so that an interruption leaves no half entry in view.
        shutil.rmtree(path.rename(store.work / uuid.uuid4().hex))
        if path.parent == store.work:
            path.with_suffix(".lock").unlink(missing_ok=True)


class _Sweep:
    """One pass over a cache, which sorts all that is not in use into `found` and `spared_bytes`."""

    def __init__(self, cache: Reader, named: Sequence[str]) -> None:
        self.found: dict[Path, str] = {}  # with the reason
        self.spared_bytes = Counter[tuple[str, str]]()  # by name and reason
        self._cache, self._store, self._clips = cache, cache.store, cache.stored_catalog.clips
        self._sources = {clip.source for clip in self._clips.values()}
        self._named = set(named)
        self._unmatched = set(named)
        self._kept_catalogs = {cache.catalog_key}
        self._earlier_clips: dict[str, tuple[Clip, str]] = {}  # each version once, with a catalog that lists it
        for path in subgroups(self._store.catalogs):
            with suppress(DamagedError):
                for clip in Catalog.read(self._store, path.name).clips.values():
                    self._earlier_clips[str(clip.facets)] = clip, path.name

    def run(self, old_recipes: bool, forget_missing_runs: bool) -> None:
        store, recipes = self._store, self._store.recipes()
        used_recipes, used_entries, forgotten = protected(store, forget_missing_runs)
        self.found |= dict.fromkeys(forgotten, "record of a run that is no longer there")
        used_recipes |= {r.key for r in in_order(r for r in recipes if r.key in self._cache.current.values())}
        facets = [clip.facets for clip in self._clips.values()]
        for recipe in recipes:
            used_entries.update(map(recipe.entry_key, facets))
            self._sweep_recipe(recipe, used_entries, is_old=old_recipes and recipe.key not in used_recipes)
        if self._unmatched:
            raise InputError(
                f"--remove {min(self._unmatched)} is neither a recipe (STAGE@KEY, as `status` lists them) "
                "nor a clip that has unused entries."
            )
        boxes = {digest for clip in self._clips.values() for digest in clip.annotations.values()}
        for folder, kept, reason in (
            (store.failures, used_entries, "record of a failure that no longer applies"),
            (store.boxes, boxes, "boxes of a clip that changed or is gone"),
            (store.catalogs, self._kept_catalogs, "earlier catalog"),
        ):
            self.found |= {path: reason for path in subgroups(folder) if path.name not in kept}

    def _sweep_recipe(self, recipe: Recipe, used_entries: set[str], is_old: bool) -> None:
        folder = self._store.recipe_path(recipe)
        if recipe.name in self._named:
            self._unmatched.discard(recipe.name)
            self.found[folder] = f"recipe {recipe.name}, as named"
            return
        owners = {recipe.entry_key(clip.facets): (clip, key) for clip, key in self._earlier_clips.values()}
        entries = [path for path in subgroups(folder) if is_old or path.name not in used_entries]
        verdicts = {path: self._judge(recipe, path, owners.get(path.name, (None, None))[0]) for path in entries}
        if is_old:
            reasons = [reason for _, reason in verdicts.values() if reason]
            if has_read_only_users(self._store):
                reasons.append("others can read this cache but cannot record their runs in it")
            if reasons:
                self.spared_bytes[recipe.name, reasons[0]] += size_on_disk(folder)
            else:
                self.found[folder] = f"recipe {recipe.name}, which is not current and has no run"
                return
        for path, (clip_id, reason) in verdicts.items():
            if path.name in used_entries:
                continue
            self._unmatched.discard(clip_id)
            if reason and clip_id not in self._named:
                self.spared_bytes[clip_id, reason] += size_on_disk(path)
                self._kept_catalogs.add(owners.get(path.name, (None, None))[1])
            else:
                self.found[path] = f"{recipe.stage} entry for a clip that changed or is gone"

    def _judge(self, recipe: Recipe, entry: Path, made_for: Clip | None) -> tuple[str, str]:
        """The entry's clip, and the reason to spare it if there is one."""
        try:
            clip_id = made_for.id if made_for else read_attributes(entry)["clip"]
        except (DamagedError, KeyError):
            return "", ""  # nothing can read it
        if (failure := self._store.failure(entry.name)) and failure.damaged:
            return clip_id, ""
        if any(IMPORTED in source.files for source in recipe.lineage):
            return clip_id, "imported features cannot be made again"
        places = [place for source in recipe.lineage for place in source.locations.values()]
        if gone := [p for p in places if isinstance(p, str) and os.path.isabs(p) and not os.path.exists(p)]:  # noqa: PTH110, PTH117
            return clip_id, f"it cannot be made again without {gone[0]}"
        now = self._clips.get(clip_id)
        if not (clip := now or made_for):
            return clip_id, "no catalog lists this clip"
        is_same_video = now and made_for and now.facets["media"] == made_for.facets["media"]
        if made_for and not is_same_video and (made_for.source != clip.source or clip.source not in self._sources):
            return clip_id, f"it belongs to {made_for.source}, which may be ingested again"
        had_media = bool((made_for or clip).media) and "media" in recipe.inputs(clip.facets)
        if had_media and not (clip.media and clip.media.is_within_reach):
            return clip_id, "its video is out of reach, so its features cannot be made again"
        return clip_id, ""
