"""Stages that work on faces, which the pipeline decodes and cuts out for them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from egocache.cache_schema.annotations import MAX_GAP_S
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.sealed import Array
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.faces import Face
from egocache.pipeline.stage.base import Stage
from egocache.support.settings import Settings


class FaceSettings(Settings):
    max_gap_s: float = Field(MAX_GAP_S, ge=0, description="Boxes are interpolated across gaps up to this long")


class FaceStage(Stage):
    """One step per frame in which a person speaks, from that person's face."""

    Settings: ClassVar[type[FaceSettings]] = FaceSettings
    reads = ("media", "framing", "spans", "faces")
    frame_stride = 1

    @property
    def rate_hz(self) -> float:  # type: ignore[override]
        return GRID_HZ / self.frame_stride

    @abstractmethod
    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        """Each column, with a row per face. Add a `present` array to mask faces that gave nothing.

        `upstream` has a row per face too.
        """
