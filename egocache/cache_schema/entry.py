"""Entries: the output of one recipe for one clip, as a table of steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.sealed import TEXT, SealedGroup, SealedWriter
from egocache.cache_schema.timing import GRID_HZ, frame_at, frames_of
from egocache.support.arrays import Array
from egocache.support.errors import NotExtractedError

Rows = npt.NDArray[np.intp]

# A backbone may add steps at an utterance's edges. One that lies further out has a wrong time or track.
_SLACK_S, _SLACK_STEPS = 0.5, 2
_LONGEST_GAP_ROWS = 16


class NotFiniteError(ValueError):
    """Values that are NaN or infinite, or too large for their column's type."""


@dataclass(frozen=True)
class Steps:
    """Some rows of an entry. Where `present` is false, the columns hold zeros that mean nothing."""

    track: npt.NDArray[np.integer]  # [step], index into the entry's utterances or people
    time_s: npt.NDArray[np.float64]  # [step], clip seconds at which each step begins
    present: npt.NDArray[np.bool_]  # [step]
    columns: Mapping[str, Array]  # name -> [step, ...]

    __iter__ = None  # a stage that returns its Steps instead of yielding them gets a plain error

    def __getitem__(self, rows: Rows | slice | npt.NDArray[np.bool_]) -> "Steps":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Steps(self.track[rows], self.time_s[rows], self.present[rows], columns)


class EntryWriter:
    """Streams steps to disk, so memory does not grow with the clip's length."""

    def __init__(self, path: Path, recipe: Recipe, tracks: list[Span] | list[str]) -> None:
        self.path = path
        self._recipe = recipe
        self._tracks = tracks
        self._bounds_s = np.array([track[1:] for track in tracks if isinstance(track, Span)]).reshape(-1, 2) / 1000
        self._step_count = self._present_count = 0
        self._writer = SealedWriter(path)
        for name, dtype in ("track", "int32"), ("time", "float64"), ("present", "bool"):
            self._writer.declare(name, dtype, ["step"])
        for name, column in recipe.columns.items():
            self._writer.declare(name, column.dtype, ["step", *dict(column.axes)], column.shape)
        if recipe.tracks == "person":
            self._writer.add("track_speaker", TEXT, ["tracks"], tracks)
        else:
            for position, (name, dtype) in enumerate(zip(Span._fields, (TEXT, "int64", "int64"), strict=True)):
                self._writer.add(f"track_{name}", dtype, ["tracks"], [span[position] for span in tracks])

    def blank(self, count: int) -> dict[str, Array]:
        """Columns for this many steps, to fill in or to leave for masked ones."""
        return {
            name: np.zeros((count, *column.shape), object if column.dtype == TEXT else column.dtype)
            for name, column in self._recipe.columns.items()
        }

    def append(self, steps: Steps) -> Steps:
        """Store steps. Returns them as a reader will get them, which is what downstream stages must see."""
        steps = Steps(np.asarray(steps.track), np.asarray(steps.time_s), np.asarray(steps.present, bool), steps.columns)
        index = {"track": steps.track, "time": steps.time_s, "present": steps.present}
        for name, rows in index.items():
            if rows.shape != (steps.track.size,):
                raise ValueError(f"'{name}' has shape {list(rows.shape)}, not one value for each of the steps")
        self._check_places(steps)
        columns = {name: self._as_stored(name, steps) for name in self._recipe.columns}
        for name, rows in (index | columns).items():
            self._writer.append(name, rows)
        self._step_count += len(steps.track)
        self._present_count += int(steps.present.sum())
        return Steps(steps.track, steps.time_s, steps.present, columns)

    def _check_places(self, steps: Steps) -> None:
        """A misplaced step would be read as another utterance's, or never."""
        kind, count = self._recipe.tracks, len(self._tracks)
        if len(strays := steps.track[(steps.track < 0) | (steps.track >= count)]):
            raise ValueError(
                f"a step is on track {strays[0]}, and the clip has {count}: one for each {kind} (see `tracks`)"
            )
        if not np.isfinite(steps.time_s).all():
            raise ValueError("'time' is not finite")
        if kind == "utterance" and len(steps.track):
            start_s, end_s = self._bounds_s[steps.track].T
            slack_s = _SLACK_S + _SLACK_STEPS / (self._recipe.rate_hz or np.inf)
            is_outside = (steps.time_s < start_s - slack_s) | (steps.time_s > end_s + slack_s)
            if is_outside.any():
                row = is_outside.argmax()
                raise ValueError(
                    f"a step at {steps.time_s[row]:g} s belongs to the utterance from {start_s[row]:g} to "
                    f"{end_s[row]:g} s. Times are seconds from the start of the clip"
                )

    def _as_stored(self, name: str, steps: Steps) -> Array:
        if name not in steps.columns:
            raise ValueError(f"the declared column '{name}' is not among those given: {', '.join(steps.columns)}")
        dtype = self._recipe.columns[name].dtype
        with np.errstate(over="ignore"):
            rows = np.array(steps.columns[name], dtype=object if dtype == TEXT else dtype, ndmin=1)
        if len(rows) != len(steps.track):
            raise ValueError(f"'{name}' has {len(rows)} rows for {len(steps.track)} steps")
        rows[~steps.present] = "" if dtype == TEXT else 0
        if rows.dtype.kind == "f" and not np.isfinite(rows).all():
            raise NotFiniteError(f"'{name}' is not finite in {dtype}")
        return rows

    def seal(self, provenance: Mapping[str, object]) -> None:
        self._writer.seal({**provenance, "steps": self._step_count, "present_steps": self._present_count})


