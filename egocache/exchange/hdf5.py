"""A cache's features as one HDF5 file, which appears whole or not at all. docs/exchange.md gives the layout.

Ids are values in the file, never names of its groups, so they may hold any character.
"""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np
from rich.filesize import decimal

from egocache.cache_schema.annotations import Facet, Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import clips_in
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.entry import Entry, Rows
from egocache.cache_schema.recipe import IMPORTED, Column, Recipe
from egocache.cache_schema.sealed import TEXT
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.outputs import Output
from egocache.support.terminal import log, progress, some

FORMAT_ATTRIBUTE, FORMAT = "egocache_export", 1
PIECE_STEPS = 4096
_CLIP_COLUMNS = dict.fromkeys(("id", "split", "group", "wearer", "digests"), TEXT)
_UTTERANCE_COLUMNS = dict.fromkeys(("id", "clip", "speaker", "split", "group", "text"), TEXT)
_UTTERANCE_COLUMNS |= {"start": "float64", "end": "float64", "label": "int8", "by_wearer": "bool"}
_TRACK_COLUMNS = dict.fromkeys(("clip", "first", "stop", *Span._fields), "int64") | {"speaker": TEXT}


@dataclass(frozen=True)
class ExportReport:
    path: str
    recipes: list[str]
    clips: int
    utterances: int
    size_bytes: int
    skipped_clips: list[str]

    def describe(self) -> str:
        text = (
            f"Wrote {self.path} ({decimal(self.size_bytes)}): {', '.join(self.recipes)} for "
            f"{self.clips:,} clips and {self.utterances:,} utterances."
        )
        if self.skipped_clips:
            text += f"\nLeft out clips with incomplete features: {some(self.skipped_clips)}."
        return text


def export_hdf5(
    cache: Cache, out: Path, stages: Sequence[str], splits: Sequence[str], skip_incomplete: bool
) -> ExportReport:
    """Write these stages' features for these splits. No `stages` means every current one, and no `splits` all clips."""
    for recipe in cache.store.recipes():
        if out.exists() and Path(recipe.locations.get(IMPORTED, "/")).resolve() == out.resolve():
            raise InputError(f"{out} is what {recipe.name} was imported from, and may hold more. Choose another name.")
    output = Output(out, f"features from {cache.store.root}", "the export")
    wanted = clips_in(cache.catalog, splits)
    recipes = _choose_recipes(cache, stages, wanted)
    ready = cache.complete_clips(recipes, wanted, skip_incomplete)
    clips = list(map(cache.clip, ready))
    utterances = cache.utterances[cache.utterances["clip"].isin(ready)].fillna({"label": -1})
    with (
        output.writing() as partial,
        _GuardedFile(partial, "w+") as target,
        h5py.File(target, "w") as file,
        progress("Exporting", len(clips) * len(recipes), "entries") as advance,
    ):
        file.attrs[FORMAT_ATTRIBUTE] = FORMAT
        rows = [(clip.id, clip.split, clip.group, clip.wearer, json.dumps(known_facets(clip))) for clip in clips]
        _write_table(file.create_group("clips"), _CLIP_COLUMNS, rows)
        _write_table(file.create_group("utterances"), _UTTERANCE_COLUMNS, utterances[[*_UTTERANCE_COLUMNS]].to_numpy())
        for recipe in recipes:
            for _ in _write_stage(file.create_group(f"stages/{recipe.stage}"), cache, recipe, clips):
                target.raise_if_failed()
                advance(1)
    names, skipped = [recipe.name for recipe in recipes], sorted({*wanted} - {*ready})
    return ExportReport(str(out), names, len(clips), len(utterances), out.stat().st_size, skipped)


