"""What is known about a clip before any stage runs, in the rounded form that keys are made from."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.timing import GRID_HZ

UNKNOWN_SPEAKER = "-1"
MAX_GAP_S = 0.5

# The parts of a clip that a stage can read. Labels and splits are not among them. `picture` and `sound` say how the
# media is decoded, where that is not the ordinary way; they follow from reading `media`.
Facet = Literal["id", "media", "picture", "sound", "framing", "spans", "wearer", "text", "faces", "bodies"]


class Span(NamedTuple):
    """Who spoke when: all that a stage may know of an utterance, besides its text."""

    speaker: str
    start_ms: int
    end_ms: int


class Utterance(NamedTuple):
    span: Span
    text: str = ""
    label: int | None = None  # None: context only


def utterance_id(clip: str, span: Span) -> str:
    """`clip:speaker:start-end`. Colons in the speaker are escaped, so no two utterances share an id."""
    speaker = span.speaker.replace("%", "%25").replace(":", "%3A")
    return f"{clip}:{speaker}:{span.start_ms}-{span.end_ms}"


@dataclass(frozen=True)
class Boxes:
    """Boxes of one kind in one clip, sorted by person and time. Build them with `Boxes.of`."""

    people: tuple[str, ...]
    person: npt.NDArray[np.int32]  # [box], index into `people`
    time_ms: npt.NDArray[np.int64]  # [box]
    xywh: npt.NDArray[np.float32]  # [box, 4], pixels of the upright picture

    @classmethod
    def of(cls, person: npt.ArrayLike = (), time_s: npt.ArrayLike = (), xywh: npt.ArrayLike = ()) -> Self:
        """Round (1 ms, 0.01 px) and sort. Of a person's boxes at one time, the first given is kept."""
        people, index = np.unique(np.asarray(person, dtype=str), return_inverse=True)
        time_ms = np.rint(np.asarray(time_s, dtype=np.float64) * 1000).astype(np.int64)
        order = np.lexsort((time_ms, index))
        is_first = np.ones(len(order), dtype=bool)
        is_first[1:] = (np.diff(index[order]) != 0) | (np.diff(time_ms[order]) != 0)
        kept = order[is_first]
        pixels = np.asarray(xywh, dtype=np.float64).reshape(-1, 4)[kept].round(2) + 0.0  # no -0.0
        return cls(tuple(people.tolist()), index[kept].astype(np.int32), time_ms[kept], pixels.astype(np.float32))

    def __len__(self) -> int:
        return len(self.time_ms)

    def people_near(self, frames: range, max_gap_s: float = MAX_GAP_S) -> list[str]:
        """Everyone for whom `at` may give a box in these frames, found without visiting the others."""
        reach_s = max_gap_s + 1 / GRID_HZ
        bounds_ms = np.rint([1000 * (frames.start / GRID_HZ - reach_s), 1000 * (frames.stop / GRID_HZ + reach_s)])
        near = self._by_time[slice(*self.time_ms.searchsorted(bounds_ms.astype(np.int64), sorter=self._by_time))]
        return [self.people[index] for index in np.unique(self.person[near])]

    @cached_property
    def _by_time(self) -> npt.NDArray[np.intp]:
        return self.time_ms.argsort()

    def at(self, person: str, frames: npt.NDArray[np.int64], max_gap_s: float = MAX_GAP_S) -> npt.NDArray[np.float64]:
        """A person's box at each frame, [frame, 4]; NaN where there is none.

        Boxes are interpolated across gaps of up to `max_gap_s`. Beside a longer gap, a box holds for its
        nearest frame only: anything more would invent a face.
        """
        index = bisect_left(self.people, person)
        is_known = self.people[index : index + 1] == (person,)
        own = slice(*self.person.searchsorted(np.array([index, index + is_known], dtype=np.int32)))
        known_ms, known = self.time_ms[own], self.xywh[own]
        result = np.full((len(frames), 4), np.nan)
        if not len(known):
            return result
        wanted_ms = np.rint(frames * 1000 / GRID_HZ).astype(np.int64)
        after = np.searchsorted(known_ms, wanted_ms).clip(max=len(known) - 1)
        before = (after - 1).clip(min=0)
        nearest = np.where(wanted_ms - known_ms[before] < known_ms[after] - wanted_ms, before, after)
        is_near = np.abs(known_ms[nearest] - wanted_ms) <= math.ceil(500 / GRID_HZ)
        result[is_near] = known[nearest[is_near]]
        is_between = (known_ms[before] < wanted_ms) & (wanted_ms < known_ms[after])
        is_bridged = is_between & (known_ms[after] - known_ms[before] <= max_gap_s * 1000 + 1)  # 1 ms of rounding
        before, after = before[is_bridged], after[is_bridged]
        share = ((wanted_ms[is_bridged] - known_ms[before]) / (known_ms[after] - known_ms[before]))[:, None]
        result[is_bridged] = known[before] + share * (known[after].astype(np.float64) - known[before])
        return result
