"""Five points on the speaker's face in each frame: the eyes, the nose and the mouth's corners."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.weights import MTCNN
from egocache.pipeline.faces import Face
from egocache.pipeline.stage import FaceSettings, FaceStage
from egocache.support.arrays import Array

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

MIN_CONFIDENCE = 0.7


class Landmarks(FaceStage):
    role = "landmarks"

    class Settings(FaceSettings):
        min_confidence: float = Field(MIN_CONFIDENCE, ge=0, le=1, description="Less certain points are masked")

    def files(self) -> dict[str, Path]:
        return MTCNN.files()

    def columns(self) -> dict[str, Column]:
        # x and y of each point in turn, in pixels of the upright picture; of a pair, the left in the picture first
        return {"values": Column.of("float32", feature=10), "confidence": Column.of("float32")}

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.backbones.mtcnn import LandmarkFinder

        self._finder = LandmarkFinder(runtime)

    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        points, confidence = self._finder(faces)
        is_sure = confidence >= self.settings.min_confidence
        return {"values": points.reshape(-1, 10), "confidence": confidence, "present": is_sure}
