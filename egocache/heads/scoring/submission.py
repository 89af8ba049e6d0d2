"""The file that Ego4D's Talking-to-Me challenge takes on EvalAI: one row for each face image of the test set."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.timing import GRID_HZ
from egocache.heads.scoring.models import Model, score_split
from egocache.support.errors import EgocacheError, InputError
from egocache.support.outputs import Output
from egocache.support.terminal import some

_SPLIT = "test"


@dataclass(frozen=True)
class Submission:
    path: str
    segments: int
    rows: int
    run: str  # or a file of scores, or the members of an ensemble joined by " + "
    cache: str
    remarks: list[str]

    def describe(self) -> str:
        wrote = f"Wrote {self.path}: a score for each of the {self.rows:,} face images of {self.segments:,} segments."
        return "\n".join([f"Scored {self.run} on the cache {self.cache}", *self.remarks, wrote])


def write_submission(models: Sequence[Model], cache: Cache, out: Output, device: str) -> Submission:
    """Every image gets its segment's score, as in the official baseline. An incomplete file is never written."""
    frames = _face_frames(cache)
    scored = score_split(models, cache, _SPLIT, device, labelled=False)
    results = [
        {"video_id": example.clip, "frame_id": str(frame), "label": 1, "score": score}
        for example, score in zip(scored.examples, scored.utterance_scores.tolist(), strict=True)
        for frame in frames[example.clip]
    ]
    check_results(results, frames)
    document = {"version": "1.0", "challenge": "ego4d_talking_to_me", "results": results}
    out.write(json.dumps(document).encode())
    names = " + ".join(str(model.path) for model in models)
    return Submission(str(out.path), len(frames), len(results), names, str(cache.store.root), scored.remarks)


def check_results(results: list[dict[str, Any]], frames: dict[str, list[int]]) -> None:
    expected = {(segment, str(frame)) for segment, numbers in frames.items() for frame in numbers}
    valid = {(row["video_id"], row["frame_id"]) for row in results if 0 <= row["score"] <= 1}
    if valid != expected or len(results) != len(expected):
        wrong = some(sorted({segment for segment, _ in valid ^ expected})) or "some"
        raise EgocacheError(f"The submission would not have one probability per face image, for segments {wrong}.")


def _face_frames(cache: Cache) -> dict[str, list[int]]:
    clips = [clip for clip in cache.catalog.clips.values() if clip.split == _SPLIT]
    if others := [clip.id for clip in clips if not (clip.media and clip.media.is_segment)]:
        raise InputError(f"A submission is for Ego4D's test set, and these test clips are not from it: {some(others)}.")
    if not clips:
        raise InputError(f"{cache.store.root} has no test set. Ingest Ego4D's social_test folder first.")
    times_ms = {clip.id: read_boxes(cache.store, clip.annotations["faces"]).time_ms for clip in clips}
    return {clip: np.rint(times * GRID_HZ / 1000).astype(int).tolist() for clip, times in times_ms.items()}
