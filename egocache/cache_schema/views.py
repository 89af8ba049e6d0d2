"""Ways to read an utterance: with context, with other people, on a common rate, pooled, or as the turns before it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span
from egocache.cache_schema.entry import Entry, Rows
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.sealed import TEXT
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.support.arrays import Array
from egocache.support.errors import InputError

TURNS = "turns"  # the name in a batch of what `Turns` gives
SPEAKER, WEARER = 0, 1  # who spoke a turn; other people count on from there, the latest to begin speaking first

_MOST_CELLS = 100_000
_EPSILON = 1e-6  # in cells: a step that begins on a boundary belongs after it, despite float error


@dataclass(frozen=True)
class Features:
    """One stage's output for one utterance. With `View(people="all")`, each array has a person axis first."""

    values: Array  # [steps, dim]; zeros where not present
    times: npt.NDArray[np.float64]  # [steps], clip seconds at which each step begins
    present: npt.NDArray[np.bool_]  # [steps]; false where there was no face or no sound
    extras: dict[str, Array]  # the stage's other columns, each [steps, ...]
    people: tuple[str, ...] = ()  # who is on the person axis, if there is one

    def among(self, people: tuple[str, ...]) -> "Features":
        """With these people on the person axis. Those whom it lacks are masked."""
        if self.people in ((), people):
            return self
        places = [people.index(person) for person in self.people]

        def spread(array: Array) -> Array:
            result = np.zeros((len(people), *array.shape[1:]), array.dtype)
            result[places] = array
            return result

        extras = {name: spread(column) for name, column in self.extras.items()}
        times = self.times[:1].repeat(len(people), axis=0)
        return Features(spread(self.values), times, spread(self.present), extras, people)


@dataclass(frozen=True)
class View:
    """How to read a stage for an utterance. The default gives the speaker's own steps. None reaches past its end."""

    window_s: float | None = None  # read this many seconds up to the utterance's end instead
    people: Literal["speaker", "all"] = "speaker"  # "all": the speaker, then each other person who is present
    rate_hz: float | None = None  # faster streams are averaged onto this rate, and slower ones are repeated
    pool: Literal["mean", "max"] | None = None  # one step, from those that are present
    extras: tuple[str, ...] = ()  # numeric columns to give beside `values`

    def __post_init__(self) -> None:
        if self.people not in ("speaker", "all") or self.pool not in ("mean", "max", None):
            raise InputError(f"{self}: people is 'speaker' or 'all', and pool is 'mean', 'max' or None.")
        if self.people == "all" and not (self.rate_hz or self.pool):
            raise InputError(f"{self}: people='all' needs rate_hz or pool, so that everyone has the same steps.")
        if isinstance(self.extras, str):
            raise InputError(f"{self}: extras is a tuple of names, such as ({self.extras!r},).")
        sizes = [size for size in (self.window_s, self.rate_hz) if size is not None]
        if not (all(size > 0 for size in sizes) and math.prod(sizes) <= _MOST_CELLS):
            raise InputError(f"{self}: window_s and rate_hz must be positive, for at most {_MOST_CELLS:,} steps.")

    def check(self, recipe: Recipe, for_batches: bool = False) -> None:
        """Refuses columns that the recipe lacks, and a window that it would cut short."""
        needs_numbers = bool(for_batches or self.rate_hz or self.pool)
        usable = [name for name, column in recipe.columns.items() if column.dtype != TEXT or not needs_numbers]
        if lacking := sorted({"values", *self.extras} - set(usable)):
            kind = "numeric column" if needs_numbers else "column"
            raise InputError(
                f"{recipe.name} has no {kind} '{lacking[0]}' (it has: {', '.join(usable) or 'none'}). "
                "Choose another stage, or get text with a plain `cache.read`."
            )
        if not (self.window_s and recipe.tracks == "person"):
            return
        for source in recipe.lineage:
            if source.context_s and self.window_s > source.context_s:
                raise InputError(
                    f"{source.name} covers {source.context_s:g} s of context, not {self.window_s:g}. "
                    "Read a shorter window, or extract it with "
                    f"--set {source.stage}.{source.traits.context_setting}={self.window_s:g}."
                )

    def step_count(self, utterance_s: float = 0) -> int:
        """How many steps `rate_hz` gives. With a window, the utterance's length makes no difference."""
        return max(math.ceil((self.window_s or utterance_s) * (self.rate_hz or 0) - _EPSILON), 1)

    def read(self, entry: Entry, span: Span) -> Features:
        """An utterance's features from its clip's entry."""
        self.check(entry.recipe)
        own = self._read_person(entry, span, span.speaker)
        if self.people == "speaker":
            return own
        nearby = entry.people_during(self._start_ms(span), span.end_ms)
        others = ((name, self._read_person(entry, span, name)) for name in nearby if name != span.speaker)
        people = {span.speaker: own} | {name: other for name, other in others if other.present.any()}
        return Features(
            np.stack([person.values for person in people.values()]),
            np.stack([person.times for person in people.values()]),
            np.stack([person.present for person in people.values()]),
            {name: np.stack([person.extras[name] for person in people.values()]) for name in own.extras},
            tuple(people),
        )

    def _start_ms(self, span: Span) -> int:
        return span.start_ms if self.window_s is None else span.end_ms - round(self.window_s * 1000)

    def _read_person(self, entry: Entry, span: Span, person: str) -> Features:
        start_ms = self._start_ms(span)
        is_plain = self.window_s is None and person == span.speaker
        is_slower = (entry.recipe.rate_hz or 0) < (self.rate_hz or 0)
        rows = (entry.rows_of if is_plain else entry.rows_during)(Span(person, start_ms, span.end_ms), is_slower)
        steps = entry.read(rows, ["values", *self.extras])
        columns, times, present = dict(steps.columns), steps.time_s, steps.present
        if self.rate_hz:
            frames = frames_of(start_ms, span.end_ms)
            count = self.step_count(len(frames) / GRID_HZ)
            first_s = frames.stop / GRID_HZ - count / self.rate_hz if self.window_s else frames.start / GRID_HZ
            edges_s = times, entry.end_times_s(rows), np.array([start_ms, span.end_ms]) / 1000
            begin, end, (opens, closes) = ((edge_s - first_s) * self.rate_hz for edge_s in edges_s)
            if is_slower:  # a cell may reach past the interval, where an utterance's steps are no longer in force
                middles = (np.arange(count) + 0.5).clip(opens + _EPSILON, closes - _EPSILON)
                stops = np.searchsorted(begin, middles, side="right")
                is_in_force = np.r_[-np.inf, end][stops] > middles  # the last step to begin before each middle
                cells = _cells(stops - is_in_force, stops, present)
            else:  # the step in which an utterance begins is its own, while one before a window is not the window's
                edges = np.searchsorted(begin if self.window_s else begin.clip(min=0), np.arange(count + 1) - _EPSILON)
                cells = _cells(edges[:-1], edges[1:], present)
            present, times = np.array([len(cell) > 0 for cell in cells]), first_s + np.arange(count) / self.rate_hz
            columns = {name: _reduce(column, cells, "mean") for name, column in columns.items()}
        if self.pool:
            columns = {name: _reduce(column, [np.flatnonzero(present)], self.pool) for name, column in columns.items()}
            present, times = np.array([present.any()]), np.array([start_ms / 1000])
        return Features(columns.pop("values"), times, present, columns)


