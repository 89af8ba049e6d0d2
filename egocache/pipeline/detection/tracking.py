"""Joins the faces of successive pictures into tracks, by place, size and look.

Places move with the camera, so a track outlasts a swing or a short occlusion. When in doubt a new track starts, as one
person in two tracks does less harm than two people in one.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.media.video import Picture, TimedPicture
from egocache.support.arrays import Array

_THUMBNAIL_PX = 64
_COLOUR_LEVELS = 6
_PATTERN_PX = 8
_BANDS = -0.2, 0.2, 1.0, 1.6  # the edges of hair, face and collar, in heights of the box from its top

# How far a face may be from where its track expects it: at once, and in addition per second out of sight.
_REACH_FACES = 0.8, 1.0
_SIZE_LOG_RATIO = 0.35, 0.3
# The least cosine of looks: between successive samples, and after a track was out of sight.
_LIKENESS = 0.63, 0.72
_SUCCESSIVE_S = 0.25

# A track of fewer or less certain sightings is most often a hand, an ear or a pattern.
_FEWEST_SIGHTINGS = 3
_SURE = 0.97  # the confidence that a tenth of its sightings must reach


@dataclass
class _Track:
    look: Array  # a running mean of `_look`
    frame: int = 0  # of the last sighting
    size: float = 0.0  # this and the next two are in units of the picture's width
    centre: Array | float = 0.0
    camera_shift: Array | float = 0.0  # since the last sighting
    sightings: list[Array] = field(default_factory=list)


class Tracker:
    """Call `add` for each sampled picture in order, and then `finish`."""

    def __init__(self, max_unseen_s: float) -> None:
        self._max_unseen_s = max_unseen_s
        self._open: list[_Track] = []
        self._closed: list[Array] = []
        self._spectrum: Array | None = None
        self._part = 0

    def add(self, sample: TimedPicture, faces: Array) -> None:
        """`faces` is [n, 5]: x, y, width and height in the sample's picture, and confidence."""
        is_new_part, self._part = sample.part != self._part, sample.part  # nobody is followed across a join
        self._close(sample.frame if is_new_part else sample.frame - self._max_unseen_s * GRID_HZ)
        shift = self._camera_shift(sample.picture)
        for track in self._open:
            track.camera_shift = track.camera_shift + shift
        width_px = sample.picture.shape[1]
        centres, sizes = (faces[:, :2] + faces[:, 2:4] / 2) / width_px, faces[:, 2:4].max(axis=1) / width_px
        looks = [_look(sample.picture, face[:4]) for face in faces]
        costs = np.array(
            [[_cost(t, sample.frame, *face) for t in self._open] for face in zip(centres, sizes, looks, strict=True)]
        ).reshape(len(faces), len(self._open))
        pairs = zip(*linear_sum_assignment(costs), strict=True)
        continued = {index: self._open[match] for index, match in pairs if costs[index, match] < 0}
        for index, face in enumerate(faces):
            track = continued.get(index) or _Track(looks[index])
            if index not in continued:
                self._open.append(track)
            track.look = _unit(track.look + looks[index])
            track.frame, track.centre, track.size, track.camera_shift = sample.frame, centres[index], sizes[index], 0
            track.sightings.append(np.array([sample.frame, *face[:4] / sample.scale, face[4]], np.float32))

    def finish(self) -> list[Array]:
        """Each track's sightings [n, 6]: frame, box in the file's pixels, confidence. By first frame, then x."""
        self._close(np.inf)
        return sorted(self._closed, key=lambda sightings: tuple(sightings[0, :2]))

    def _close(self, before_frame: float) -> None:
        ended = (np.array(track.sightings) for track in self._open if track.frame < before_frame)
        self._closed += [own for own in ended if len(own) >= _FEWEST_SIGHTINGS and np.quantile(own[:, 5], 0.9) >= _SURE]
        self._open = [track for track in self._open if track.frame >= before_frame]

    def _camera_shift(self, picture: Picture) -> Array:
        """How far the scene moved since the last picture, by phase correlation."""
        grey = np.asarray(Image.fromarray(picture).convert("L").resize((_THUMBNAIL_PX,) * 2, Image.Resampling.BOX))
        taper = np.hanning(_THUMBNAIL_PX)
        earlier, self._spectrum = self._spectrum, np.fft.rfft2((grey - grey.mean()) * np.outer(taper, taper))
        if earlier is None:
            return np.zeros(2)
        cross = self._spectrum * earlier.conj()
        peak = np.fft.irfft2(cross / (np.abs(cross) + 1e-9)).argmax()
        down, right = np.fft.fftfreq(_THUMBNAIL_PX)[list(divmod(peak, _THUMBNAIL_PX))]
        return np.array([right, down * picture.shape[0] / picture.shape[1]])


def _cost(track: _Track, frame: int, centre: Array, size: float, look: Array) -> float:
    """Below zero if this face may continue the track; the lower, the likelier."""
    unseen_s = (frame - track.frame) / GRID_HZ
    moved = centre - track.centre
    # A camera that follows a face moves the scene and not the face, so either place will do.
    distance = min(np.linalg.norm(moved), np.linalg.norm(moved - track.camera_shift)) / max(size, track.size)
    shares_of_limits = (
        distance / (_REACH_FACES[0] + _REACH_FACES[1] * unseen_s),
        abs(np.log(size / track.size)) / (_SIZE_LOG_RATIO[0] + _SIZE_LOG_RATIO[1] * unseen_s),
        (1 - look @ track.look) / (1 - _LIKENESS[unseen_s > _SUCCESSIVE_S]),
    )
    return float((np.mean(shares_of_limits) - 1) / (1 + unseen_s)) if max(shares_of_limits) < 1 else 0.0


def _look(picture: Picture, box: Array) -> Array:
    """A unit vector for the head and collar. Half of it is their coarse pattern, and half their colours."""
    x, y, width, height = box
    corners = x - 0.15 * width, y - 0.2 * height, x + 1.15 * width, y + 1.4 * height
    pattern = np.asarray(Image.fromarray(picture).crop(corners).resize((_PATTERN_PX,) * 2, Image.Resampling.BOX))
    colours = []
    for top, bottom in pairwise(y + height * np.array(_BANDS)):
        rows, columns = (slice(max(int(a), 0), max(int(b) + 1, 0)) for a, b in ((top, bottom), (x, x + width)))
        levels = picture[rows, columns].reshape(-1, 3).astype(int) * _COLOUR_LEVELS // 256
        counts = np.bincount(levels @ _COLOUR_LEVELS ** np.arange(3), minlength=_COLOUR_LEVELS**3)
        colours.append(_unit(np.sqrt(counts)))
    return _unit(np.r_[_unit(pattern.ravel() - pattern.mean()), _unit(np.concatenate(colours))])


def _unit(vector: Array) -> Array:
    return vector / (np.linalg.norm(vector) or 1)
