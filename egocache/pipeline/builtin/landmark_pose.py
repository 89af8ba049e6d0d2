"""Head pose from five landmarks, in the layout of `sixdrepnet`. Coarser, but it needs no download."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.rotations import POSE_COLUMNS, pose_columns
from egocache.pipeline.stage import DerivedStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.arrays import Array

# An average face in millimetres: x to the picture's right, y down, z out of the face.
_FACE_MM = np.array([[-31.5, 0, 0], [31.5, 0, 0], [0, 36, 30], [-26, 72.5, 3], [26, 72.5, 3]])
_LEAST_SQUARES = np.linalg.pinv(_FACE_MM - _FACE_MM.mean(axis=0))  # [3, 5]
_Y_UP = np.diag([1.0, -1.0, 1.0])
_PIECE_STEPS = 8192


class LandmarkPose(DerivedStage):
    upstream = ("landmarks",)

    def columns(self) -> dict[str, Column]:
        return POSE_COLUMNS

    def compute(self, clip: ClipData, upstream: Mapping[str, Entry]) -> Iterator[Steps]:
        entry = upstream["landmarks"]
        for start in range(0, len(entry), _PIECE_STEPS):
            landmarks = entry.read(np.arange(start, min(start + _PIECE_STEPS, len(entry))))
            rotation = fit_rotation(landmarks.columns["values"].reshape(-1, 5, 2))
            yield replace(landmarks, columns=pose_columns(rotation))


def fit_rotation(points: Array) -> Array:
    """Points [n, 5, 2] to rotations [n, 3, 3], taking the camera to be far from the face."""
    projection = (_LEAST_SQUARES @ points).transpose(0, 2, 1)  # [n, 2, 3]: scaled rows of the rotation
    left, _, right = np.linalg.svd(projection, full_matrices=False)
    rows = left @ right  # the nearest orthonormal pair
    head_to_picture = np.concatenate([rows, np.cross(rows[:, 0], rows[:, 1])[:, None]], axis=1)
    # 6DRepNet learned the angles of 300W-LP, whose matrix is the inverse of this one, with y upwards.
    return _Y_UP @ head_to_picture.transpose(0, 2, 1) @ _Y_UP
