"""Stages that work on faces, which the pipeline decodes and cuts out for them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt
from pydantic import Field

from egocache.cache_schema.annotations import MAX_GAP_S, Boxes
from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Facet
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.pipeline.faces import Face
from egocache.pipeline.media.video import Picture
from egocache.pipeline.stage.base import Stage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.arrays import Array, Floats
from egocache.support.settings import Settings

Frames = npt.NDArray[np.int64]


class Sightings(NamedTuple):
    """The steps that a stage wants of one person."""

    frame: Frames  # rising
    box: Floats  # [step, 4]; NaN where the person is not in view
    is_estimated: npt.NDArray[np.bool_]


class FaceSettings(Settings):
    max_gap_s: float = Field(MAX_GAP_S, ge=0, description="Boxes are interpolated across gaps up to this long")


class FaceStage(Stage):
    """One step per frame in which a person speaks, from that person's face."""

    Settings: ClassVar[type[FaceSettings]] = FaceSettings
    reads: tuple[Facet, ...] = ("media", "framing", "spans", "faces")
    needs_picture: ClassVar[bool] = False  # more than the box, even where a dataset's other stages see no more
    frame_stride = 1

    @property
    def rate_hz(self) -> float:  # type: ignore[override]
        return GRID_HZ / self.frame_stride

    def sightings(self, clip: ClipData) -> dict[str, Sightings]:
        """By person. These people are the entry's tracks."""
        spoken: dict[str, list[Frames]] = {speaker: [] for speaker in clip.speakers}
        for span in clip.spans:
            frames = frames_of(span.start_ms, span.end_ms)
            spoken[span.speaker].append(np.arange(frames.start, frames.stop, self.frame_stride))
        boxes, wanted = clip.faces, {speaker: np.unique(np.concatenate(own)) for speaker, own in spoken.items()}
        return {
            speaker: Sightings(own, self.boxes_at(clip, boxes, speaker, own), np.zeros(len(own), dtype=bool))
            for speaker, own in wanted.items()
        }

    def boxes_at(self, clip: ClipData, boxes: Boxes, person: str, frames: Frames) -> Floats:
        is_segment = clip.media and clip.media.is_segment  # its gaps have no pictures
        return boxes.at(person, frames, 0 if is_segment else self.settings.max_gap_s)

    def cut(self, picture: Picture, box: Floats, media: Media) -> Face | None:
        """What `encode` gets of a box; None if it does not fit the picture. It runs on the decoding thread."""
        face = Face.take(picture, box)
        return face.box_only() if face and media.box_only and not self.needs_picture else face

    @abstractmethod
    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        """Each column, with a row per face. Add a `present` array to mask faces that gave nothing.

        `upstream` has a row per face too.
        """
