"""Runs an import. Every entry is built before any is committed, so a file with a fault anywhere changes nothing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import msgspec

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import record_media
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.committing import commit_entry, seal_entry
from egocache.cache_schema.coverage import entry_path, standing
from egocache.cache_schema.entry import EntryWriter
from egocache.cache_schema.recipe import IMPORTED, Recipe
from egocache.cache_schema.store import Failure, Store
from egocache.exchange.hdf5 import FORMAT_ATTRIBUTE
from egocache.exchange.importing.arrays import NamedArrays, hdf5_arrays, npy_arrays
from egocache.exchange.importing.exported import ExportedStage
from egocache.exchange.importing.source import ClipSteps, Source, UnusableClipError
from egocache.support.digests import remembered_digest, stamp_of
from egocache.support.errors import InputError
from egocache.support.settings import command
from egocache.support.terminal import progress, some


@dataclass(frozen=True)
class ImportReport:
    """What an import did. The counts are of clips."""

    recipe: str
    origin: str
    imported: int
    reused: int
    failed: int
    failures: dict[str, str]  # clip -> cause
    absent: list[str]  # clips that the file has nothing for
    ignored: list[str]  # names in the file that the cache does not know
    warnings: list[str]
    undo: str | None  # the command that gives readers the stage's previous recipe again

    def describe(self) -> str:
        lines = [
            f"{self.recipe}, from {self.origin}: imported {self.imported:,}, reused {self.reused:,}, "
            f"failed {self.failed:,} clips."
        ]
        notes = {
            "Failed": [f"clip {clip} ({cause})" for clip, cause in self.failures.items()],
            "Clips that are not in the file, and so not ready": self.absent,
            "Ignored, as the cache has nothing by that name": self.ignored,
            "Warning": self.warnings,
        }
        lines += [f"{title}: {some(items)}." for title, items in notes.items() if items]
        if self.undo:
            lines.append(f"Readers now get this recipe. To go back: {self.undo}")
        return "\n".join(lines)


def import_features(store: Store, path: Path, stage: str, rate_hz: float | None) -> ImportReport:
    """`path` is an export, an HDF5 file of arrays, or a folder of .npy files. Readers then get it as `stage`."""
    if not re.fullmatch(r"\w[\w-]{0,49}", stage):
        raise InputError(f"--stage {stage}: a name is up to 50 letters, digits, hyphens and underscores.")
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    store.state()
    stamp = stamp_of(path)
    with store.workspace() as workspace, _open(path, stage, rate_hz, cache := Cache(store.root)) as source:
        recipe = msgspec.structs.replace(
            source.recipe,
            files=source.recipe.files | {IMPORTED: remembered_digest(path)},
            locations={IMPORTED: str(path.absolute())},
        )
        clips = list(map(cache.clip, cache.catalog.clips))
        missing = [clip for clip in clips if not standing(store, recipe, clip).group]
        built: dict[str, Path] = {}
        failures: dict[str, str] = {}
        warnings: list[str] = []
        with progress("Importing", len(missing), "clips") as advance:
            for index, clip in enumerate(missing):
                try:
                    if steps := source.read(clip, cache.catalog.utterances[clip.id]):
                        built[clip.id] = _build(workspace / str(index), recipe, clip, steps, path)
                        warnings += [f"clip {clip.id}: {text}" for text in steps.warnings]
                except UnusableClipError as error:
                    failures[clip.id] = f"{path.name} {error}"
                advance(1)
        if not built and len(missing) == len(clips):
            causes = some([f"clip {clip}: {cause}" for clip, cause in failures.items()], shown=3)
            raise InputError(f"No clip can be imported ({causes or f'{path} has none of those in the cache'}).")
        if stamp_of(path) != stamp:
            raise InputError(f"{path} changed while it was being read. Import it again once it is complete.")
        if touched := {clip.id: clip for clip in clips if clip != cache.catalog.clips[clip.id]}:
            record_media(store, workspace, touched)  # or `gc` would judge the new entries by the old digests
        _commit(store, recipe, missing, built, failures)

    previous = cache.current.get(stage, recipe.key)
    return ImportReport(
        recipe=recipe.name,
        origin=source.origin,
        imported=len(built),
        reused=len(clips) - len(missing),
        failed=len(failures),
        failures=failures,
        absent=[clip.id for clip in missing if clip.id not in built and clip.id not in failures],
        ignored=source.ignored,
        warnings=warnings,
        undo=None if previous == recipe.key else command("use", f"{stage}@{previous[:8]}", "--cache", store.root),
    )


@contextmanager
def _open(path: Path, stage: str, rate_hz: float | None, cache: Cache) -> Iterator[Source]:
    if path.is_dir():
        yield NamedArrays(path, npy_arrays(path), stage, rate_hz, cache.catalog)
        return
    try:
        file = h5py.File(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read as HDF5 ({error}). Name an HDF5 file, or a folder of .npy.") from None
    with file:
        if FORMAT_ATTRIBUTE in file.attrs:
            yield ExportedStage(file, stage, rate_hz, cache.catalog)
        else:
            yield NamedArrays(path, hdf5_arrays(file), stage, rate_hz, cache.catalog)


def _build(folder: Path, recipe: Recipe, clip: Clip, steps: ClipSteps, source: Path) -> Path:
    try:
        writer = EntryWriter(folder, recipe, steps.tracks)
        for piece in steps.pieces:
            writer.append(piece)
    except ValueError as error:
        raise InputError(f"{source} has unusable features for clip {clip.id}: {error}.") from None
    seal_entry(writer, recipe, clip, IMPORTED, IMPORTED, steps.warnings)
    return folder


def _commit(store: Store, recipe: Recipe, clips: list[Clip], built: dict[str, Path], failures: dict[str, str]) -> None:
    store.add_recipe(recipe)
    for clip in clips:
        if clip.id in built:
            commit_entry(store, built[clip.id], recipe, clip)
        elif clip.id in failures:
            target = entry_path(store, recipe, clip)
            store.record_failure(target.name, Failure(recipe.stage, clip.id, failures[clip.id], target.exists()))
    store.choose([recipe])
