"""The kind of stage that finds its own tracks, and how its entries become boxes and utterances."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from egocache.cache_schema.annotations import Boxes, Facet, Span
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage.base import Stage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.markers import Marker

OnTime = Callable[[float], None]  # is told how far into the clip the work is, in seconds

# x, y, width and height, in pixels of the upright picture
BOX_COLUMNS = {"values": Column.of("float32", feature=4), "confidence": Column.of("float32")}


class WithGivenBoxes(Marker):
    """The value that a detector's setting takes, in place of its default, for clips whose boxes are given."""


class Detection(NamedTuple):
    tracks: list[Span] | list[str]
    steps: Iterable[Steps]
    notes: Sequence[str] = ()  # for the user, such as that nothing was found


class DetectionStage(Stage):
    """Goes through a whole clip and finds its own tracks. Write `columns` and `detect`, and declare `detects`.

    A detector of faces gives `BOX_COLUMNS`, with a track for each person. A detector of utterances has
    `tracks = "utterance"`, and its tracks become the clip's utterances. Without `detects`, it serves other detectors.
    """

    role = "detection"
    reads: tuple[Facet, ...] = ("media",)

    @abstractmethod
    def detect(self, clip: ClipData, upstream: Mapping[str, Entry], on_time: OnTime) -> Detection:
        """Decode what is needed of the clip, in memory that does not grow with its length."""


def boxes_in(entry: Entry) -> Boxes:
    steps = entry.read(entry.rows_in_order, ["values"])
    return Boxes.of(np.array(entry.tracks, dtype=str)[steps.track], steps.time_s, steps.columns["values"])
