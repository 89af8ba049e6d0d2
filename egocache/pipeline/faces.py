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
_BOX_ONLY_PX = 224


@dataclass(frozen=True)
class Face:
    """A box and the pixels around it, so that the full picture need not be kept."""

    box: Floats  # x, y, width, height in the picture
    patch: Image.Image
    patch_origin: tuple[int, int]
    has_surroundings: bool = True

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

    def box_only(self) -> "Face":
        """What Ego4D's test set gives of a face: the box alone, stretched square, as a picture of its own."""
        pixels = self._resized(self.box, _BOX_ONLY_PX, Image.Resampling.BILINEAR)
        return Face(np.array([0.0, 0, _BOX_ONLY_PX, _BOX_ONLY_PX]), pixels, (0, 0), has_surroundings=False)

    def crop(self, square: Floats, size_px: int, resample: Image.Resampling) -> Image.Image:
        """A square (centre x, centre y, side) of the picture; black beyond the picture's edge."""
        centre_x, centre_y, side = square
        return self._resized(np.array([centre_x - side / 2, centre_y - side / 2, side, side]), size_px, resample)

    def _resized(self, box: Floats, size_px: int, resample: Image.Resampling) -> Image.Image:
        start = box[:2] - self.patch_origin
        corners = np.r_[start, start + box[2:]]
        hull = np.r_[np.floor(corners[:2]), np.ceil(corners[2:])].astype(int)
        within_hull = corners - np.tile(hull[:2], 2)
        return self.patch.crop(tuple(hull.tolist())).resize((size_px, size_px), resample, tuple(within_hull.tolist()))


def crop_all(faces: Sequence[Face], squares: Floats, size_px: int, resample: Image.Resampling) -> Picture:
    """[face, size, size, 3]. Pillow frees the GIL while it resizes, and gives what the stock transforms give."""
    with ThreadPoolExecutor() as pool:
        return np.stack(list(pool.map(lambda f, s: np.asarray(f.crop(s, size_px, resample)), faces, squares)))


def squares_around(boxes: Floats) -> Floats:
    """For boxes [n, 4], the smallest squares [n, 3] that hold them."""
    return np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:].max(axis=1)])


def boxes_of(faces: Sequence[Face]) -> Floats:
    return np.stack([face.box for face in faces])
