"""Arrays named by utterance id or by clip, in an HDF5 file or a folder of .npy files. Nothing is unpickled."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import h5py
import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Facet, Span, Utterance, utterance_id
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column, Recipe
from egocache.exchange.hdf5 import PIECE_STEPS
from egocache.pipeline.media.container import stated_duration_s
from egocache.support.arrays import Array
from egocache.support.digests import visible_files
from egocache.support.errors import InputError, MediaError
from egocache.support.terminal import some

READS: tuple[Facet, ...] = ("id", "media", "spans")  # an imported entry goes stale with these, as a computed one would
MAX_STEP_VALUES, _MAX_RATE_HZ = 1 << 16, 1000
# Backbones lose or add steps at the edges. An array further than this from its utterance's length is a mistake.
_SLACK_STEPS, _SLACK_S = 2, 0.25
_CLIP_SLACK_S, _CLIP_SLACK_SHARE = 1, 0.02  # a file's sound and picture differ a little in length
_SUSPECT_RATIO = 1.5  # of an array's length to the last utterance's end, where no video says how long the clip is

Opener = Callable[[], Array]  # gives something that slices like an array, without reading it


class ClipSteps(NamedTuple):
    tracks: list[Span] | list[str]
    pieces: Iterator[Steps]
    warnings: list[str]


class UnusableClipError(Exception):
    """The file has features for this clip, but they do not fit it. The other clips are still imported."""


def npy_arrays(folder: Path) -> dict[str, Opener]:
    files = [file for file in visible_files(folder) if file.suffix == ".npy"]
    return {file.relative_to(folder).as_posix().removesuffix(".npy"): partial(_open_npy, file) for file in files}


def _open_npy(path: Path) -> Array:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"{path} is not a whole array of numbers ({error}). Save it with numpy.save.") from None


def hdf5_arrays(file: h5py.File) -> dict[str, Opener]:
    """A slash in an id makes groups, so an array's name is its whole path."""
    names: list[str] = []
    file.visit(names.append)
    return {name: partial(open_dataset, file, name) for name in names if isinstance(file[name], h5py.Dataset)}


def open_dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    """Refuses data that the file's digest would not cover, and data never written, which HDF5 reads as zeros."""
    dataset = group[name]
    if dataset.shape is None or dataset.file != group.file or dataset.external or dataset.is_virtual:
        raise InputError(f"{group.file.filename} does not itself hold the data of '{name}'. Copy the data into it.")
    if dataset.size and dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
        raise InputError(f"{group.file.filename}: '{name}' was never written in full. Compute it again.")
    return dataset


