"""Pixels that are not square, as in DV and AVCHD. Boxes count the file's own pixels; models see a player's picture."""

import functools

import numpy as np
from PIL import Image

from egocache.cache_schema.clip import Media
from egocache.pipeline.media.container import survey_of
from egocache.pipeline.media.video import Picture
from egocache.support.arrays import Array

_MOST_STRETCH = 4  # beyond this, the file's tag is a mistake


@functools.lru_cache(maxsize=64)
def stretch_of(media: Media) -> Array:
    """The factors [4] for x, y, width and height that make the upright picture's pixels square. None is below 1."""
    picture = survey_of(media).picture
    if picture is None or not 1 / _MOST_STRETCH <= picture.pixel_aspect <= _MOST_STRETCH:
        return np.ones(4)
    is_turned = (picture.quarter_turns + media.rotation_deg // 90) % 2
    aspect = 1 / picture.pixel_aspect if is_turned else picture.pixel_aspect
    return np.tile([max(aspect, 1), max(1 / aspect, 1)], 2)


def stretched(picture: Picture, stretch: Array) -> Picture:
    """The picture with square pixels."""
    if stretch.max() == 1:
        return picture
    width, height = np.rint(stretch[:2] * picture.shape[1::-1]).astype(int).tolist()
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))
