"""All rounding between seconds, milliseconds and frames of the 30 Hz grid."""

import numpy as np
import numpy.typing as npt

GRID_HZ = 30
LONGEST_CLIP_S = 24 * 3600


def to_ms(time_s: float) -> int:
    return round(time_s * 1000)


def frames_of(start_ms: int, end_ms: int) -> range:
    """The grid frames that an interval touches; never empty. Frame k lasts from k/30 to (k+1)/30 s.

    Each end is moved inwards by half a millisecond, so that a frame boundary which was rounded to
    milliseconds does not pull in the neighbouring frame.
    """
    first = (2 * start_ms + 1) * GRID_HZ // 2000
    stop = -((1 - 2 * end_ms) * GRID_HZ // 2000)
    return range(first, max(stop, first + 1))


def frame_at(time_s: npt.NDArray[np.float64]) -> npt.NDArray[np.int64]:
    """The grid frame that each time falls in. The inverse of `frame / GRID_HZ`, despite float error."""
    return np.floor(time_s * GRID_HZ + 1e-6).astype(np.int64)
