"""Stages that work on faces, which the pipeline decodes and cuts out for them: the speaker's, or everyone's."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
from pydantic import Field

from egocache.cache_schema.annotations import MAX_GAP_S, Boxes, Facet
from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.pipeline.faces import Face, moved_inside, times_by_person
from egocache.pipeline.media.video import Picture
from egocache.pipeline.stage.base import Stage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.arrays import Array, Floats
from egocache.support.errors import InputError
from egocache.support.markers import Earlier
from egocache.support.settings import Settings

Frames = npt.NDArray[np.int64]


class Sightings(NamedTuple):
    """The steps that a stage wants of one person."""

    frame: Frames  # rising
    box: Floats  # [step, 4]; NaN where the person is not in view
    is_estimated: npt.NDArray[np.bool_]


class FaceSettings(Settings):
    max_gap_s: float = Field(MAX_GAP_S, ge=0, description="Boxes are interpolated across gaps up to this long")
    picture_edge: Annotated[Literal["move", "black"], Earlier("black")] = Field(
        "move", description="Move and cut a box that crosses the picture's edge, as Ego4D's baseline does, or add black"
    )


class FaceStage(Stage):
    """Gives a step for each frame in which a person speaks, from that person's face.

    Write `columns` and `encode`. For fewer steps, set `rate_hz` to at most 30, or to None for each utterance's first
    frame alone. The other methods choose the frames and cut out the faces: most stages leave them alone.
    """

    Settings: ClassVar[type[FaceSettings]] = FaceSettings
    reads: tuple[Facet, ...] = ("media", "framing", "spans", "faces")
    needs_picture: ClassVar[bool] = False  # whether it sees around the box even in datasets cropped as Ego4D is
    frame_stride = 1  # another way to set the rate: one frame in this many
    keyframe_stride = 1  # above 1, `encode` gets one face in this many, and `interpolate` gives the other steps

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        if self.rate_hz != GRID_HZ / self.frame_stride:
            # Entries under the stage's own version hold steps at every `frame_stride`, whatever rate they state.
            self.version += 1  # type: ignore[misc]

    @property
    def rate_hz(self) -> float | None:  # type: ignore[override]
        return GRID_HZ / self.frame_stride

    def sightings(self, clip: ClipData) -> dict[str, Sightings]:
        """The frames and boxes that the stage wants, by person. These people are the entry's tracks."""
        if self.rate_hz and self.rate_hz > GRID_HZ:
            raise InputError(f"{type(self).__name__}: a face stage's `rate_hz` can be {GRID_HZ} at most.")
        spoken: dict[str, list[Frames]] = {speaker: [] for speaker in clip.speakers}
        for span in clip.spans:
            frames = frames_of(span.start_ms, span.end_ms)
            stride = GRID_HZ / self.rate_hz if self.rate_hz else len(frames)
            chosen = frames.start + np.rint(np.arange(0, len(frames), stride)).astype(np.int64)
            spoken[span.speaker].append(chosen[chosen < frames.stop])
        boxes, wanted = clip.faces, {speaker: np.unique(np.concatenate(own)) for speaker, own in spoken.items()}
        return {
            speaker: Sightings(own, self.boxes_at(clip, boxes, speaker, own), np.zeros(len(own), dtype=bool))
            for speaker, own in wanted.items()
        }

    def boxes_at(self, clip: ClipData, boxes: Boxes, person: str, frames: Frames) -> Floats:
        """A person's boxes [frame, 4], interpolated across short gaps; NaN where there is none."""
        is_segment = clip.media and clip.media.is_segment  # its gaps have no pictures
        return boxes.at(person, frames, 0 if is_segment else self.settings.max_gap_s)

    def cut(self, picture: Picture, box: Floats, media: Media) -> Face | None:
        """What `encode` gets of a box; None if it does not fit the picture. It runs on the decoding thread."""
        if self.settings.picture_edge == "move":
            face = Face.take(picture, moved_inside(box, picture), repeat_edge=True)
        else:
            face = Face.take(picture, box)
        return face.box_only() if face and media.box_only and not self.needs_picture else face

    @abstractmethod
    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        """The columns, with a row for each face. Add a boolean array `present` to mask faces that gave nothing.

        `upstream` has each upstream stage's steps, also with a row for each face.
        """

    def interpolate(self, before: Steps, after: Steps, time_s: Floats) -> dict[str, Array]:
        """The columns at times between pairs of encoded steps. Write it if you raise `keyframe_stride`."""
        raise NotImplementedError


class ParticipantSettings(FaceSettings):
    context_s: float = Field(10, gt=0, le=600, description="Seconds that are covered before each utterance's end")
    rate_hz: float = Field(2, ge=0.1, le=GRID_HZ, description="Pictures per second; it must divide 30")


class ParticipantStage(FaceStage):
    """Gives a step for everyone in view at each sampled frame, over the time before each utterance's end.

    Write `columns` and `encode`, as for a `FaceStage`. The samples lie on one grid for the whole clip, so utterances
    share them. A person has steps where they have a box. A speaker also has masked ones while speaking out of view.
    """

    Settings: ClassVar[type[ParticipantSettings]] = ParticipantSettings
    context_setting = "context_s"

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        for rate_hz in settings.rate_hz, self.rate_hz:  # a subclass may fix its own
            if not rate_hz or GRID_HZ / max(round(GRID_HZ / rate_hz), 1) != rate_hz:
                raise InputError(f"{type(self).__name__}: rate_hz={rate_hz} must divide {GRID_HZ}, as 0.5, 2 and 6 do.")

    @property
    def frame_stride(self) -> int:  # type: ignore[override]
        return round(GRID_HZ / self.settings.rate_hz)

    def sightings(self, clip: ClipData) -> dict[str, Sightings]:
        return self.sightings_among(clip, clip.faces)

    def sightings_among(self, clip: ClipData, given: Boxes, *estimated: Boxes) -> dict[str, Sightings]:
        """Everyone's frames and boxes. Estimated boxes stand in at the frames that have no given one."""
        sources, stride = (given, *estimated), round(GRID_HZ / (self.rate_hz or GRID_HZ))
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
