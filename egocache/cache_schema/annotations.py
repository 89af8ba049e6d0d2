"""What is known about a clip before any stage runs, in the rounded form that keys are made from."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

UNKNOWN_SPEAKER = "-1"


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
        return cls(
            tuple(people.tolist()), index[kept].astype(np.int32), time_ms[kept], pixels.astype(np.float32)
        )

    def __len__(self) -> int:
        return len(self.time_ms)
