"""Cuts a clip that has no utterances into turns, and says whose each is."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from egocache.cache_schema.annotations import Facet
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.weights import MTCNN
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.detection import Detection, DetectionStage, OnTime, WithGivenBoxes, boxes_in
from egocache.support import settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime


class LipReadingStage(DetectionStage):
    """A detector that tells who speaks by whose lips move."""

    def files(self) -> dict[str, Path]:
        return MTCNN.files()

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.detection.lips import LipReader

        self._read_lips = LipReader(runtime)


class Speakers(LipReadingStage):
    class Settings(settings.Settings):
        threshold: float = Field(0.5, gt=0, lt=1, description="The probability at which speech begins")
        max_pause_s: float = Field(0.5, ge=0, le=10, description="A longer pause ends an utterance")
        split_over_s: float = Field(2, gt=0, description="A longer utterance is cut at its short pauses too")
        find_wearer: bool = Field(True, description="Turn it off if nobody wears the camera")
        wearer_db: float = Field(10, gt=0, description="How much louder than any face the wearer is")
        boxes: Annotated[Literal["detected", "given"], WithGivenBoxes("given")] = Field(
            "detected", description="Chosen by extract, for each clip"
        )

    detects = "utterances"
    tracks = "utterance"
    rate_hz = None

    @property
    def upstream(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("voice", "faces") if self.settings.boxes == "detected" else ("voice",)

    @property
    def reads(self) -> tuple[Facet, ...]:  # type: ignore[override]
        return ("media", "wearer") if self.settings.boxes == "detected" else ("media", "wearer", "faces")

    def columns(self) -> dict[str, Column]:
        return {"values": Column.of("float32", feature=1)}  # the utterance's mean probability of speech

    def detect(self, clip: ClipData, upstream: Mapping[str, Entry], on_time: OnTime) -> Detection:
        from egocache.pipeline.detection.speech import Voice
        from egocache.pipeline.detection.turns import find_turns, join, mark_wearer, spans_of, split_long

        voice = Voice.read(upstream["voice"])
        voiced = voice.voiced(self.settings.threshold)
        if not (clip.media and voiced.any()):
            return Detection([], [], ["no speech was found" if len(voiced) else "it has no sound, so no speech"])
        runs = list(voice.runs(voiced, self.settings.max_pause_s))
        boxes = boxes_in(upstream["faces"]) if "faces" in upstream else clip.faces
        turns = list(find_turns(voice, voiced, runs, self._read_lips(clip.media, boxes, runs, on_time)))
        if self.settings.find_wearer:
            turns = mark_wearer(turns, voice, clip.wearer, self.settings.wearer_db)
        turns = join(turns, self.settings.max_pause_s)
        turns = [part for turn in turns for part in split_long(turn, voiced, self.settings.split_over_s)]
        spans = spans_of(turns)
        steps = Steps(
            track=np.arange(len(spans)),
            time_s=np.array([span.start_ms / 1000 for span in spans]),
            present=np.ones(len(spans), dtype=bool),
            columns={"values": np.array([[voice.probability[turn.steps].mean()] for turn in turns])},
        )
        notes = []
        if wearer_ms := sum(span.end_ms - span.start_ms for span in spans if span.speaker == clip.wearer):
            notes.append(
                f"{wearer_ms / 1000:.1f} s of loud speech is taken for the wearer's, and is not scored. "
                "If nobody wears the camera, use --set speakers.find_wearer=false"
            )
        return Detection(spans, [steps], notes)
