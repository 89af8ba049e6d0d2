"""Brings features that were computed elsewhere into a cache, as a stage.

Every entry is built before any is committed, so a file with a fault anywhere changes nothing.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import h5py
import msgspec

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.entry import EntryWriter
from egocache.cache_schema.recipe import IMPORTED
from egocache.cache_schema.store import Store
from egocache.exchange.hdf5 import FORMAT_ATTRIBUTE
from egocache.exchange.importing.arrays import NamedArrays, UnusableClipError, hdf5_arrays, npy_arrays
from egocache.exchange.importing.exported import Exported
from egocache.pipeline.extraction.detectors import fresh_catalog
from egocache.pipeline.extraction.job import Job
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
        counts = f"imported {self.imported:,}, reused {self.reused:,}, failed {self.failed:,}"
        lines = [f"{self.recipe}, from {self.origin}: {counts} clips."]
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
    current, stamp = store.state().current, stamp_of(path)
    with store.workspace() as workspace, ExitStack() as files:
        catalog = fresh_catalog(store, workspace)
        source = _open(path, stage, rate_hz, catalog, files)
        digests, locations = source.recipe.files | {IMPORTED: remembered_digest(path)}, {IMPORTED: str(path.absolute())}
        recipe = msgspec.structs.replace(source.recipe, files=digests, locations=locations)
        lacking = [clip for clip in catalog.clips.values() if not standing(store, recipe, clip).group]
        missing = {clip.id: Job(clip, catalog.utterances[clip.id], [recipe]) for clip in lacking}
        built, failures, warnings = {}, {}, []
        with progress("Importing", len(missing), "clips") as advance:
            for index, (clip, job) in enumerate(missing.items()):
                try:
                    if steps := source.read(job.clip, job.utterances):
                        writer = EntryWriter(workspace / str(index), recipe, steps.tracks)
                        for piece in steps.pieces:
                            writer.append(piece)
                        job.seal(writer, recipe, IMPORTED, IMPORTED, steps.warnings)
                        built[clip] = writer.path
                        warnings += [f"clip {clip}: {text}" for text in steps.warnings]
                except UnusableClipError as error:
                    failures[clip] = f"{path.name} {error}"
                except ValueError as error:
                    raise InputError(f"{path} has unusable features for clip {clip}: {error}.") from None
                advance(1)
        if not built and len(missing) == len(catalog.clips):
            causes = some([f"clip {clip}: {cause}" for clip, cause in failures.items()], shown=3)
            raise InputError(f"No clip can be imported ({causes or f'{path} has none of those in the cache'}).")
        if stamp_of(path) != stamp:
            raise InputError(f"{path} changed while it was being read. Import it again once it is complete.")
        store.add_recipe(recipe)
        for clip, folder in built.items():
            missing[clip].commit(store, recipe, folder)
        for clip, cause in failures.items():
            missing[clip].fail(store, recipe, cause)
        store.choose([recipe])

    previous = current.get(stage, recipe.key)
    return ImportReport(
        recipe=recipe.name,
        origin=source.origin,
        imported=len(built),
        reused=len(catalog.clips) - len(missing),
        failed=len(failures),
        failures=failures,
        absent=[clip for clip in missing if clip not in built and clip not in failures],
        ignored=source.ignored,
        warnings=warnings,
        undo=None if previous == recipe.key else command("use", f"{stage}@{previous[:8]}", "--cache", store.root),
    )


def _open(path: Path, stage: str, rate_hz: float | None, catalog: Catalog, files: ExitStack) -> NamedArrays | Exported:
    """Either has a `recipe` that lacks only the file's digest, and `read`s one clip at a time."""
    if path.is_dir():
        return NamedArrays(path, npy_arrays(path), stage, rate_hz, catalog)
    try:
        file = files.enter_context(h5py.File(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read as HDF5 ({error}). Name an HDF5 file, or a folder of .npy.") from None
    if FORMAT_ATTRIBUTE in file.attrs:
        return Exported(file, stage, rate_hz, catalog)
    return NamedArrays(path, hdf5_arrays(file), stage, rate_hz, catalog)
