"""Faces anywhere in a picture, with MTCNN (Zhang et al., 2016), on few and small pictures for speed."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch
from facenet_pytorch import MTCNN
from PIL import Image

from egocache.cache_schema.clip import Media
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.media.video import Picture, TimedPicture, pictures_at, sample_pictures, stretch_of, stretched
from egocache.support.arrays import Array
from egocache.support.prefetch import batched, prefetched

SMALLEST_FACE_PX = 20  # pictures are shrunk until the smallest wanted face has this size
_DEFAULT_SHARE = 1 / 18  # of the picture's shorter side: 60 px in 1080p
_CHUNK_PICTURES = 16
_TURNED_PICTURES = 8
_SURE = 0.97  # a confidence that a hand, an ear or a pattern seldom gets


class FaceFinder:
    def __init__(self, runtime: Runtime, min_size_px: int) -> None:
        self._mtcnn = MTCNN(min_face_size=SMALLEST_FACE_PX, device=runtime.device).eval()
        self._mtcnn.to(memory_format=torch.channels_last)  # otherwise pooling takes longer than all the convolutions
        self._runtime, self._min_size_px = runtime, min_size_px

    def scan(self, media: Media, stride: int) -> Iterator[tuple[TimedPicture, Array]]:
        """Each sampled picture with its faces [n, 5]: x, y, width and height in that picture, and confidence."""
        stretch = stretch_of(media)
        alike = groupby(sample_pictures(media, stride, self._scale_for), lambda sample: sample.picture.shape)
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
        for picture in pictures_at(media, frames):
            if picture is not None:
                shown = stretched(picture, stretch_of(media))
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
