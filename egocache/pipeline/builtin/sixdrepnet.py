"""The speaker's head pose in each frame, from 6DRepNet (EgoAdapt, Table 1)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from pydantic import Field

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.rotations import POSE_COLUMNS, pose_columns, rotation_from_6d, rotations_between
from egocache.pipeline.backbones.weights import SIXDREPNET
from egocache.pipeline.faces import Face, boxes_of
from egocache.pipeline.stage import FaceSettings, FaceStage, Precision
from egocache.support.arrays import Array, Floats
from egocache.support.markers import Earlier, Exact

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime


class SixDRepNetPose(FaceStage):
    file_settings = ("weights",)
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 8, "cuda": 256}

    class Settings(FaceSettings):
        weights: str | None = Field(None, description="A file or an address, in place of the published checkpoint")
        margin: float = Field(0.2, ge=0, le=0.5, description="Added on each side of the box")
        keyframe_stride: Annotated[int, Earlier(1), Exact(1)] = Field(
            4, ge=1, le=15, description="Run the network on one frame in this many, and interpolate the others"
        )
        precision: Precision = "auto"

    @property
    def keyframe_stride(self) -> int:  # type: ignore[override]
        return self.settings.keyframe_stride

    def files(self) -> dict[str, Path]:
        return {"weights": SIXDREPNET.fetch(self.settings.weights, _check_download)}

    def columns(self) -> dict[str, Column]:
        return POSE_COLUMNS

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.backbones.sixdrepnet import load_pose_model

        self._regressor = load_pose_model(self.files()["weights"], runtime)

    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        crops = self._regressor.crop(faces, head_squares(faces, self.settings.margin))
        return pose_columns(rotation_from_6d(self._regressor(crops)))

    def interpolate(self, before: Steps, after: Steps, time_s: Floats) -> dict[str, Array]:
        share = (time_s - before.time_s) / (after.time_s - before.time_s)
        return pose_columns(rotations_between(before.columns["rotation"], after.columns["rotation"], share))


def head_squares(faces: Sequence[Face], margin: float) -> Array:
    """Squares [n, 3] as in the authors' demo: each side grows by a share of the other, and the centre is kept."""
    boxes = boxes_of(faces)
    corner, size = boxes[:, :2], boxes[:, 2:]
    margins = np.array([[margin if face.has_surroundings else 0] for face in faces])
    side = (size + 2 * margins * size[:, ::-1]).min(axis=1)
    return np.column_stack([corner + size / 2, side])


def _check_download(path: Path) -> None:
    from egocache.pipeline.backbones.sixdrepnet import read_checkpoint

    read_checkpoint(path)
