"""Ways to read a stage for an utterance: with context, with other people, on a common rate, or pooled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Entry, Rows
from egocache.cache_schema.sealed import Array
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.support.errors import InputError

_MOST_CELLS = 100_000
_EPSILON = 1e-6  # in cells: a step that begins on a boundary belongs after it, despite float error


@dataclass(frozen=True)
class Features:
    """One stage's output for one utterance. With `View(people="all")`, each array has a person axis first."""

    values: Array  # [steps, dim]; zeros where not present
    times: npt.NDArray[np.float64]  # [steps], clip seconds at which each step begins
    present: npt.NDArray[np.bool_]  # [steps]; false where there was no face or no sound
    extras: dict[str, Array]  # the stage's other columns, each [steps, ...]


@dataclass(frozen=True)
class View:
    """The default is the speaker's own steps through the utterance. No view reaches past its end."""

    window_s: float | None = None  # read this many seconds up to the utterance's end instead
    people: Literal["speaker", "all"] = "speaker"  # "all": the speaker, then each other person who is present
    rate_hz: float | None = None  # faster streams are averaged onto this rate, and slower ones are held
    pool: Literal["mean", "max"] | None = None  # one step, from those that are present
    extras: tuple[str, ...] = ()  # numeric columns to give beside `values`

    def __post_init__(self) -> None:
        if self.people not in ("speaker", "all") or self.pool not in ("mean", "max", None):
            raise InputError(f"{self}: people is 'speaker' or 'all', and pool is 'mean', 'max' or None.")
        if self.people == "all" and not (self.rate_hz or self.pool):
            raise InputError(f"{self}: people='all' needs rate_hz or pool, so that everyone has the same steps.")
        sizes = [size for size in (self.window_s, self.rate_hz) if size is not None]
        if not (all(size > 0 for size in sizes) and math.prod(sizes) <= _MOST_CELLS):
            raise InputError(f"{self}: window_s and rate_hz must be positive, for at most {_MOST_CELLS:,} steps.")

    def read(self, entry: Entry, span: Span) -> Features:
        own = self._read_person(entry, span, span.speaker)
        if self.people == "speaker":
            return own
        others = (self._read_person(entry, span, person) for person in entry.people if person != span.speaker)
        people = [own, *(other for other in others if other.present.any())]
        values, times, present = (
            np.stack([getattr(p, name) for p in people]) for name in ("values", "times", "present")
        )
        return Features(
            values, times, present, {name: np.stack([p.extras[name] for p in people]) for name in own.extras}
        )

    def _read_person(self, entry: Entry, span: Span, person: str) -> Features:
        start_ms = span.start_ms if self.window_s is None else span.end_ms - round(self.window_s * 1000)
        is_plain = self.window_s is None and person == span.speaker
        rows = entry.rows_of(span) if is_plain else entry.rows_during(Span(person, start_ms, span.end_ms))
        steps = entry.read(rows, ["values", *self.extras])
        columns, times, present = dict(steps.columns), steps.time_s, steps.present
        if self.rate_hz:
            frames = frames_of(start_ms, span.end_ms)
            count = math.ceil((self.window_s or len(frames) / GRID_HZ) * self.rate_hz - _EPSILON)
            first_s = frames.stop / GRID_HZ - count / self.rate_hz if self.window_s else frames.start / GRID_HZ
            begin, end = ((edge_s - first_s) * self.rate_hz for edge_s in (times, entry.end_times_s(rows)))
            is_held = (entry.recipe.rate_hz or 0) < self.rate_hz
            cells = _cells(begin, end if is_held else None, present, count)
            present, times = np.array([len(cell) > 0 for cell in cells]), first_s + np.arange(count) / self.rate_hz
            columns = {name: _reduce(column, cells, "mean") for name, column in columns.items()}
        if self.pool:
            columns = {name: _reduce(column, [np.flatnonzero(present)], self.pool) for name, column in columns.items()}
            present, times = np.array([present.any()]), np.array([start_ms / 1000])
        return Features(columns.pop("values"), times, present, columns)


def _cells(begin: Array, end: Array | None, present: npt.NDArray[np.bool_], count: int) -> list[Rows]:
    """For each cell, the present steps that begin in it or, if `end` is given, the one in force at its middle."""
    if end is None:
        edges = np.searchsorted(begin, np.arange(count + 1) - _EPSILON)
        starts, stops = np.r_[0, edges[1:-1]], edges[1:]
    else:
        middles = np.arange(count) + 0.5
        stops = np.searchsorted(begin, middles, side="right")
        starts = np.where(np.r_[-np.inf, end][stops] > middles, stops - 1, stops)
    kept = np.flatnonzero(present)
    return [kept[start:stop] for start, stop in kept.searchsorted(np.column_stack([starts, stops]))]


def _reduce(column: Array, cells: Sequence[Rows], how: Literal["mean", "max"]) -> Array:
    """A row for each cell; zeros for an empty one."""
    sizes = np.array([len(cell) for cell in cells])
    if sizes.max() <= 1:  # nothing to combine, so the stored type will do
        result = np.zeros((len(cells), *column.shape[1:]), column.dtype)
        result[sizes > 0] = column[np.concatenate(cells)]
        return result
    result = np.zeros((len(cells), *column.shape[1:]), np.float32)
    steps, starts = column[np.concatenate(cells)].astype(np.float32), (sizes.cumsum() - sizes)[sizes > 0]
    if how == "max":
        result[sizes > 0] = np.maximum.reduceat(steps, starts)
    else:
        result[sizes > 0] = (np.add.reduceat(steps, starts).T / sizes[sizes > 0]).T
    return result