class NamedArrays:
    """With a rate, the arrays are [steps, dim] from the start of their utterance or clip. Without, they are [dim]."""

    def __init__(
        self, path: Path, openers: Mapping[str, Opener], stage: str, rate_hz: float | None, catalog: Catalog
    ) -> None:
        if rate_hz is not None and not 0 < rate_hz <= _MAX_RATE_HZ:
            raise InputError(f"--rate-hz {rate_hz:g}: give a rate above 0, up to {_MAX_RATE_HZ}.")
        self._path, self._rate_hz, self._slack_steps = path, rate_hz, max(_SLACK_STEPS, _SLACK_S * (rate_hz or 0))
        ids = [utterance_id(clip, span) for clip, rows in catalog.utterances.items() for span, *_ in rows]
        known = {*ids, *catalog.clips}
        names = {name: name if name in known else unquote(name) for name in openers}
        self.ignored = sorted(name for name in names if names[name] not in known)
        self._openers = {names[name]: opener for name, opener in openers.items() if names[name] in known}
        if not self._openers:
            raise InputError(
                f"{path} has no array named after an utterance or a clip (it has: {some(self.ignored) or 'none'}). "
                f"Use ids from `cache.utterances`, such as: {some([*ids[:1], *list(catalog.clips)[:1]])}."
            )
        if len(self._openers) + len(self.ignored) < len(openers):
            raise InputError(f"{path} has two arrays for one id, once with percent-escapes. Keep one of them.")
        self._by_clip = bool(self._openers.keys() & catalog.clips.keys())
        if self._by_clip and self._openers.keys() - catalog.clips.keys():
            raise InputError(f"{path} names some arrays after clips and others after utterances. Use one kind.")
        if self._by_clip and rate_hz is None:
            raise InputError(f"{path} has an array for each clip. Give their steps per second with --rate-hz.")
        self.origin = f"{len(self._openers):,} arrays named by {'clip' if self._by_clip else 'utterance'}"
        self._column = self._common_column()
        self.recipe = Recipe(
            stage=stage,
            version=1,
            settings={},
            files={},
            upstream={},
            reads=READS,
            tracks="utterance",
            rate_hz=rate_hz,
            columns={"values": self._column},
        )

    def _common_column(self) -> Column:
        """Values stay in float16 only if they come in it: nothing is known of the precision that they need."""
        widths, is_half = {}, True
        for name, opener in self._openers.items():
            widths[self._width_of(name, array := opener())] = name
            is_half &= array.dtype == np.float16
        if len(widths) > 1:
            examples = some([f"{width} in '{name}'" for width, name in widths.items()], shown=3)
            raise InputError(f"{self._path} has features of several sizes ({examples}). Arrays are [steps, dim].")
        return Column.of("float16" if is_half else "float32", feature=next(iter(widths)))

    def _width_of(self, name: str, array: Array) -> int:
        found = f"{self._path}: '{name}' has shape {list(array.shape)}"
        if array.dtype.kind not in "biuf":
            raise InputError(f"{self._path}: '{name}' holds {array.dtype}. Only real numbers can be imported.")
        if not (array.ndim in (1, 2) if self._rate_hz else array.shape[:-1] in ((), (1,))):
            raise InputError(f"{found}. Arrays are [dim], or [steps, dim] given their steps per second with --rate-hz.")
        width = math.prod(array.shape[1:] if self._rate_hz else array.shape)
        if not 0 < width <= MAX_STEP_VALUES:
            raise InputError(f"{found}. A step may hold from 1 to {MAX_STEP_VALUES:,} values.")
        return width

    def read(self, clip: Clip, utterances: list[Utterance]) -> ClipSteps | None:
        """None if the file has nothing for this clip."""
        spans = [span for span, *_ in utterances]
        if self._by_clip:
            return self._cut_clip(clip, spans) if clip.id in self._openers else None
        names = {span: name for span in spans if (name := utterance_id(clip.id, span)) in self._openers}
        # Reading any other utterance that the file lacks is an error.
        others = [u for u in utterances if u.span.speaker not in (clip.wearer, UNKNOWN_SPEAKER)]
        needed = [u for u in others if u.label is not None] or others
        lacking = [utterance_id(clip.id, u.span) for u in needed if u.span not in names]
        if lacking and names:
            raise UnusableClipError(f"has no array for {some(lacking, shown=2)}")
        pieces = (piece for track, item in enumerate(names.items()) for piece in self._utterance(track, *item))
        return None if lacking else ClipSteps(list(names), pieces, warnings=[])

    def _utterance(self, track: int, span: Span, name: str) -> Iterator[Steps]:
        array, duration_s = self._openers[name](), (span.end_ms - span.start_ms) / 1000
        if not self._rate_hz:
            array = np.asarray(array).reshape(1, -1)
        elif abs(len(array) - duration_s * self._rate_hz) > self._slack_steps:
            raise InputError(
                f"{self._path}: '{name}' has {len(array):,} steps, but {duration_s:g} s at {self._rate_hz:g} Hz is "
                f"{duration_s * self._rate_hz:,.0f}. Check --rate-hz, and cut off any padding."
            )
        return self._pieces(name, array, track, range(max(len(array), 1)), span.start_ms / 1000)

    def _cut_clip(self, clip: Clip, spans: list[Span]) -> ClipSteps:
        """Each utterance gets the steps that it overlaps. A length that suggests a wrong rate is refused or noted."""
        array, rate_hz = self._openers[clip.id](), self._rate_hz or 1
        runs = [overlapping(span, rate_hz) for span in spans]
        array_s, clip_s = len(array) / rate_hz, _length_s(clip)
        spoken_s = max((span.end_ms / 1000 for span in spans), default=math.inf)
        slack_s = max(_CLIP_SLACK_S, _CLIP_SLACK_SHARE * clip_s, _SLACK_STEPS / rate_hz)
        if clip_s and array_s > clip_s + slack_s:
            raise InputError(
                f"{self._path}: '{clip.id}' lasts {array_s:.1f} s at {rate_hz:g} Hz, and its clip "
                f"{clip_s:.1f} s. Check --rate-hz, and cut off any padding."
            )
        cause = ""
        if late := sum(run.stop - len(array) > self._slack_steps for run in runs):
            cause = f"so {late} utterances are masked from there on"
        elif array_s < clip_s - slack_s:
            cause = f"and the clip at {clip_s:.1f} s"
        elif not clip_s and array_s > _SUSPECT_RATIO * spoken_s + slack_s:
            cause = f"and its last utterance at {spoken_s:.1f} s"
        pieces = (piece for track, run in enumerate(runs) for piece in self._pieces(clip.id, array, track, run, 0))
        warnings = [f"its array ends at {array_s:.1f} s, {cause}; check --rate-hz"] if cause else []
        return ClipSteps(spans, pieces, warnings)

    def _pieces(self, name: str, array: Array, track: int, run: range, zero_s: float) -> Iterator[Steps]:
        """These rows of an array that begins at `zero_s`. Those that are all NaN, or past its end, are masked."""
        for first in run[::PIECE_STEPS]:
            stop = min(first + PIECE_STEPS, run.stop)
            values = np.full((stop - first, *self._column.shape), np.nan, dtype=self._column.dtype)
            rows = array[first:stop].reshape(-1, *self._column.shape)
            with np.errstate(over="ignore"):
                values[: len(rows)] = rows
            present = ~np.isnan(values).all(axis=1)
            if not np.isfinite(values[present]).all():
                raise InputError(f"{self._path}: '{name}' is not finite. To mask a step, make all of it NaN.")
            time_s = zero_s + np.arange(first, stop) / (self._rate_hz or 1)
            yield Steps(np.full(len(time_s), track), time_s, present, {"values": values})


def _length_s(clip: Clip) -> float:
    """The clip's length, or 0 if it has no video that can be read."""
    with suppress(MediaError):
        if clip.media:
            return clip.media.duration_s or max(stated_duration_s(clip.media) - clip.media.offset_s, 0)
    return 0


def overlapping(span: Span, rate_hz: float) -> range:
    """The steps that a span overlaps, and at least one. As in `frames_of`, each end moves inwards by 0.5 ms."""
    first = math.floor((span.start_ms + 0.5) * rate_hz / 1000)
    return range(first, max(math.ceil((span.end_ms - 0.5) * rate_hz / 1000), first + 1))
