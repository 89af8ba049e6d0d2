"""Drawing head pose on a picture."""

import numpy as np
from PIL.ImageDraw import ImageDraw

from egocache.support.arrays import Array

_AXIS_COLOURS = "#ff453a", "#30d158", "#3d9bff"  # across the face, down it, and out of it


def axis_tips(rotation: Array) -> Array:
    """[axis, 2]: where the head's three unit axes point in the picture, from a pose stage's rotation [3, 3]."""
    y_down = np.array([1.0, -1.0, 1.0])
    return (y_down[:, None] * rotation * y_down)[:, :2]


def draw_pose(draw: ImageDraw, rotation: Array, centre: Array, length_px: float) -> None:
    for tip, colour in zip(centre + length_px * axis_tips(rotation), _AXIS_COLOURS, strict=True):
        draw.line([*centre.tolist(), *tip.tolist()], colour, width=max(round(length_px / 18), 2))
