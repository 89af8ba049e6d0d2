"""The last steps of making an entry, whether it was computed or imported."""

from datetime import UTC, datetime
from pathlib import Path

from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import entry_path, standing
from egocache.cache_schema.entry import EntryWriter
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.store import Failure, Store


def seal_entry(
    writer: EntryWriter, recipe: Recipe, clip: Clip, device: str, precision: str, warnings: list[str]
) -> None:
    """Finish an entry in its workspace, with a record of how it was made."""
    origin = {"clip": clip.id, "inputs": recipe.inputs(clip.facets), "created": datetime.now(UTC).isoformat()}
    writer.seal(origin | {"device": device, "precision": precision, "warnings": warnings})


def commit_entry(store: Store, built: Path, recipe: Recipe, clip: Clip) -> None:
    """Move a sealed entry to where readers find it. It replaces a damaged entry, and never a sound one."""
    target = entry_path(store, recipe, clip)
    store.commit(built, target, replace=standing(store, recipe, clip).condition == "damaged")
    store.clear_failure(target.name)


def fail_entry(store: Store, recipe: Recipe, clip: Clip, cause: str) -> None:
    """Record in the cache why an entry could not be made."""
    path = entry_path(store, recipe, clip)
    store.record_failure(path.name, Failure(recipe.stage, clip.id, cause, damaged=path.exists()))
