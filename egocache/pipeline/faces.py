"""From a box to the crops that backbones see."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from PIL import Image

from egocache.pipeline.media.video import Picture

Floats = npt.NDArray[np.floating]

_PATCH_SIDE = 2.0  # in units of the box's longer side: room for every stage's margin
_SMALLEST_BOX_PX = 2


@dataclass(frozen=True)
class Face:
    """A box and the pixels around it, so that the full picture need not be kept."""

    box: Floats  # x, y, width, height in the picture
    patch: Image.Image
    patch_origin: tuple[int, int]

    @classmethod
    def take(cls, picture: Picture, box: Floats) -> "Face | None":
        """None if the box does not fit this picture: outside it, or absurdly small or large."""
        x, y, width, height = box
        picture_height, picture_width = picture.shape[:2]
        overlaps = -width < x < picture_width and -height < y < picture_height
        if not (overlaps and _SMALLEST_BOX_PX <= max(width, height) <= 4 * max(picture.shape)):
            return None
        reach = _PATCH_SIDE * max(width, height) / 2
        left, top = max(int(x + width / 2 - reach), 0), max(int(y + height / 2 - reach), 0)
        right, bottom = math.ceil(x + width / 2 + reach), math.ceil(y + height / 2 + reach)
        return cls(box, Image.fromarray(picture[top:bottom, left:right]), (left, top))

    def crop(self, square: Floats, size_px: int, resample: Image.Resampling) -> Image.Image:
        """A square (centre x, centre y, side) of the picture; black beyond the picture's edge."""
        centre_x, centre_y, side = square
        left, top = centre_x - side / 2 - self.patch_origin[0], centre_y - side / 2 - self.patch_origin[1]
        hull = math.floor(left), math.floor(top), math.ceil(left + side) + 1, math.ceil(top + side) + 1
        left, top = left - hull[0], top - hull[1]
        return self.patch.crop(hull).resize((size_px, size_px), resample, (left, top, left + side, top + side))


def crop_all(faces: Sequence[Face], squares: Floats, size_px: int, resample: Image.Resampling) -> Picture:
    """[face, size, size, 3]. Pillow frees the GIL while it resizes, and gives what the stock transforms give."""
    with ThreadPoolExecutor() as pool:
        return np.stack(list(pool.map(lambda f, s: np.asarray(f.crop(s, size_px, resample)), faces, squares)))


def squares_around(boxes: Floats) -> Floats:
    """For boxes [n, 4], the smallest squares [n, 3] that hold them."""
    return np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:].max(axis=1)])


def boxes_of(faces: Sequence[Face]) -> Floats:
    return np.stack([face.box for face in faces])
