"""Head rotations, and the columns that both pose stages give. The conventions are 6DRepNet's."""

import numpy as np

from egocache.cache_schema.recipe import Column
from egocache.support.arrays import Array

POSE_COLUMNS = {
    "values": Column.of("float32", feature=3),  # pitch, yaw, roll in radians
    "rotation": Column.of("float32", row=3, column=3),  # Rz(roll) Ry(yaw) Rx(pitch)
}


def rotation_from_6d(six: Array) -> Array:
    """Eq. 5 of EgoAdapt: [n, 6] to [n, 3, 3], by Gram-Schmidt."""
    b1 = _unit(six[:, :3])
    b2 = _unit(six[:, 3:] - (b1 * six[:, 3:]).sum(axis=1, keepdims=True) * b1)
    return np.stack([b1, b2, np.cross(b1, b2)], axis=2)


def rotations_between(before: Array, after: Array, share: Array) -> Array:
    """Spherical interpolation: from each of `before` [n, 3, 3], `share` [n] of the shortest turn to `after`."""
    from scipy.spatial.transform import Rotation

    turn = Rotation.from_matrix(before.mT @ after).as_rotvec()
    return before @ Rotation.from_rotvec(share[:, None] * turn).as_matrix()


def pose_columns(rotation: Array) -> dict[str, Array]:
    """The columns for rotations [n, 3, 3]. Positive is up in pitch, picture-left in yaw, and clockwise in roll."""
    cos_yaw = np.hypot(rotation[:, 0, 0], rotation[:, 1, 0])
    is_locked = cos_yaw < 1e-6  # in full profile, pitch and roll turn about the same axis
    locked_pitch = np.arctan2(-rotation[:, 1, 2], rotation[:, 1, 1])
    pitch = np.where(is_locked, locked_pitch, np.arctan2(rotation[:, 2, 1], rotation[:, 2, 2]))
    yaw = np.arctan2(-rotation[:, 2, 0], cos_yaw)
    roll = np.where(is_locked, 0, np.arctan2(rotation[:, 1, 0], rotation[:, 0, 0]))
    return {"values": np.column_stack([pitch, yaw, roll]), "rotation": rotation}


def _unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-8)
