"""One stage of a file that `egocache export` wrote. The file is checked like any other input."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any

import h5py
import msgspec
import numpy as np

from egocache.cache_schema.annotations import Span, Utterance
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.sealed import TEXT
from egocache.exchange.hdf5 import FORMAT, FORMAT_ATTRIBUTE, PIECE_STEPS, known_facets, step_columns
from egocache.exchange.importing.arrays import MAX_STEP_VALUES, READS, ClipSteps, UnusableClipError, open_dataset
from egocache.support.errors import InputError
from egocache.support.settings import suggest


class Exported:
    """Reads the stage of this name. If the file has just one stage, it reads that one, under this name."""

    def __init__(self, file: h5py.File, stage: str, rate_hz: float | None, catalog: Catalog) -> None:
        try:
            if (found := file.attrs[FORMAT_ATTRIBUTE]) > FORMAT:
                raise InputError(f"{file.filename} is an export of format {found}. Upgrade egocache to read it.")
            names = list(file["stages"])
            if stage not in names and len(names) != 1:
                raise InputError(f"{file.filename} has no stage '{stage}'. {suggest(stage, names)}")
            group = file["stages"][stage if stage in names else names[0]]
            original = msgspec.json.decode(group.attrs["recipe"], type=Recipe)
            self._read_index(file, group, original)
        except (KeyError, TypeError, ValueError, IndexError, msgspec.DecodeError) as error:
            raise InputError(f"{file.filename} is damaged or was edited ({error}). Export it again.") from None
        if rate_hz not in (None, original.rate_hz):
            raise InputError(f"{file.filename} records the rate of {original.stage}. Leave out --rate-hz.")
        self.origin = f"an export of {original.name}"
        self.ignored = sorted(self._facets.keys() - catalog.clips.keys())
        # The result has no upstream, so it takes over what its lineage read and what its weights saw.
        seen = [recipe.fitted_on for recipe in original.lineage if recipe.fitted_on]
        self.recipe = msgspec.structs.replace(
            original,
            stage=stage,
            upstream={},
            declared=original.traits,
            reads=tuple(sorted({*READS, *(facet for recipe in original.lineage for facet in recipe.reads)})),
            fitted_on=reduce(or_, seen) if seen else None,
        )

    def _read_index(self, file: h5py.File, group: h5py.Group, recipe: Recipe) -> None:
        layout = step_columns(recipe)
        if "values" not in layout or not all(name.isidentifier() for name in layout):  # they become folders
            raise ValueError(f"its columns are named {list(layout)}")
        self._arrays = {name: open_dataset(group, f"steps/{name}") for name in layout}
        step_count = len(self._arrays["time"])
        for name, column in layout.items():
            array, dtype, shape = self._arrays[name], column.dtype, column.shape
            has_type = array.dtype == (object if dtype == TEXT else dtype) and array.dtype.kind in "biufO"
            if not has_type or array.shape != (step_count, *shape) or math.prod(shape) > MAX_STEP_VALUES:
                raise ValueError(f"'{name}' is {array.dtype} {list(array.shape)}")
            if dtype == TEXT:
                self._arrays[name] = array.asstr()

        ids = _column(file, "clips/id")
        self._facets = dict(zip(ids, (dict(json.loads(text)) for text in _column(file, "clips/digests")), strict=True))
        self._tracks: dict[str, dict[Span, range]] = defaultdict(dict)
        columns = (_column(group, f"tracks/{name}") for name in ("clip", "first", "stop", *Span._fields))
        for clip, first, stop, *span in zip(*columns, strict=True):
            if not 0 <= first <= stop <= step_count:
                raise ValueError(f"a track has steps {first} to {stop} of {step_count}")
            self._tracks[ids[clip]][Span(*span)] = range(first, stop)

    def read(self, clip: Clip, utterances: list[Utterance]) -> ClipSteps | None:
        if clip.id not in self._facets:
            return None
        then, now = self._facets[clip.id], known_facets(clip)
        if changed := [f for f in self.recipe.reads if f in then and f in now and then[f] != now[f]]:
            raise UnusableClipError(f"was exported when the clip had other {' and '.join(changed)}")
        tracks = self._tracks[clip.id]
        names = [span.speaker for span in tracks] if self.recipe.tracks == "person" else list(tracks)
        return ClipSteps(names, self._pieces(tracks), warnings=[])

    def _pieces(self, tracks: dict[Span, range]) -> Iterator[Steps]:
        for track, run in enumerate(tracks.values()):
            for first in run[::PIECE_STEPS]:
                rows = slice(first, min(first + PIECE_STEPS, run.stop))
                columns = {name: array[rows] for name, array in self._arrays.items()}
                time_s, present = columns.pop("time"), columns.pop("present")
                yield Steps(np.full(len(time_s), track), time_s, present, columns)


def _column(group: h5py.Group, name: str) -> list[Any]:
    dataset = open_dataset(group, name)
    return list((dataset.asstr() if dataset.dtype == object else dataset)[:].tolist())
