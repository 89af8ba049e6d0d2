"""Finding and removing what nothing needs.

What a live writer or a run uses is never touched. What cannot be made again, or may be wanted by someone else, is
listed apart and goes only when the user names it.
"""

import os
import shutil
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path, user_state_path
from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import IMPORTED, Recipe, in_order
from egocache.cache_schema.sealed import METADATA, is_intact, read_attributes, write_group
from egocache.cache_schema.store import Store, size_on_disk, subgroups
from egocache.support.digests import digest_json
from egocache.support.errors import DamagedError, EgocacheError, InputError
from egocache.support.terminal import log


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
    spared: dict[str, str] = field(default_factory=dict)  # recipes and clips, each with the reason
    advice: str = "Add --delete"

    def describe(self) -> str:
        lines = [f"{decimal(item.size_bytes):>10}  {item.path}: {item.reason}" for item in self.items]
        verb = "Removed" if self.removed else "Would remove"
        lines.append(f"{verb} {len(self.items):,} items, {decimal(self.size_bytes)}.")
        if self.items and not self.removed:
            lines.append(f"{self.advice} to remove them.")
        if self.spared:
            lines.append("These are not in use, but are kept until you name them with --remove NAME:")
            lines += [f"  {name}: {reason}" for name, reason in sorted(self.spared.items())]
        if self.live_writers:
            lines.append("Something is writing to this cache, so only abandoned files were considered.")
        return "\n".join(lines)


def collect(
    store: Store, named: Collection[str], *, delete: bool, old_recipes: bool, forget_missing_runs: bool
) -> GarbageReport:
    """List what nothing needs and, with `delete`, remove it. `named` holds recipes and clips that need no sparing."""
    store.state()
    with store.lock():  # no writer can start, and the catalog cannot change
        live = set(filter(store.is_live, subgroups(store.work)))
        found, spared = ({}, {}) if live else _unused(Reader(store.root), named, old_recipes, forget_missing_runs)
        found |= {path: "abandoned temporary files" for path in subgroups(store.work) if path not in live}
        items = [Garbage(str(path.relative_to(store.root)), why, size_on_disk(path)) for path, why in found.items()]
        if delete and found:
            keys = {path.name for path in found}
            with store.changing_state() as state:
                state.current = {stage: key for stage, key in state.current.items() if key not in keys}
            for path in found:
                # Renamed first, so that an interruption leaves no half entry in view.
                shutil.rmtree(path.rename(store.work / uuid.uuid4().hex))
                path.with_suffix(".lock").unlink(missing_ok=True)  # a workspace's
    return GarbageReport(items, sum(item.size_bytes for item in items), delete, len(live), spared)


def predictions_root() -> Path:
    """Where `predict` keeps each video's boxes, words and features, in a cache of its own."""
    return user_cache_path("egocache") / "predictions"


def collect_predictions(videos: Collection[str] = (), delete: bool = False) -> GarbageReport:
    """As `collect`, for what `predict` keeps for these videos, or for all. A cache in use is left alone."""
    wanted = {str(Path(video).expanduser().resolve()) for video in videos}
    kept: dict[Path, list[str]] = {folder: [] for folder in subgroups(predictions_root())}
    for folder in kept:
        with suppress(EgocacheError):
            kept[folder] = sorted({c.media.path for c in Reader(folder).stored_catalog.clips.values() if c.media})
    if unknown := wanted.difference(*kept.values()):
        raise InputError(f"`predict` keeps nothing for {min(unknown)}. See: egocache status --predictions")
    chosen = [Store(folder) for folder, own in kept.items() if not wanted or wanted.intersection(own)]
    idle = [store.root for store in chosen if not any(map(store.is_live, subgroups(store.work)))]
    items = [Garbage(str(f), f"kept for {', '.join(kept[f]) or 'no video'}", size_on_disk(f)) for f in idle]
    if delete:
        for folder in idle:
            shutil.rmtree(folder)
    size_bytes, in_use = sum(item.size_bytes for item in items), len(chosen) - len(idle)
    return GarbageReport(items, size_bytes, delete, in_use, advice="Run `egocache gc --predictions --delete`")


