"""Five landmarks inside known face boxes, with MTCNN (Zhang et al., 2016)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from facenet_pytorch import MTCNN
from PIL.Image import Resampling

from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.faces import Face, boxes_of, crop_all, squares_around
from egocache.support.arrays import Array

_ONET_PX = 48
_SEARCH_PX = 96
_SEARCH_SIDE = 1.2  # of the box; a little room helps when the box is off centre
_SURE = 0.98


class LandmarkFinder:
    def __init__(self, runtime: Runtime) -> None:
        self._mtcnn = MTCNN(min_face_size=32, device=runtime.device).eval()
        self._runtime = replace(runtime, dtype=torch.float32)  # also beside a backbone in mixed precision

    def __call__(self, faces: Sequence[Face]) -> tuple[Array, Array]:
        """Points [n, 5, 2] in the picture, and the probability [n] that they are on a face.

        O-Net alone is quick, but needs a tight box, so it runs again on the box that it refined. Where
        it is unsure, as with boxes around the whole head, the full cascade looks for the face first.
        """
        given = squares_around(boxes_of(faces))
        *_, refined = self._onet(faces, given)
        points, confidence, _ = self._onet(faces, refined)
        unsure = np.flatnonzero(confidence < _SURE)
        if len(unsure):
            retried = [faces[index] for index in unsure.tolist()]
            found_points, found_confidence, _ = self._onet(retried, self._search(retried, given[unsure]))
            is_better = found_confidence > confidence[unsure]
            points[unsure[is_better]] = found_points[is_better]
            confidence[unsure[is_better]] = found_confidence[is_better]
        return points, confidence

    def _onet(self, faces: Sequence[Face], squares: Array) -> tuple[Array, Array, Array]:
        """The last of MTCNN's networks on each square: the points, their confidence, and a tighter square."""
        crops = crop_all(faces, squares, _ONET_PX, Resampling.BILINEAR)
        with self._runtime.inference():
            images = self._runtime.images(crops, mean=(0.5,), std=(128 / 255,))
            offsets, fractions, probabilities = map(to_numpy, self._mtcnn.onet(images))
        points = _in_picture(fractions.reshape(-1, 2, 5).transpose(0, 2, 1), squares)
        corners = offsets.clip(-0.4, 0.4).reshape(-1, 2, 2) + np.array([[0, 0], [1, 1]])
        return points, probabilities[:, 1], _square_between(_in_picture(corners, squares))

    def _search(self, faces: Sequence[Face], squares: Array) -> Array:
        """In each square, the detected face nearest to its centre; the square itself if there is none."""
        searched = squares * (1, 1, _SEARCH_SIDE)
        with self._runtime.inference():
            detections, _ = self._mtcnn.detect(crop_all(faces, searched, _SEARCH_PX, Resampling.BILINEAR))
        found = squares.copy()
        for index, boxes in enumerate(detections):
            if boxes is not None:
                corners = np.asarray(boxes, dtype=np.float64).reshape(-1, 2, 2) / _SEARCH_PX
                nearest = np.linalg.norm(corners.mean(axis=1) - 0.5, axis=1).argmin()
                found[index] = _square_between(_in_picture(corners[[nearest]], searched[[index]]))[0]
        return found


def _in_picture(fractions: Array, squares: Array) -> Array:
    """Points [n, k, 2], from fractions of their squares [n, 3] to pixels."""
    return squares[:, None, :2] + (fractions - 0.5) * squares[:, None, 2:]


def _square_between(corners: Array) -> Array:
    return squares_around(np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]]))
