"""Checks that a person's given boxes hold a face, so that features of the background are not served as one.

The detector misses small, blurred and turned faces, so finding none proves little. Boxes are refused only when more
speaks against them: a clear face that is in nobody's box, or boxes that are blank in footage with clear faces.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np

from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.faces import Face, times_by_person
from egocache.pipeline.media.video import stretch_of, stretched, timed_pictures_at
from egocache.support.arrays import Array
from egocache.support.errors import MediaError
from egocache.support.terminal import some

_SAMPLED_BOXES = 16
_SMALLEST_JUDGED_PX = 32
_PERHAPS_A_FACE, _SURELY_A_FACE = 0.7, 0.99
_BLANK_LEVELS = 8  # the standard deviation below which pixels are one plain colour


def check_face_boxes(media: Media, boxes: Boxes, people: Collection[str], runtime: Runtime) -> list[str]:
    """Raises `MediaError` for people whose boxes lie on the background. Returns warnings about doubtful ones."""
    if media.is_segment or media.from_first_frame:  # Ego4D's boxes are the benchmark's, whatever they hold
        return []
    unconfirmed = {name: _sampled_frames(times) for name, times in times_by_person(boxes).items() if name in people}
    faceless, refuted = Counter[str](), Counter[str]()  # boxes with no face, and those that more speaks against
    # Frames are chosen as they are decoded, so a person whose first box holds a face costs one picture.
    frames = (f for f in sorted(set().union(*unconfirmed.values())) if any(f in own for own in unconfirmed.values()))
    for frame, stored, *_ in timed_pictures_at(media, frames):
        if _is_blank(stored):
            continue
        picture = stretched(stored, stretch_of(media))
        scale = stretch_of(media) * stored.shape[1] / (media.box_frame_width or stored.shape[1])
        in_view = {person: boxes.at(person, np.array([frame]))[0] * scale for person in boxes.people}
        for person in [person for person, own in unconfirmed.items() if frame in own]:
            if in_view[person][2:].max() >= _SMALLEST_JUDGED_PX and (face := Face.take(picture, in_view[person])):
                from egocache.pipeline.backbones.mtcnn import LandmarkFinder  # slow to import, and often not needed

                _, (confidence,) = LandmarkFinder(runtime)([face])
                if confidence >= _PERHAPS_A_FACE:
                    del unconfirmed[person]
                else:
                    faceless[person] += 1
                    refuted[person] += _is_refuted(face, picture, np.array(list(in_view.values())), runtime)
    doubtful = [person for person in unconfirmed if faceless[person]]
    if wrong := [person for person in doubtful if refuted[person] > faceless[person] / 2]:
        raise MediaError(
            f"the face boxes of {some(wrong)} never hold a face, though {media.path} shows faces elsewhere. Check that "
            "they are x, y, width and height in pixels of the upright picture, on this video's clock. Correct or "
            "remove them, and ingest again."
        )
    return [f"no face could be seen in the boxes of {some(doubtful)}. Check them in a report"] if doubtful else []


def _sampled_frames(times_ms: Array) -> set[int]:
    chosen_ms = times_ms[np.linspace(0, len(times_ms) - 1, _SAMPLED_BOXES, dtype=int)]
    return {max(round(time_ms * GRID_HZ / 1000), 0) for time_ms in chosen_ms.tolist()}


def _is_refuted(face: Face, picture: Array, all_boxes: Array, runtime: Runtime) -> bool:
    from egocache.pipeline.detection.face_finder import FaceFinder

    found = FaceFinder(runtime, min_size_px=0).find_in(picture)
    clear = found[found[:, 4] >= _SURELY_A_FACE]
    offsets = clear[:, :2] + clear[:, 2:4] / 2 - all_boxes[:, None, :2]  # [box, face, 2], of the faces' centres
    is_boxed = np.all((offsets >= 0) & (offsets <= all_boxes[:, None, 2:]), axis=-1).any(axis=0)
    return not is_boxed.all() or (len(clear) > 0 and _is_blank(np.asarray(face.box_only().patch)))


def _is_blank(pixels: Array) -> bool:
    return bool(pixels[::4, ::4].std(axis=(0, 1)).max() < _BLANK_LEVELS)
