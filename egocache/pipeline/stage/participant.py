"""Stages that look at everyone in view, over the time that leads up to each utterance's end."""

from collections.abc import Iterable
from typing import ClassVar

import numpy as np
import pydantic
from pydantic import Field

from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.pipeline.faces import times_by_person
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.face import FaceSettings, FaceStage, Frames, Sightings
from egocache.support.errors import InputError


class ParticipantSettings(FaceSettings):
    context_s: float = Field(10, gt=0, le=600, description="Seconds that are covered before each utterance's end")
    rate_hz: float = Field(2, ge=0.1, le=GRID_HZ, description="Pictures per second; it must divide 30")

    @pydantic.field_validator("rate_hz")
    @classmethod
    def _on_the_grid(cls, rate_hz: float) -> float:
        if GRID_HZ / round(GRID_HZ / rate_hz) != rate_hz:
            raise ValueError(f"it must divide {GRID_HZ}, as 0.5, 1, 2, 3, 5, 6, 10 and 15 do")
        return rate_hz


class ParticipantStage(FaceStage):
    """Gives a step for everyone in view at each sampled frame, over the time before each utterance's end.

    Write `columns` and `encode`, as for a `FaceStage`. The samples lie on one grid for the whole clip, so utterances
    share them. A person has steps where they have a box. A speaker also has masked ones while speaking out of view.
    """

    Settings: ClassVar[type[ParticipantSettings]] = ParticipantSettings
    context_setting = "context_s"

    @property
    def frame_stride(self) -> int:  # type: ignore[override]
        return round(GRID_HZ / self.settings.rate_hz)

    def sightings(self, clip: ClipData) -> dict[str, Sightings]:
        return self.sightings_among(clip, clip.faces)

    def sightings_among(self, clip: ClipData, given: Boxes, *estimated: Boxes) -> dict[str, Sightings]:
        """Everyone's frames and boxes. Estimated boxes stand in at the frames that have no given one."""
        if not self.rate_hz or GRID_HZ / (stride := max(round(GRID_HZ / self.rate_hz), 1)) != self.rate_hz:
            raise InputError(f"{type(self).__name__}: a participant stage's `rate_hz` must divide {GRID_HZ}.")
        sources = given, *estimated
        spoken = {speaker: list[range]() for speaker in clip.speakers}
        for span in clip.spans:
            spoken[span.speaker].append(frames_of(span.start_ms, span.end_ms))
        window_ms = round(self.settings.context_s * 1000)
        windows = (frames_of(min(span.start_ms, span.end_ms - window_ms), span.end_ms) for span in clip.spans)
        covered = _sampled(windows, stride)
        times_ms = [times_by_person(boxes) for boxes in sources]

        found = {}
        for person in sorted(set(spoken).union(*times_ms)):
            speaking = _sampled(spoken.get(person, ()), stride)
            # Only where the person can have a box, or many short tracks in a long video would take quadratic time.
            extents = [own[person][[0, -1]] * GRID_HZ // 1000 + (-1, 2) for own in times_ms if person in own]
            possible = [covered[slice(*covered.searchsorted(extent))] for extent in extents]
            frames = np.unique(np.concatenate([speaking, *possible]))
            candidates = np.stack([self.boxes_at(clip, boxes, person, frames) for boxes in sources])
            source = np.isnan(candidates[..., 0]).argmin(axis=0)
            boxes = candidates[source, np.arange(len(frames))]
            kept = ~np.isnan(boxes[:, 0]) | np.isin(frames, speaking)
            found[person] = Sightings(frames[kept], boxes[kept], source[kept] > 0)
        return found


def _sampled(stretches: Iterable[range], stride: int) -> Frames:
    """The multiples of `stride` that lie in any of the stretches, each once and in order."""
    pieces, done = [np.empty(0, np.int64)], 0
    for stretch in sorted(stretches, key=lambda frames: frames.start):
        start = max(stretch.start, done)
        pieces.append(np.arange(start + -start % stride, stretch.stop, stride))
        done = max(done, stretch.stop)
    return np.concatenate(pieces)
