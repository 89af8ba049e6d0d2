"""MagFace on every participant's aligned face. An embedding's length is its quality (SICNet, section 2.2)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.weights import MAGFACE, MTCNN
from egocache.pipeline.builtin.landmarks import MIN_CONFIDENCE
from egocache.pipeline.faces import Face, boxes_of
from egocache.pipeline.stage import Precision
from egocache.pipeline.stage.face import ParticipantSettings, ParticipantStage
from egocache.support.arrays import Array, Floats

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

_SIZE_PX = 112
# ArcFace's five points. Its pixels are centred on whole numbers, and ours on halves.
_TEMPLATE = 0.5 + np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)
# Where an upright face has them in a detector's box: from its centre, in units of its longer side.
_POINTS_IN_BOX = np.array([(-0.19, -0.135), (0.19, -0.135), (0, 0.07), (-0.16, 0.26), (0.16, 0.26)])


class MagFace(ParticipantStage):
    file_settings = ("weights",)
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 16, "cuda": 256}
    needs_picture = True  # no similarity transform undoes a stretched box

    class Settings(ParticipantSettings):
        weights: str | None = Field(None, description="A file or an address, in place of the one in EGOCACHE_WEIGHTS")
        min_confidence: float = Field(MIN_CONFIDENCE, ge=0, le=1, description="Below it, a face is aligned by its box")
        precision: Precision = "auto"

    def files(self) -> dict[str, Path]:
        return {"weights": MAGFACE.fetch(self.settings.weights, _check_download), **MTCNN.files()}

    def columns(self) -> dict[str, Column]:
        return {
            "values": Column.of("float16", feature=512),
            "quality": Column.of("float32"),
            "from_box": Column.of("bool"),
        }

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.backbones.magface import load_face_model
        from egocache.pipeline.backbones.mtcnn import LandmarkFinder

        self._embedder = load_face_model(self.files()["weights"], runtime)
        self._finder = LandmarkFinder(runtime)

    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        points, confidence = self._finder(faces)
        from_box = confidence < self.settings.min_confidence
        values = self._embedder(aligned_crops(faces, points, from_box))
        return {"values": values, "quality": np.linalg.norm(values, axis=1), "from_box": from_box}


def aligned_crops(faces: Sequence[Face], points: Floats, from_box: Array) -> Array:
    """Crops [n, 112, 112, 3], aligned by the landmarks [n, 5, 2] or, where `from_box`, by an average face's."""
    boxes = boxes_of(faces)[:, None]
    average = boxes[..., :2] + boxes[..., 2:] / 2 + _POINTS_IN_BOX * boxes[..., 2:].max(axis=-1, keepdims=True)
    chosen = np.where(from_box[:, None, None], average, points)
    return np.stack(
        [np.asarray(face.aligned(own, _TEMPLATE, _SIZE_PX)) for face, own in zip(faces, chosen, strict=True)]
    )


def _check_download(path: Path) -> None:
    from egocache.pipeline.backbones.magface import read_checkpoint

    read_checkpoint(path)
