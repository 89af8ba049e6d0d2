"""CLIP, or another image model, on every participant's face. It stands in for MagFace, with no manual download."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Resampling
from pydantic import Field

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.image_model import ImageModel, ImageSettings, WithImageModel
from egocache.pipeline.backbones.weights import MTCNN
from egocache.pipeline.builtin.landmark_pose import fit_rotation
from egocache.pipeline.faces import Face, boxes_of, crop_all, squares_around
from egocache.pipeline.stage.face import ParticipantSettings, ParticipantStage
from egocache.support.arrays import Array

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

_INNER_SIDE = 0.6  # of the box: eyes, nose and mouth, with no background to lend the face its edges
_INNER_PX = 64


class ClipFace(WithImageModel, ParticipantStage):
    class Settings(ImageSettings, ParticipantSettings):
        margin: float = Field(0.2, ge=0, le=0.5, description="Added on each side of the box")

    def files(self) -> dict[str, Path]:
        return super().files() | MTCNN.files()

    def columns(self) -> dict[str, Column]:
        width = ImageModel.of(self.settings).width
        return {"values": Column.of("float16", feature=width), "quality": Column.of("float32")}

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.backbones.mtcnn import LandmarkFinder

        super().load(runtime)
        self._finder = LandmarkFinder(runtime)

    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        squares = squares_around(boxes_of(faces))
        squares[:, 2] *= [1 + 2 * self.settings.margin if face.has_surroundings else 1 for face in faces]
        crops = self._encoder.crop(faces, squares)
        return {"values": self._encoder(crops), "quality": quality(faces, *self._finder(faces))}


def quality(faces: Sequence[Face], points: Array, confidence: Array) -> Array:
    """A score that is high for a certain, frontal and sharp face. It stands in for MagFace's embedding length."""
    frontality = fit_rotation(points)[:, 2, 2].clip(min=0)  # the cosine of the angle to the camera
    inner = squares_around(boxes_of(faces)) * (1, 1, _INNER_SIDE)
    grey = crop_all(faces, inner, _INNER_PX, Resampling.BICUBIC).mean(axis=-1)
    laplacian = np.diff(grey, 2, axis=1)[:, :, 1:-1] + np.diff(grey, 2, axis=2)[:, 1:-1]
    return confidence * frontality * laplacian.std(axis=(1, 2))  # small faces are blurred by their enlargement
