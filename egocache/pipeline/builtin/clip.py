"""CLIP ViT-B/32, or another image model, on the speaker's lips: one embedding per frame (EgoAdapt, section 3.2.2)."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.image_model import ImageModel, ImageSettings, WithImageModel
from egocache.pipeline.faces import Face, boxes_of
from egocache.pipeline.stage import FaceSettings, FaceStage
from egocache.support.arrays import Array

# The crop is sized by the drop from the eyes to the mouth, which speech and turning hardly change.
_MOUTH_WIDTH_PER_DROP = 0.8
_DROP_PER_BOX_HEIGHT = 0.38
_MOUTH_IN_BOX = (0.5, 0.76)


class ClipLips(WithImageModel, FaceStage):
    upstream = ("landmarks",)
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 16, "cuda": 256}

    class Settings(ImageSettings, FaceSettings):
        margin: float = Field(0.2, ge=0, le=1, description="Added on each side, in mouth widths")
        frame_stride: int = Field(1, ge=1, le=30, description="Encode one frame in this many")

    @property
    def frame_stride(self) -> int:  # type: ignore[override]
        return self.settings.frame_stride

    @property
    def lip_margin(self) -> float:  # type: ignore[override]
        return self.settings.margin

    def columns(self) -> dict[str, Column]:
        width = ImageModel.of(self.settings).width
        return {"values": Column.of("float16", feature=width), "from_box": Column.of("bool")}

    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        landmarks = upstream["landmarks"]
        squares = lip_squares(faces, landmarks, self.settings.margin)
        crops = self._encoder.crop(faces, squares)
        return {"values": self._encoder(crops), "from_box": ~landmarks.present}


def lip_squares(faces: Sequence[Face], landmarks: Steps, margin: float) -> Array:
    """Squares [n, 3] around the mouth's corners or, without landmarks, in the lower part of the box."""
    boxes, points = boxes_of(faces), landmarks.columns["values"].reshape(-1, 5, 2)
    eyes, mouth = points[:, :2].mean(axis=1), points[:, 3:].mean(axis=1)
    centre = np.where(landmarks.present[:, None], mouth, boxes[:, :2] + boxes[:, 2:] * _MOUTH_IN_BOX)
    drop = np.where(landmarks.present, np.linalg.norm(mouth - eyes, axis=1), boxes[:, 3] * _DROP_PER_BOX_HEIGHT)
    side = drop * _MOUTH_WIDTH_PER_DROP * (1 + 2 * margin)
    return np.column_stack([centre, side])
