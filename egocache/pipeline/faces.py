"""From a box to the crops that backbones see."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from egocache.cache_schema.annotations import Boxes
from egocache.pipeline.media.video import Picture
from egocache.support.arrays import Array, Floats

Size = int | tuple[int, int]  # pixels: a square's side, or width and height

_PATCH_SIDE = 2.0  # in units of the box's longer side: room for every stage's margin
_SMALLEST_BOX_PX = 2
_BOX_ONLY_PX = 224


@dataclass(frozen=True)
class Face:
    """One person's face in one frame: its box, and the pixels around it. A stage's `encode` gets a list of them.

    Use `crop` or `crop_all` for a network's input. Coordinates are pixels of the upright picture, with square pixels.

    Attributes:
        box: x, y, width and height.
        patch: an RGB image of the picture around the box, up to twice its size. The rest is not kept.
        patch_origin: where the patch's top left corner lies in the picture.
        place: the box as shares of the decoded picture's width and height.
        has_surroundings: False if the box was stretched into a picture of its own, as for Ego4D. `box` is then all of
            `patch`.
        is_estimated: whether the box was inferred, as a body's is from a face's, and not given.
    """

    box: Floats
    patch: Image.Image
    patch_origin: tuple[int, int]
    place: Floats
    has_surroundings: bool = True
    is_estimated: bool = False

    @classmethod
    def take(
        cls, picture: Picture, box: Floats, patch_side: float = _PATCH_SIDE, repeat_edge: bool = False
    ) -> "Face | None":
        """Cuts a face out. None if the box does not fit the picture: outside it, or absurdly small or large.

        Beyond the picture's edge, crops are black, or with `repeat_edge` have the colour of the nearest pixel.
        """
        if not _fits(box, picture):
            return None
        centre, reach, size = box[:2] + box[2:] / 2, patch_side * box[2:].max() / 2, picture.shape[1::-1]
        start, stop = np.floor(centre - reach).astype(int), np.ceil(centre + reach).astype(int)
        (left, top), (right, bottom) = np.clip([start, stop], 0, size).tolist()
        pixels = picture[top:bottom, left:right]
        margins = (top - start[1], stop[1] - bottom), (left - start[0], stop[0] - right), (0, 0)
        if repeat_edge and np.any(margins):
            pixels, (left, top) = np.pad(pixels, margins, "edge"), start.tolist()
        return cls(box, Image.fromarray(pixels), (left, top), box / np.tile(size, 2))

    def box_only(self, size_px: Size = _BOX_ONLY_PX, resample: Image.Resampling = Image.Resampling.BILINEAR) -> "Face":
        """The box alone, stretched, as a picture of its own. By default, what Ego4D's test set gives of a face."""
        pixels = self._resized(self.box, size_px, resample)
        return Face(np.array([0.0, 0, *pixels.size]), pixels, (0, 0), self.place, has_surroundings=False)

    def crop(self, square: Floats, size_px: Size, resample: Image.Resampling) -> Image.Image:
        """A square (centre x, centre y, side) of the picture, resized. It is black beyond the patch."""
        centre_x, centre_y, side = square
        return self._resized(np.array([centre_x - side / 2, centre_y - side / 2, side, side]), size_px, resample)

    def _resized(self, box: Floats, size_px: Size, resample: Image.Resampling) -> Image.Image:
        start = box[:2] - self.patch_origin
        corners = np.concatenate([start, start + box[2:]])
        whole = np.concatenate([np.floor(corners[:2]), np.ceil(corners[2:])]).astype(int)  # the pixels that it touches
        size = (size_px, size_px) if isinstance(size_px, int) else size_px
        inner = tuple((corners - np.tile(whole[:2], 2)).tolist())
        return self.patch.crop(tuple(whole.tolist())).resize(size, resample, inner)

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


def _fits(box: Floats, picture: Picture) -> bool:
    (x, y, width, height), (picture_height, picture_width) = box, picture.shape[:2]
    overlaps = -width < x < picture_width and -height < y < picture_height
    return bool(overlaps and _SMALLEST_BOX_PX <= max(width, height) <= 4 * max(picture.shape))


def moved_inside(box: Floats, picture: Picture) -> Floats:
    """Ego4D's baseline's rule: a negative x or y becomes 0, the size is kept, and the box is cut at the far edges."""
    if not _fits(box, picture):
        return box
    start = box[:2].clip(min=0)
    return np.concatenate([start, np.minimum(box[2:], picture.shape[1::-1] - start)])


def crop_all(faces: Sequence[Face], squares: Floats, size_px: Size, resample: Image.Resampling) -> Picture:
    """A square [3] of each face, resized, as bytes [face, height, width, 3]."""
    # Pillow frees the GIL while it resizes, and gives what the backbones' own transforms give.
    with ThreadPoolExecutor() as pool:
        return np.stack(list(pool.map(lambda f, s: np.asarray(f.crop(s, size_px, resample)), faces, squares)))


def squares_around(boxes: Floats) -> Floats:
    """For boxes [n, 4], the smallest squares [n, 3] that hold them."""
    return np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:].max(axis=1)])


def boxes_of(faces: Sequence[Face]) -> Floats:
    """[face, 4]: x, y, width and height."""
    return np.stack([face.box for face in faces])


def times_by_person(boxes: Boxes) -> dict[str, Array]:
    """The times of each person's boxes, in milliseconds and rising."""
    return dict(zip(boxes.people, np.split(boxes.time_ms, np.flatnonzero(np.diff(boxes.person)) + 1), strict=False))