class Entry:
    """A committed entry. Opening it checks every byte once; after that, reading is plain slicing."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self._group = SealedGroup.checked(path)
        self.recipe = recipe
        self._track, self._time_s, self._present = map(self._group.read, ("track", "time", "present"))
        self._speakers = self._group.read("track_speaker")
        speakers = self._speakers.tolist()
        if recipe.tracks == "utterance":
            starts_ms, self._ends_ms = self._group.read("track_start_ms"), self._group.read("track_end_ms")
            speakers = list(map(Span, speakers, starts_ms.tolist(), self._ends_ms.tolist()))
            self._tracks_by_end = self._ends_ms.argsort()
        self.tracks: list[Span] | list[str] = speakers
        self._track_index = {track: index for index, track in enumerate(speakers)}
        self.rows_in_order = np.lexsort((self._time_s, self._track))
        self._track_starts = np.searchsorted(self._track[self.rows_in_order], np.arange(len(speakers) + 1))

    def __len__(self) -> int:
        return len(self._track)

    def rows_of(self, span: Span, in_force: bool = False) -> Rows:
        """An utterance's rows, in order of time: its own track, or its speaker's while it lasts.

        With `in_force`, or if the stage has no rate, a person's earlier step counts too while it is still in force.
        """
        track = self._track_index.get(span if self.recipe.tracks == "utterance" else span.speaker)
        if track is None:
            raise NotExtractedError(
                f"{self.recipe.name} does not cover speaker {span.speaker} from {span.start_ms / 1000:g} s. "
                "See its settings, or the file that it was imported from."
            )
        start, stop = self._track_starts[track : track + 2]
        if self.recipe.tracks == "person":
            frames = frames_of(span.start_ms, span.end_ms)
            first, stop = start + self._sorted_frames[start:stop].searchsorted((frames.start, frames.stop))
            if first > start and (in_force or not self.recipe.rate_hz):
                first -= self.end_times_s(self.rows_in_order[first - 1 : first])[0] > frames.start / GRID_HZ + 1e-9
            start = first
        return self.rows_in_order[start:stop]

    def rows_during(self, span: Span, in_force: bool = False) -> Rows:
        """A person's rows in an interval, in order of time; none for a stranger.

        An utterance that is still going on at the end is left out, as its features know how it went on.
        """
        if self.recipe.tracks == "person":
            return self.rows_of(span, in_force) if span.speaker in self._track_index else self.rows_in_order[:0]
        tracks = self._tracks_ending_in(span.start_ms, span.end_ms)
        tracks = tracks[self._speakers[tracks] == span.speaker]
        pieces = [self.rows_in_order[slice(*self._track_starts[track : track + 2])] for track in tracks]
        rows = np.concatenate([self.rows_in_order[:0], *pieces])
        rows = rows[self.end_times_s(rows) > span.start_ms / 1000 + 1e-9]
        return rows[self._time_s[rows].argsort(kind="stable")]

    def people_during(self, start_ms: int, end_ms: int) -> list[str]:
        """In order of name, everyone for whom `rows_during` may give rows, found without visiting the others."""
        if self.recipe.tracks == "utterance":
            return sorted(set(self._speakers[self._tracks_ending_in(start_ms, end_ms)]))
        step_s = 1 / self.recipe.rate_hz if self.recipe.rate_hz else np.inf
        rows = self.rows_between(start_ms / 1000 - step_s - 2 / GRID_HZ, end_ms / 1000 + 2 / GRID_HZ)
        return sorted(str(self.tracks[track]) for track in np.unique(self._track[rows]))

    def _tracks_ending_in(self, start_ms: int, end_ms: int) -> Rows:
        first, stop = self._ends_ms.searchsorted((start_ms, end_ms), side="right", sorter=self._tracks_by_end)
        return np.sort(self._tracks_by_end[first:stop])

    def end_times_s(self, rows: Rows) -> npt.NDArray[np.float64]:
        """When each step stops being in force."""
        if self.recipe.rate_hz:
            return self._time_s[rows] + 1 / self.recipe.rate_hz
        if self.recipe.tracks == "person":
            return np.full(len(rows), np.inf)
        return self._ends_ms[self._track[rows]] / 1000

    @cached_property
    def _rows_by_time(self) -> Rows:
        return self._time_s.argsort()

    @cached_property
    def _sorted_frames(self) -> npt.NDArray[np.int64]:
        return frame_at(self._time_s[self.rows_in_order])

    def rows_between(self, first_s: float, last_s: float) -> Rows:
        """Every track's rows in a closed interval of time."""
        first, stop = self._time_s.searchsorted((first_s, np.nextafter(last_s, np.inf)), sorter=self._rows_by_time)
        return np.sort(self._rows_by_time[first:stop])

    def present_count(self, rows: Rows) -> int:
        return int(self._present[rows].sum())

    def read(self, rows: Rows, columns: Sequence[str] | None = None) -> Steps:
        """These rows of the named columns, or of all."""
        names = self.recipe.columns if columns is None else columns
        start = int(rows[0]) if len(rows) else 0
        if rows.tobytes() == np.arange(start, start + len(rows)).tobytes():  # for so few, `==` takes far longer
            arrays = {name: self._group.read(name, start, start + len(rows)) for name in names}
        else:  # scattered rows: only short gaps are read through
            wanted, places = np.unique(rows, return_inverse=True)
            runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > _LONGEST_GAP_ROWS) + 1)
            pieces = {name: [self._group.read(name, r[0], r[-1] + 1)[r - r[0]] for r in runs] for name in names}
            arrays = {name: np.concatenate(own)[places] for name, own in pieces.items()}
        return Steps(self._track[rows], self._time_s[rows], self._present[rows], arrays)
