"""A head that turns and talks: NASA's astronaut portrait, draped over a relief of two domes and a nose.

Lengths are pixels of the portrait. The origin is the middle of the face, in the plane of the ears;
x points right, y down, and depth towards the camera.
"""

from functools import cache

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, map_coordinates
from skimage import data

Plane = npt.NDArray[np.float64]

RADIUS_PX = 112  # images are squares that reach this far from the origin
FACE_WIDTH_PX = 88
FACE_HEIGHT_PX = 106
FACE_DEPTH_PX = 24  # the depth whose sideways travel a box around the face follows

ORIGIN_IN_PORTRAIT = (224, 125)
PORTRAIT_ROLL_DEG = 3
OUTLINE_IN_PORTRAIT = (
    *((232, 18), (208, 23), (193, 30), (187, 39), (172, 45), (159, 56), (155, 70), (157, 100), (164, 111)),
    *((172, 118), (176, 128), (183, 132), (184, 148), (189, 161), (200, 172), (212, 177), (224, 179)),
    *((238, 176), (250, 168), (260, 155), (266, 143), (267, 136), (274, 134), (281, 124), (294, 108)),
    *((300, 88), (295, 60), (285, 41), (270, 30), (250, 21)),
)

Y, X = np.mgrid[-RADIUS_PX:RADIUS_PX, -RADIUS_PX:RADIUS_PX].astype(np.float64)


@cache
def draw_head(yaw_deg: int, jaw_drop_px: int) -> Image.Image:
    """An RGBA image centred on the origin. Positive yaw turns the nose to the image's right."""
    rows, gape = _open_mouth(jaw_drop_px)
    columns = _visible_columns(yaw_deg)
    face = np.stack([map_coordinates(plane, [rows, X + RADIUS_PX], order=1) for plane in _portrait()])
    face[:3] *= 1 - 0.85 * gape
    turned = [map_coordinates(plane, [Y + RADIUS_PX, columns], order=1) for plane in face]
    return Image.fromarray(np.dstack(turned).round().astype(np.uint8))


@cache
def _portrait() -> Plane:
    """The head, cut out and levelled: [RGBA, y, x]."""
    portrait = Image.fromarray(data.astronaut())
    mask = Image.new("L", portrait.size)
    ImageDraw.Draw(mask).polygon(OUTLINE_IN_PORTRAIT, fill=255)
    portrait.putalpha(mask)
    level = portrait.rotate(PORTRAIT_ROLL_DEG, Image.Resampling.BICUBIC, center=ORIGIN_IN_PORTRAIT)
    x, y = ORIGIN_IN_PORTRAIT
    head = level.crop((x - RADIUS_PX, y - RADIUS_PX, x + RADIUS_PX, y + RADIUS_PX))
    return np.asarray(head, dtype=np.float64).transpose(2, 0, 1)


def _open_mouth(jaw_drop_px: int) -> tuple[Plane, Plane]:
    """The portrait row that each pixel shows once the jaw has dropped, and a mask of the open mouth."""
    below_teeth_px = Y - (24 - 8 * (X / 21) ** 2)  # the smile curves up towards its corners
    # The lips stay joined at the corners, while the chin moves as a whole.
    half_width_px = 21 + 1.5 * np.maximum(Y - 24, 0)
    drop_px = jaw_drop_px * np.maximum(1 - (X / half_width_px) ** 2, 0)
    gape = np.clip(np.minimum(below_teeth_px, drop_px - below_teeth_px), 0, 1)
    return Y + RADIUS_PX - np.clip(below_teeth_px, 0, drop_px), gape


@cache
def _visible_columns(yaw_deg: int) -> Plane:
    """The portrait column that each pixel shows once the relief has turned about the vertical axis."""
    if yaw_deg < 0:
        # The relief is symmetric about x = 0, which is column RADIUS_PX.
        return 2 * RADIUS_PX - np.roll(_visible_columns(-yaw_deg)[:, ::-1], 1, axis=1)
    yaw_rad = np.radians(yaw_deg)
    turned_x = X * np.cos(yaw_rad) + _relief_depth() * np.sin(yaw_rad)
    # Going from the near side to the far side, whatever falls behind an earlier point is hidden by it.
    unoccluded_x = np.maximum.accumulate(turned_x, axis=1)
    return np.array([np.interp(X[0], row, X[0] + RADIUS_PX) for row in unoccluded_x])


def _relief_depth() -> Plane:
    hair = 44 * _dome(centre_y=-42, half_width=78, half_height=74)
    face = 46 * _dome(centre_y=-5, half_width=48, half_height=88)
    nose = np.interp(Y, [-28, 2, 11], [0, 22, 0]) * np.exp(-((X / 8) ** 2))
    return gaussian_filter(np.maximum(hair, face) + nose, sigma=1.5)


def _dome(centre_y: float, half_width: float, half_height: float) -> Plane:
    return np.sqrt(np.maximum(1 - (X / half_width) ** 2 - ((Y - centre_y) / half_height) ** 2, 0))