def _unused(
    cache: Reader, named: Collection[str], old_recipes: bool, forget_missing_runs: bool
) -> tuple[dict[Path, str], dict[str, str]]:
    """The folders that can go, and the names of what is spared. Each comes with the reason."""
    store, recipes, clips = cache.store, cache.store.recipes(), cache.stored_catalog.clips
    used_recipes, used_entries, forgotten = _protected(store, forget_missing_runs)
    used_recipes |= {r.key for r in in_order(r for r in recipes if r.key in cache.current.values())}
    found, spared = dict.fromkeys(forgotten, "record of a run that is no longer there"), {}
    versions, kept_catalogs = _versions_of_clips(cache), {cache.catalog_key}
    unknown_names = set(named) - {recipe.name for recipe in recipes}
    # Anyone else who can enter the cache may have had it read-only, now, earlier or on another machine.
    is_open_to_others = all(f.stat().st_mode & 0o011 for f in (store.root.resolve(), *store.root.resolve().parents))
    for recipe in recipes:
        folder = store.recipe_path(recipe)
        # An import goes by the media as it is now, which the catalog may not have recorded yet.
        used_entries |= {recipe.entry_key(c.facets) for clip in clips.values() for c in (clip, cache.clip(clip.id))}
        made_for = {recipe.entry_key(clip.facets): clip for clip, _ in versions}
        is_old = old_recipes and recipe.key not in used_recipes
        entries = [path for path in subgroups(folder) if is_old or path.name not in used_entries]
        verdicts = {path: _judge(cache, recipe, path, made_for.get(path.name)) for path in entries}
        reason = next((reason for _, reason in verdicts.values() if reason), "")
        if is_open_to_others:
            reason = reason or "others can read this cache, and their runs may not be recorded in it"
        if recipe.name in named or (is_old and not reason):
            found[folder] = f"recipe {recipe.name}, " + (
                "as named" if recipe.name in named else "not current and with no run"
            )
            continue
        if is_old:
            spared[recipe.name] = reason
        for path, (clip_id, reason) in verdicts.items():
            if path.name not in used_entries:
                unknown_names.discard(clip_id)
                if reason and clip_id not in named:
                    spared[clip_id] = reason
                else:
                    found[path] = f"{recipe.stage} entry for a clip that changed or is gone"
        # An entry that stays needs a catalog that lists its clip, by which to judge it next time.
        listed_in = {recipe.entry_key(clip.facets): catalog for clip, catalog in versions}
        kept_catalogs |= {listed_in.get(path.name) for path in subgroups(folder) if path not in found}
    if unknown_names:
        raise InputError(
            f"--remove {min(unknown_names)} is neither a recipe (STAGE@KEY, as `status` lists them) "
            "nor a clip that has unused entries."
        )
    boxes = {digest for clip in clips.values() for digest in clip.annotations.values()}
    for folder, kept, reason in (
        (store.failures, used_entries, "record of a failure that no longer applies"),
        (store.boxes, boxes, "boxes of a clip that changed or is gone"),
        (store.catalogs, kept_catalogs, "earlier catalog"),
    ):
        found |= {path: reason for path in subgroups(folder) if path.name not in kept}
    return found, spared


def _versions_of_clips(cache: Reader) -> list[tuple[Clip, str]]:
    """Every version of every clip once, with the key of a catalog that lists it. Those in force come last."""
    versions: dict[str, tuple[Clip, str]] = {}
    for path in subgroups(cache.store.catalogs):
        with suppress(DamagedError):
            versions |= {str(c.facets): (c, path.name) for c in Catalog.read(cache.store, path.name).clips.values()}
    return [*versions.values(), *((clip, str(cache.catalog_key)) for clip in cache.stored_catalog.clips.values())]


def _judge(cache: Reader, recipe: Recipe, entry: Path, made_for: Clip | None) -> tuple[str, str]:
    """The id of the entry's clip, and the reason to spare the entry if there is one."""
    clips = cache.stored_catalog.clips
    if not made_for:
        return (read_attributes(entry)["clip"], "no catalog lists it as it was") if is_intact(entry) else ("", "")
    if (failure := cache.store.failure(entry.name)) and failure.damaged:
        return made_for.id, ""
    if any(IMPORTED in source.files for source in recipe.lineage):
        return made_for.id, "imported features cannot be made again"
    places = [place for source in recipe.lineage for place in source.locations.values()]
    if gone := [p for p in places if isinstance(p, str) and os.path.isabs(p) and not os.path.exists(p)]:  # noqa: PTH110, PTH117
        return made_for.id, f"it cannot be made again without {gone[0]}"
    clip = clips.get(made_for.id, made_for)
    has_same_video = clip.id in clips and clip.facets["media"] == made_for.facets["media"]
    has_same_dataset = clip.source == made_for.source and any(other.source == clip.source for other in clips.values())
    if not (has_same_video or has_same_dataset):
        return clip.id, f"it belongs to {made_for.source}, which may be ingested again"
    is_within_reach = clip.media and all(os.access(f.path, os.R_OK) for f in (clip.media, clip.media.sound) if f)
    if made_for.media and "media" in recipe.inputs(clip.facets) and not is_within_reach:
        return clip.id, "its video is out of reach, so its features cannot be made again"
    return clip.id, ""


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
        log.info("The cache cannot record this run. Ask its owner to keep %s.", ", ".join(r.name for r in recipes))
        with suppress(OSError):
            _own_records(cache.store).mkdir(parents=True, exist_ok=True)
            write_group(_own_records(cache.store) / digest_json(record), record)


def _protected(store: Store, forget_missing_runs: bool) -> tuple[set[str], set[str], list[Path]]:
    """The keys of the recipes and of the entries that runs use, and the records in the cache that can go."""
    recipes, entries, forgotten = set[str](), set[str](), []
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


def _own_records(store: Store) -> Path:
    """Where this user's runs are recorded if the cache does not take the record."""
    return user_state_path("egocache") / "runs" / digest_json(str(store.root.resolve()))
