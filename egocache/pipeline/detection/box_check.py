"""Checks that a person's given boxes hold a face, so that features of the background are not served as one.

The detector misses small, blurred and turned faces, so finding none proves little. Boxes are refused only when more
speaks against them: a clear face that is in nobody's box, or boxes that are blank in footage with clear faces.
"""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.faces import Face
from egocache.pipeline.media.aspect import stretch_of, stretched
from egocache.pipeline.media.video import Picture, pictures_at
from egocache.support.arrays import Array
from egocache.support.errors import MediaError
from egocache.support.terminal import some

if TYPE_CHECKING:
    from egocache.pipeline.backbones.mtcnn import LandmarkFinder
    from egocache.pipeline.detection.face_finder import FaceFinder

_SAMPLED_BOXES = 16
_SMALLEST_JUDGED_PX = 32
_PERHAPS_A_FACE = 0.7
_SURELY_A_FACE = 0.99
_BLANK_LEVELS = 8  # the standard deviation below which pixels are one plain colour


def check_face_boxes(media: Media, boxes: Boxes, people: Collection[str], runtime: Runtime) -> list[str]:
    """Raises `MediaError` for people whose boxes lie on the background. Returns warnings about doubtful ones."""
    if media.is_segment or media.from_first_frame:  # Ego4D's boxes are the benchmark's, whatever they hold
        return []
    frames = {person: _sampled_frames(boxes, person) for person in boxes.people if person in people}
    check = _Check(media, boxes, runtime)
    check.look_at({person: own[:1] for person, own in frames.items()})  # one picture settles most people
    check.look_at({person: own[1:] for person, own in frames.items() if person not in check.confirmed})
    doubtful = sorted(check.judged.keys() - check.confirmed)
    if wrong := [person for person in doubtful if check.against[person] > check.judged[person] / 2]:
        raise MediaError(
            f"the face boxes of {some(wrong)} never hold a face, though {media.path} shows faces elsewhere. Check that "
            "they are x, y, width and height in pixels of the upright picture, on this video's clock. Correct or "
            "remove them, and ingest again."
        )
    return [f"no face could be seen in the boxes of {some(doubtful)}. Check them in a report"] if doubtful else []


def _sampled_frames(boxes: Boxes, person: str) -> list[int]:
    times_ms = boxes.time_ms[boxes.person == boxes.people.index(person)]
    chosen_ms = times_ms[np.linspace(0, len(times_ms) - 1, _SAMPLED_BOXES, dtype=int)]
    return sorted({max(round(time_ms * GRID_HZ / 1000), 0) for time_ms in chosen_ms.tolist()})


class _Check:
    """Gathers, for each person, what some of their boxes hold."""

    def __init__(self, media: Media, boxes: Boxes, runtime: Runtime) -> None:
        self._media, self._boxes, self._runtime = media, boxes, runtime
        self.confirmed: set[str] = set()
        self.judged = Counter[str]()  # boxes with no face in them
        self.against = Counter[str]()  # those of them that more speaks against

    @functools.cached_property
    def _finders(self) -> tuple["LandmarkFinder", "FaceFinder"]:
        from egocache.pipeline.backbones.mtcnn import LandmarkFinder
        from egocache.pipeline.detection.face_finder import FaceFinder

        return LandmarkFinder(self._runtime), FaceFinder(self._runtime, min_size_px=0)

    def look_at(self, frames: Mapping[str, list[int]]) -> None:
        for frame, picture, boxes in self._pictures(sorted({frame for own in frames.values() for frame in own})):
            for person, box in boxes.items():
                is_wanted = frame in frames.get(person, ()) and person not in self.confirmed
                if is_wanted and box[2:].max() >= _SMALLEST_JUDGED_PX and (face := Face.take(picture, box)):
                    self._judge(person, face, picture, np.array(list(boxes.values())))

    def _pictures(self, frames: list[int]) -> Iterator[tuple[int, Picture, dict[str, Array]]]:
        """Each frame that shows anything, with everyone's box in it."""
        if not frames:
            return
        stretch = stretch_of(self._media)
        for frame, picture in zip(frames, pictures_at(self._media, frames), strict=True):
            if picture is not None and not _is_blank(picture):
                scale = stretch * picture.shape[1] / (self._media.box_frame_width or picture.shape[1])
                boxes = {person: self._boxes.at(person, np.array([frame]))[0] * scale for person in self._boxes.people}
                yield frame, stretched(picture, stretch), {p: box for p, box in boxes.items() if not np.isnan(box[0])}

    def _judge(self, person: str, face: Face, picture: Picture, all_boxes: Array) -> None:
        find_landmarks, face_finder = self._finders
        if find_landmarks([face])[1][0] >= _PERHAPS_A_FACE:
            self.confirmed.add(person)
            return
        found = face_finder.find_in(picture)
        if _holds(face.box[None], found[found[:, 4] >= _PERHAPS_A_FACE]).any():
            self.confirmed.add(person)
            return
        clear = found[found[:, 4] >= _SURELY_A_FACE]
        has_unboxed_face = not _holds(all_boxes, clear).any(axis=0).all()
        self.judged[person] += 1
        self.against[person] += has_unboxed_face or (len(clear) > 0 and _is_blank(np.asarray(face.box_only(32).patch)))


def _holds(boxes: Array, faces: Array) -> Array:
    """[box, face]: whether the face's centre lies in the box."""
    offsets = (faces[:, :2] + faces[:, 2:4] / 2) - boxes[:, None, :2]
    return np.all((offsets >= 0) & (offsets <= boxes[:, None, 2:]), axis=-1)


def _is_blank(pixels: Array) -> bool:
    return bool(pixels[::4, ::4].std(axis=(0, 1)).max() < _BLANK_LEVELS)
