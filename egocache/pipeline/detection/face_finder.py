"""Looks for faces with MTCNN (Zhang et al., 2016): anywhere in a few small pictures, or in the boxes that are given."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import groupby

import numpy as np
import torch
from facenet_pytorch import MTCNN
from PIL import Image

from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.backbones.mtcnn import LandmarkFinder
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.faces import Face, times_by_person
from egocache.pipeline.media import video
from egocache.pipeline.media.video import Picture, TimedPicture, stretch_of, stretched
from egocache.support.arrays import Array
from egocache.support.errors import MediaError
from egocache.support.prefetch import batched, prefetched
from egocache.support.terminal import some

SMALLEST_FACE_PX = 20  # pictures are shrunk until the smallest wanted face has this size
_DEFAULT_SHARE = 1 / 18  # of the picture's shorter side: 60 px in 1080p
_CHUNK_PICTURES = 16
_TURNED_PICTURES = 8
_SURE = 0.97  # a confidence that a hand, an ear or a pattern seldom gets

_SAMPLED_BOXES = 16
_SMALLEST_JUDGED_PX = 32
_PERHAPS_A_FACE, _PROBABLY_A_FACE, _SURELY_A_FACE = 0.7, 0.9, 0.99
_BLANK_LEVELS = 8  # the standard deviation below which pixels are one plain colour


class FaceFinder:
    def __init__(self, runtime: Runtime, min_size_px: int) -> None:
        self._mtcnn = MTCNN(min_face_size=SMALLEST_FACE_PX, device=runtime.device).eval()
        self._mtcnn.to(memory_format=torch.channels_last)  # otherwise pooling takes longer than all the convolutions
        self._runtime, self._min_size_px = runtime, min_size_px

    def scan(self, media: Media, stride: int) -> Iterator[tuple[TimedPicture, Array]]:
        """Each sampled picture with its faces [n, 5]: x, y, width and height in that picture, and confidence."""
        stretch = stretch_of(media)
        alike = groupby(video.sample_pictures(media, stride, self._scale_for), lambda sample: sample.picture.shape)
        for batch in prefetched(batch for _, samples in alike for batch in batched(samples, _CHUNK_PICTURES)):
            distinct = {id(sample.picture): sample.picture for sample in batch}  # slow video repeats its pictures
            found = dict(zip(distinct, self._find([stretched(p, stretch) for p in distinct.values()]), strict=True))
            yield from ((sample, found[id(sample.picture)] / np.r_[stretch, 1]) for sample in batch)

    def find_in(self, picture: Picture) -> Array:
        """The faces [n, 5] in one picture of full size."""
        scale = self._scale_for(min(picture.shape[:2]))
        small = Image.fromarray(picture).resize([max(round(side * scale), 1) for side in picture.shape[1::-1]])
        faces = self._find([np.asarray(small)])[0]
        return np.column_stack([faces[:, :4] / scale, faces[:, 4]])

    def explain_no_faces(self, media: Media, frame_count: int) -> str:
        """Says that no face was found, and how to turn the picture if that shows some."""
        frames = np.unique(np.linspace(0, frame_count - 1, _TURNED_PICTURES, dtype=int)).tolist()
        sure_counts = Counter[int]()  # by clockwise turn
        for timed in video.timed_pictures_at(media, frames):
            shown = stretched(timed.picture, stretch_of(media))
            for turn_deg in 0, 90, 180, 270:
                sure_counts[turn_deg] += int((self.find_in(np.rot90(shown, -turn_deg // 90))[:, 4] >= _SURE).sum())
        best_deg = max(sure_counts, key=sure_counts.__getitem__, default=0)
        if not best_deg or sure_counts[best_deg] < 2:
            return "no face was found"
        rotation_deg = (media.rotation_deg + best_deg) % 360
        return (
            f"no face was found upright, but some were found {'upside down' if best_deg == 180 else 'sideways'}. "
            f"Turn the picture with `--rotate {rotation_deg}` (for ingest or predict), or with {rotation_deg} in the "
            "column `rotate` of clips.csv"
        )

    def _scale_for(self, shorter_side_px: int) -> float:
        return min(SMALLEST_FACE_PX / (self._min_size_px or shorter_side_px * _DEFAULT_SHARE), 1)

    def _find(self, pictures: list[Picture]) -> list[Array]:
        if min(pictures[0].shape[:2]) <= SMALLEST_FACE_PX:  # MTCNN raises on these
            return [np.zeros((0, 5))] * len(pictures)
        faces = []

        def detect(batch: slice) -> None:
            with self._runtime.inference():
                for corners, confidence in zip(*self._mtcnn.detect(np.stack(pictures[batch])), strict=True):
                    rows = np.zeros((0, 5)) if corners is None else np.c_[corners, confidence].astype(np.float64)
                    rows[:, 2:4] -= rows[:, :2]
                    faces.append(rows[rows[:, 2:4].min(axis=1) >= 1])

        self._runtime.in_batches(len(pictures), detect)
        return faces


def check_face_boxes(media: Media, boxes: Boxes, people: Collection[str], runtime: Runtime) -> list[str]:
    """Raises `MediaError` for people whose boxes lie on the background. Returns warnings about doubtful ones.

    MTCNN misses small, blurred and turned faces, so finding none proves little. Boxes are refused only when more
    speaks against them: a clear face that is in nobody's box, or boxes that are blank in footage with clear faces.
    """
    unconfirmed = {name: _sampled_frames(times) for name, times in times_by_person(boxes).items() if name in people}
    # Boxes that may hold a face, as a shirt's folds can by chance; that hold none; that more speaks against.
    glimpsed, faceless, refuted = Counter[str](), Counter[str](), Counter[str]()
    # Frames are chosen as they are decoded, so a person whose first box holds a face costs one picture.
    frames = (f for f in sorted(set().union(*unconfirmed.values())) if any(f in own for own in unconfirmed.values()))
    for frame, stored, *_ in video.timed_pictures_at(media, frames):
        if _is_blank(stored):
            continue
        picture = stretched(stored, stretch_of(media))
        scale = stretch_of(media) * stored.shape[1] / (media.box_frame_width or stored.shape[1])
        in_view = {person: boxes.at(person, np.array([frame]))[0] * scale for person in boxes.people}
        for person in [person for person, own in unconfirmed.items() if frame in own]:
            if in_view[person][2:].max() >= _SMALLEST_JUDGED_PX and (face := Face.take(picture, in_view[person])):
                _, (confidence,) = LandmarkFinder(runtime)([face])
                if confidence >= _PROBABLY_A_FACE:
                    del unconfirmed[person]
                elif confidence >= _PERHAPS_A_FACE:
                    glimpsed[person] += 1
                else:
                    faceless[person] += 1
                    refuted[person] += _is_refuted(face, picture, np.array(list(in_view.values())), runtime)
    doubtful = [person for person in unconfirmed if faceless[person] > 4 * glimpsed[person]]
    if wrong := [person for person in doubtful if refuted[person] > faceless[person] / 2]:
        raise MediaError(
            f"the face boxes of {some(wrong)} never hold a face, though {media.path} shows faces elsewhere. Check that "
            "they are x, y, width and height in pixels of the upright picture, on this video's clock. Correct or "
            "remove them, and ingest again. If they are right, and the face is always turned away or blurred, put "
            "`yes` in a column `trust_boxes` of clips.csv."
        )
    return [f"no face could be seen in the boxes of {some(doubtful)}. Check them in a report"] if doubtful else []


def _sampled_frames(times_ms: Array) -> set[int]:
    chosen_ms = times_ms[np.linspace(0, len(times_ms) - 1, _SAMPLED_BOXES, dtype=int)]
    return {max(round(time_ms * GRID_HZ / 1000), 0) for time_ms in chosen_ms.tolist()}


def _is_refuted(face: Face, picture: Array, all_boxes: Array, runtime: Runtime) -> bool:
    found = FaceFinder(runtime, min_size_px=0).find_in(picture)
    clear = found[found[:, 4] >= _SURELY_A_FACE]
    offsets = clear[:, :2] + clear[:, 2:4] / 2 - all_boxes[:, None, :2]  # [box, face, 2], of the faces' centres
    is_boxed = np.all((offsets >= 0) & (offsets <= all_boxes[:, None, 2:]), axis=-1).any(axis=0)
    return not is_boxed.all() or (len(clear) > 0 and _is_blank(np.asarray(face.box_only().patch)))


def _is_blank(pixels: Array) -> bool:
    return bool(pixels[::4, ::4].std(axis=(0, 1)).max() < _BLANK_LEVELS)