class _GuardedFile(io.FileIO):
    """Hides a failed write from HDF5, which would crash the process when it closed the file, and raises it later."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return 0

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def __exit__(self, *_: object) -> None:
        self.close()
        self.raise_if_failed()


def step_columns(recipe: Recipe) -> dict[str, Column]:
    return recipe.columns | {"time": Column("float64"), "present": Column("bool")}


def known_facets(clip: Clip) -> dict[Facet, str]:
    """The digests by which an import checks that a clip is the same. Lacking its video or boxes is no change."""
    unknown = () if clip.media and clip.media.digest else ("media", "framing")
    return {facet: digest for facet, digest in clip.facets.items() if digest and facet not in unknown}


def _choose_recipes(cache: Cache, stages: Sequence[str], clip_ids: list[str]) -> list[Recipe]:
    outside_train = [clip for clip in clip_ids if cache.catalog.clips[clip].split != "train"]
    by_stage: dict[str, Recipe] = {}
    for recipe in map(cache.recipe, stages or cache.stages):
        if not stages and recipe.is_detection:
            continue
        if not stages and recipe.traits.role == "training noise" and cache.gaps(recipe, outside_train):
            log.info("Leaving out %s, which covers the train split only. It comes with --split train.", recipe.name)
        elif (first := by_stage.setdefault(recipe.stage, recipe)).key != recipe.key:
            raise InputError(f"A file holds one recipe of a stage. Export {first.name} and {recipe.name} apart.")
    if not by_stage:
        raise NotExtractedError(f"{cache.store.root} has no features to export. Run `egocache extract` first.")
    return list(by_stage.values())


def _write_stage(group: h5py.Group, cache: Cache, recipe: Recipe, clips: list[Clip]) -> Iterator[None]:
    """Write one stage, yielding after each clip. Steps go by clip, track and time, so an utterance is one slice."""
    group.attrs["recipe"] = msgspec.json.encode(recipe).decode()
    entries = [cache.entry(recipe, clip.id) for clip in clips]
    step_count = sum(map(len, entries))
    arrays = {
        name: group.create_dataset(f"steps/{name}", (step_count, *column.shape), _stored_type(column.dtype))
        for name, column in step_columns(recipe).items()
    }
    tracks: list[tuple[object, ...]] = []
    slices: list[tuple[int, int]] = []
    written = 0
    for index, (clip, entry) in enumerate(zip(clips, entries, strict=True)):
        positions = written + np.argsort(entry.rows_in_order)  # of each of the entry's rows, in the file
        slices += [_slice_of(entry, span, positions) for span, *_ in cache.catalog.utterances[clip.id]]
        bounds = written + entry.read(entry.rows_in_order, []).track.searchsorted(np.arange(len(entry.tracks) + 1))
        for track, first, stop in zip(entry.tracks, bounds[:-1], bounds[1:], strict=True):
            tracks.append((index, first, stop, *(track if isinstance(track, Span) else (track, -1, -1))))
        for start in range(0, len(entry), PIECE_STEPS):
            steps = entry.read(entry.rows_in_order[start : start + PIECE_STEPS])
            for name, values in {"time": steps.time_s, "present": steps.present, **steps.columns}.items():
                _put(arrays[name], written + start, values)
        written += len(entry)
        yield
    group["slices"] = np.array(slices, dtype=np.int64).reshape(-1, 2)
    _write_table(group.create_group("tracks"), _TRACK_COLUMNS, tracks)


def _slice_of(entry: Entry, span: Span, positions: Rows) -> tuple[int, int]:
    try:
        rows = entry.rows_of(span)
    except NotExtractedError:
        return -1, -1
    return (positions[rows[0]], positions[rows[-1]] + 1) if len(rows) else (0, 0)


def _write_table(group: h5py.Group, dtypes: Mapping[str, str], rows: Sequence[Sequence[object]] | np.ndarray) -> None:
    for position, (name, dtype) in enumerate(dtypes.items()):
        array = group.create_dataset(name, (len(rows),), _stored_type(dtype))
        _put(array, 0, np.array([row[position] for row in rows], dtype=array.dtype))


def _stored_type(dtype: str) -> np.dtype:
    return h5py.string_dtype() if dtype == TEXT else np.dtype(dtype)


def _put(array: h5py.Dataset, first: int, values: np.ndarray) -> None:
    if values.dtype == object and (text := next((text for text in values.flat if "\0" in text), None)):
        raise InputError(f"HDF5 cannot hold the NUL character in {text!r}. Remove it from the dataset, and ingest.")
    if values.size:
        array[first : first + len(values)] = values
