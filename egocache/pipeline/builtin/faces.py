"""Finds and tracks the faces in a clip that has no boxes."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from egocache.cache_schema.annotations import MAX_GAP_S
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.backbones.weights import MTCNN
from egocache.pipeline.media.container import survey_of
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.detection import BOX_COLUMNS, Detection, DetectionStage, OnTime
from egocache.support import settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

_SHORTFALL_S = 2


class Faces(DetectionStage):
    class Settings(settings.Settings):
        min_size_px: int = Field(0, ge=0, description="The smallest face to seek; 0 is 1/18 of the shorter side")
        frame_stride: int = Field(3, ge=1, le=int(MAX_GAP_S * GRID_HZ), description="Search one frame in this many")
        max_unseen_s: float = Field(2, ge=MAX_GAP_S, le=60, description="A track outlasts this long out of sight")

    version = 2
    decodes = ("picture",)
    detects = "faces"
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 1, "cuda": 16}  # one picture fits the CPU's cache

    @property
    def rate_hz(self) -> float:  # type: ignore[override]
        return GRID_HZ / self.settings.frame_stride

    def files(self) -> dict[str, Path]:
        return MTCNN.files()

    def columns(self) -> dict[str, Column]:
        return BOX_COLUMNS

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.detection.face_finder import FaceFinder

        self._finder = FaceFinder(runtime, self.settings.min_size_px)

    def detect(self, clip: ClipData, upstream: Mapping[str, Entry], on_time: OnTime) -> Detection:
        from egocache.pipeline.detection.tracking import Tracker

        tracker, end_s, damaged_count = Tracker(self.settings.max_unseen_s), 0.0, 0
        searched = self._finder.scan(clip.media, self.settings.frame_stride) if clip.media else ()
        for sample, faces in searched:
            tracker.add(sample, faces)
            end_s, damaged_count = (sample.frame + 1) / GRID_HZ, sample.damaged_count
            on_time(end_s)
        if not (clip.media and end_s):
            return Detection([], [], ["it has no picture, so no faces"])
        tracks = tracker.finish()
        steps = (
            Steps(
                track=np.full(len(rows), index),
                time_s=rows[:, 0].astype(np.float64) / GRID_HZ,
                present=np.ones(len(rows), dtype=bool),
                columns={"values": rows[:, 1:5], "confidence": rows[:, 5]},
            )
            for index, rows in enumerate(tracks)
        )
        notes = []
        if not tracks:
            notes.append(self._finder.explain_no_faces(clip.media, round(end_s * GRID_HZ)))
        if damaged_count:
            notes.append(f"{damaged_count:,} of its pictures are damaged, and are left out")
        found = survey_of(clip.media)
        if not clip.media.duration_s and (stated_s := found.picture_s or found.duration_s) > end_s + _SHORTFALL_S:
            notes.append(f"its picture ends at {end_s:.1f} s of a stated {stated_s:.1f} s; the file may be cut short")
        return Detection([f"face{index + 1}" for index in range(len(tracks))], steps, notes)
