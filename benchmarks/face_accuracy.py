"""What int8 costs CLIP, and what keyframes cost head pose, on real videos that int8 was not tuned on.

Motion is the cosine once each person's mean is taken out. 6DRepNet's trained weights cannot always be had, so the
interpolation is judged on `landmark-pose`, against its own result in every frame.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from simulation.measuring import DEVICE, SHARED, cosines, hardware

import egocache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.entry import Steps
from egocache.pipeline.backbones.image_model import ImageModel, ImageSettings
from egocache.pipeline.backbones.mtcnn import LandmarkFinder
from egocache.pipeline.backbones.rotations import rotations_between
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.builtin.clip import lip_squares
from egocache.pipeline.builtin.landmark_pose import fit_rotation
from egocache.pipeline.builtin.landmarks import MIN_CONFIDENCE
from egocache.pipeline.extraction.keyframes import nearest_keyframes
from egocache.pipeline.faces import Face, boxes_of, squares_around
from egocache.pipeline.media.video import pictures_at
from egocache.support.hardware import fastest_dtype

TUNED_ON = "grid_bbaf2n", "grid_lrwp9a", "white_house_statement"
LONGEST_FRAMES, CLIP_FRAMES = 69, 8


def longest_track(video: Path, cache: Path) -> tuple[np.ndarray, list[Face]]:
    """The frames and faces of the person who is detected most often."""
    egocache.extract(video, stages=["faces"], cache=cache)
    opened = egocache.open(cache)
    clip = opened.clip(video.name)
    found = read_boxes(opened.store, clip.annotations["faces"])
    boxes = found.at(found.people[np.bincount(found.person).argmax()], np.arange(600), max_gap_s=0.5)
    frames = np.flatnonzero(~np.isnan(boxes[:, 0]))[:LONGEST_FRAMES]
    return frames, list(map(Face.take, pictures_at(clip.media, frames.tolist()), boxes[frames]))


def degrees_off(frames: np.ndarray, boxes: np.ndarray, rotations: np.ndarray, stride: int) -> np.ndarray:
    before, after = nearest_keyframes(np.zeros_like(frames), frames, boxes, stride)
    share = (frames - frames[before]) / np.maximum(frames[after] - frames[before], 1)
    interpolated = rotations_between(rotations[before], rotations[after], share)
    return np.degrees(Rotation.from_matrix(interpolated.mT @ rotations).magnitude())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    held_out = [path for path in sorted(SHARED.glob("video/*")) if path.stem not in TUNED_ON]
    parser.add_argument("videos", nargs="*", type=Path, default=held_out)
    if not (videos := parser.parse_args().videos):
        print(f"Skipped: real video is read from {SHARED}, which is absent.")
        return
    print(hardware())
    exact_runtime, runtime = Runtime(DEVICE, torch.float32), Runtime(DEVICE, fastest_dtype(DEVICE), allows_int8=True)
    exact, rounded = (ImageModel.of(ImageSettings(precision="int8")).load(each) for each in (exact_runtime, runtime))
    find_landmarks = LandmarkFinder(exact_runtime)
    errors, agreements = {2: [], 3: [], 4: []}, {"lips": [], "faces": []}
    for video in videos:
        with tempfile.TemporaryDirectory() as cache:
            frames, faces = longest_track(video, Path(cache))
        points, confidence = find_landmarks(faces)
        boxes, is_sure = boxes_of(faces), confidence >= MIN_CONFIDENCE
        for stride, own in errors.items():
            own.append(degrees_off(frames[is_sure], boxes[is_sure], fit_rotation(points[is_sure]), stride))
        lips = lip_squares(faces, Steps(None, None, is_sure, {"values": points}), margin=0.2)
        sample = np.linspace(0, len(faces) - 1, CLIP_FRAMES).astype(int)
        for kind, squares in ("lips", lips), ("faces", squares_around(boxes) * (1, 1, 1.4)):
            crops = exact.crop([faces[row] for row in sample], squares[sample])
            pair = rounded(crops), exact(crops)
            agreements[kind].append((cosines(*pair).mean(), cosines(*(v - v.mean(axis=0) for v in pair)).mean()))
    for kind, rows in agreements.items():
        (cosine, motion), (least_cosine, least_motion) = np.mean(rows, axis=0), np.min(rows, axis=0)
        print(
            f"CLIP in {runtime.precision}, {kind} of {len(rows)} people: cosine {cosine:.4f} (the worst person "
            f"{least_cosine:.4f}), motion {motion:.3f} ({least_motion:.3f})"
        )
    for stride, own in errors.items():
        every, worst = np.concatenate(own), max(map(np.mean, own))
        print(
            f"keyframe_stride={stride}, {len(every)} frames: {every.mean():.2f} degrees (the worst person {worst:.2f})"
        )


if __name__ == "__main__":
    main()
