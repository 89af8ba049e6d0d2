"""From a box to the crops that backbones see."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from egocache.pipeline.media.video import Picture
from egocache.support.arrays import Floats

Size = int | tuple[int, int]  # pixels: a square's side, or width and height
_Corners = tuple[float, float, float, float]  # left, top, right, bottom

_PATCH_SIDE = 2.0  # in units of the box's longer side: room for every stage's margin
_SMALLEST_BOX_PX = 2
_BOX_ONLY_PX = 224


@dataclass(frozen=True)
class Face:
    """A box and the pixels around it, so that the full picture need not be kept."""

    box: Floats  # x, y, width, height in the picture
    patch: Image.Image
    patch_origin: tuple[int, int]
    place: Floats  # the box as shares of the decoded picture's width and height
    has_surroundings: bool = True
    is_estimated: bool = False  # the box was not given

    @classmethod
    def take(cls, picture: Picture, box: Floats, patch_side: float = _PATCH_SIDE) -> "Face | None":
        """None if the box does not fit this picture: outside it, or absurdly small or large."""
        x, y, width, height = box
        picture_height, picture_width = picture.shape[:2]
        overlaps = -width < x < picture_width and -height < y < picture_height
        if not (overlaps and _SMALLEST_BOX_PX <= max(width, height) <= 4 * max(picture.shape)):
            return None
        reach = patch_side * max(width, height) / 2
        left, top = max(int(x + width / 2 - reach), 0), max(int(y + height / 2 - reach), 0)
        right, bottom = math.ceil(x + width / 2 + reach), math.ceil(y + height / 2 + reach)
        place = box / np.tile((picture_width, picture_height), 2)
        return cls(box, Image.fromarray(picture[top:bottom, left:right]), (left, top), place)

    def box_only(self, size_px: Size = _BOX_ONLY_PX, resample: Image.Resampling = Image.Resampling.BILINEAR) -> "Face":
        """The box alone, stretched, as a picture of its own. By default, what Ego4D's test set gives of a face."""
        region, corners = self._hull(self.box)
        pixels = region.resize(width_and_height(size_px), resample, corners)
        return Face(np.array([0.0, 0, *pixels.size]), pixels, (0, 0), self.place, has_surroundings=False)

    def crop(self, square: Floats, size_px: Size, resample: Image.Resampling) -> Image.Image:
        """A square (centre x, centre y, side) of the picture; black beyond the picture's edge."""
        region, corners = self.region(square)
        return region.resize(width_and_height(size_px), resample, corners)

    def region(self, square: Floats) -> tuple[Image.Image, _Corners]:
        """The whole pixels that a square touches, and its corners among them."""
        centre_x, centre_y, side = square
        return self._hull(np.array([centre_x - side / 2, centre_y - side / 2, side, side]))

    def _hull(self, box: Floats) -> tuple[Image.Image, _Corners]:
        start = box[:2] - self.patch_origin
        corners = np.concatenate([start, start + box[2:]])
        hull = np.concatenate([np.floor(corners[:2]), np.ceil(corners[2:])]).astype(int)
        return self.patch.crop(tuple(hull.tolist())), tuple((corners - np.tile(hull[:2], 2)).tolist())

    def aligned(self, points: Floats, template: Floats, size_px: int) -> Image.Image:
        """Moved, turned and scaled so that points [k, 2] of the picture fall nearest to the template's.

        As complex numbers, such a transform is a straight line, and least squares is ordinary regression.
        """
        source, target = (points - self.patch_origin) @ (1, 1j), template @ (1, 1j)
        spread = source - source.mean()
        scale = np.vdot(spread, spread) / np.vdot(spread, target - target.mean())  # the inverse, as Pillow wants
        shift = source.mean() - scale * target.mean()
        matrix = scale.real, -scale.imag, shift.real, scale.imag, scale.real, shift.imag
        return self.patch.transform((size_px, size_px), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


def crop_all(faces: Sequence[Face], squares: Floats, size_px: Size, resample: Image.Resampling) -> Picture:
    """[face, height, width, 3]. Pillow frees the GIL while it resizes, and gives what the stock transforms give."""
    with ThreadPoolExecutor() as pool:
        return np.stack(list(pool.map(lambda f, s: np.asarray(f.crop(s, size_px, resample)), faces, squares)))


def width_and_height(size_px: Size) -> tuple[int, int]:
    return (size_px, size_px) if isinstance(size_px, int) else size_px


def squares_around(boxes: Floats) -> Floats:
    """For boxes [n, 4], the smallest squares [n, 3] that hold them."""
    return np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:].max(axis=1)])


def boxes_of(faces: Sequence[Face]) -> Floats:
    return np.stack([face.box for face in faces])
