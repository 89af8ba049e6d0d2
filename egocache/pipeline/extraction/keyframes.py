"""Chooses the frames that a face stage encodes, when it interpolates those between."""

import numpy as np

from egocache.support.arrays import Array, Floats

# Nothing is interpolated across a multiple of this. Chunks end only there, so their size cannot change a result.
BLOCK_FRAMES = 64
_LONGEST_STEP = 0.25  # of a box's size; one that moves farther in one frame may be someone else's


def nearest_keyframes(track: Array, frame: Array, box: Floats, stride: int) -> tuple[Array, Array]:
    """For each row, the rows of the keyframes before and after it. For a keyframe, both are its own row.

    A run is one person's faces in consecutive frames. Its first and last are keyframes, and so is one in every
    `stride` between, so nothing is interpolated across a gap, a jump of the box or a change of person.
    """
    order = np.lexsort((frame, track))
    track, frame, box = track[order], frame[order], box[order]
    has_jumped = np.abs(np.diff(box, axis=0)).max(axis=1) > _LONGEST_STEP * box[1:, 2:].max(axis=1)
    starts_run = (np.diff(track) != 0) | (np.diff(frame) != 1) | (frame[1:] % BLOCK_FRAMES == 0) | has_jumped
    before, after = np.empty_like(order), np.empty_like(order)
    for run in np.split(order, np.flatnonzero(starts_run) + 1):
        places = np.arange(len(run))
        past_keyframe = np.where(places == places[-1], 0, places % stride)
        before[run] = run[places - past_keyframe]
        after[run] = run[np.minimum(places + -past_keyframe % stride, places[-1])]
    return before, after
