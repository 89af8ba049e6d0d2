"""Tone mapping: from HDR's signal to the ordinary pictures on which backbones were trained (ITU-R BT.2100)."""

import functools

import numpy as np
from PIL import Image, ImageFilter

from egocache.cache_schema.clip import Media
from egocache.pipeline.media.container import survey_of
from egocache.support.recordings.survey import Transfer

_WHITE_NITS = 203  # of white paper, by ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_KNEE = 0.6  # light above this share of white is compressed, so that highlights keep some detail
_TABLE_SIDE = 33
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


def tone_mapped(image: Image.Image, media: Media) -> Image.Image:
    """A picture of this clip in ordinary colours. It costs about as much as decoding, so crop or shrink it first."""
    transfer = survey_of(media).transfer
    return image if transfer == "sdr" else image.filter(_table(transfer))


@functools.cache
def _table(transfer: Transfer) -> ImageFilter.Color3DLUT:
    signal = np.indices([_TABLE_SIDE] * 3).reshape(3, -1).T[:, ::-1] / (_TABLE_SIDE - 1)  # red changes fastest
    if transfer == "hlg":
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = _HLG_PEAK_NITS * scene**1.2  # on each channel, as FFmpeg's zscale does
    else:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    light = (nits @ _BT2020_TO_BT709.T / _WHITE_NITS).clip(min=0)
    # All three channels shrink as the brightest does, which keeps the hue.
    brightest = light.max(axis=1, keepdims=True).clip(min=_KNEE)
    excess = (brightest - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / brightest
    return ImageFilter.Color3DLUT(_TABLE_SIDE, (light ** (1 / 2.4)).astype(np.float32))  # BT.1886's gamma