class Turns:
    """Who spoke when in one clip. It comes from the catalog, so it needs no stage, and it holds no label."""

    def __init__(self, spans: Sequence[Span], wearer: str) -> None:
        self._spans = sorted(spans, key=lambda span: (span.start_ms, span))
        self._index = {span: index for index, span in enumerate(self._spans)}
        self._times_ms = np.array([span[1:] for span in self._spans])
        self._wearer = wearer

    def before(self, span: Span, count: int) -> Features:
        """The utterance, and then the others that began before its end, latest first: `count` at most.

        `values` [turn, 3] are the start, the end and who spoke. Times are seconds from the utterance's end, and
        stop there.
        """
        own = self._index[span]
        begun = int(self._times_ms[:, 0].searchsorted(span.end_ms))
        rows = [own, *(row for row in range(begun - 1, max(begun - count, 0) - 1, -1) if row != own)][:count]
        # Two unknown speakers need not be one person.
        numbers = {self._wearer: WEARER} | ({} if span.speaker == UNKNOWN_SPEAKER else {span.speaker: SPEAKER})
        others: dict[str, int] = {}
        who = [
            numbers[speaker] if speaker in numbers else others.setdefault(speaker, WEARER + 1 + len(others))
            for speaker in (self._spans[row].speaker for row in rows[1:])
        ]
        relative_s = (self._times_ms[rows] - span.end_ms).clip(max=0) / 1000
        values = np.column_stack([relative_s, [SPEAKER, *who]]).astype(np.float32)
        return Features(values, self._times_ms[rows, 0] / 1000, np.ones(len(rows), dtype=bool), {})


def _cells(starts: Rows, stops: Rows, present: npt.NDArray[np.bool_]) -> list[Rows]:
    """For each run of steps, those that are present."""
    kept = np.flatnonzero(present)
    return [kept[start:stop] for start, stop in kept.searchsorted(np.column_stack([starts, stops]))]


def _reduce(column: Array, cells: Sequence[Rows], how: Literal["mean", "max"]) -> Array:
    """A row for each cell; zeros for an empty one."""
    sizes = np.array([len(cell) for cell in cells])
    steps, is_filled = column[np.concatenate(cells)], sizes > 0
    if sizes.max() > 1:  # otherwise there is nothing to combine, and the stored type will do
        combine = np.maximum if how == "max" else np.add
        steps = combine.reduceat(steps.astype(np.float32), (sizes.cumsum() - sizes)[is_filled])
        if how == "mean":
            steps = (steps.T / sizes[is_filled]).T.astype(np.float32)
    result = np.zeros((len(cells), *column.shape[1:]), steps.dtype)
    result[is_filled] = steps
    return result
