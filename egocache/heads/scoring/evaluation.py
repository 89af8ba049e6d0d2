"""What `evaluate` gives for one model: its scores on a split, or the challenge's file for Ego4D's test set.

Published numbers differ in what a row is, so every score here says which unit it uses.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.dataset import select
from egocache.cache_schema.timing import GRID_HZ
from egocache.heads.scoring.metrics import Jackknife, accuracy, calibration_error
from egocache.heads.scoring.models import Model, cache_split, score_split
from egocache.heads.scoring.robustness import Robustness, measure_robustness
from egocache.heads.scoring.scored_split import ScoredSplit, Unit
from egocache.support.errors import InputError
from egocache.support.files import csv_bytes
from egocache.support.outputs import Output
from egocache.support.terminal import percent, some, table


@dataclass(frozen=True)
class Score:
    unit: Unit
    unknown_speakers: bool  # whether speaker "-1" is kept
    rows: int
    map: float | None  # None unless both labels occur
    map_interval: tuple[float, float] | None  # 95%, by resampling groups
    why_no_interval: str | None
    accuracy: float


@dataclass(frozen=True)
class Evaluation:
    """`map` and `accuracy` are in percent, per utterance, and without unknown speakers."""

    run: str  # or a file of scores, or the members of an ensemble joined by " + "
    cache: str
    split: str
    map: float | None
    accuracy: float
    calibration_error: float  # expected, over ten bins, from 0 to 1
    inputs: dict[str, str]  # the recipe of each role that was read
    utterances: int
    coverage: float  # the share of the split's utterances that were scored
    skipped_clips: list[str]  # those with an utterance that was not
    scores: list[Score]
    robustness: Robustness | None
    remarks: list[str]

    def describe(self) -> str:
        headline = f"mAP {percent(self.map)}, accuracy {self.accuracy:.1f}"
        inputs = ", ".join(f"{role}={recipe}" for role, recipe in self.inputs.items()) or "none"
        rows = [
            (
                *(s.unit, "kept" if s.unknown_speakers else "left out", f"{s.rows:,}", percent(s.map)),
                *(" to ".join(map(percent, s.map_interval or [None])), percent(s.accuracy)),
            )
            for s in self.scores
        ]
        lines = [
            f"{self.split}: {headline}, on {self.utterances:,} utterances of known speakers",
            f"Scored {self.run} on the cache {self.cache}",
            f"Expected calibration error {self.calibration_error:.3f}. Inputs from the cache: {inputs}\n",
            table(("Unit", "Unknown speakers", "Rows", "mAP", "95% interval", "Accuracy"), rows),
            *dict.fromkeys(f"No interval: {s.why_no_interval}." for s in self.scores if s.why_no_interval),
        ]
        if self.robustness:
            lines.append(self.robustness.describe())
        if self.skipped_clips:
            lines.append(f"This covers {self.coverage:.1%} of the split. Left out: {some(self.skipped_clips)}.")
        return "\n".join([*lines, *self.remarks])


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


def has_val(cache: Cache) -> bool:
    try:
        return bool(select(cache, "val", labelled=True, unknown_speakers=False))
    except InputError:
        return False


def evaluate(
    model: Model | Sequence[Model],
    cache: Cache,
    split: str,
    device: str,
    skip_incomplete: bool,
    predictions: Output | None = None,
    robustness: bool = False,
    without: Sequence[str] = (),
) -> Evaluation:
    """Several models are scored as one ensemble."""
    models = model if isinstance(model, Sequence) else [model]
    scored = score_split(models, cache, split, device, skip_incomplete=skip_incomplete, without=without)
    wanted = select(cache, cache_split(split), labelled=True, unknown_speakers=False)
    known = scored.of_known_speakers()
    if not known.examples:
        raise InputError(f"No clip of split '{split}' with a known speaker has its features. Extract them first.")
    curves = measure_robustness(known, split) if robustness else None
    if predictions:
        rows = zip(known.examples, known.utterance_scores.tolist(), strict=True)
        predictions.write(csv_bytes(["id", "label", "score"], [(each.id, each.label, score) for each, score in rows]))
    headline, *_ = scores = list(_scores(scored))
    return Evaluation(
        run=" + ".join(str(each.path) for each in models),
        cache=str(cache.store.root),
        split=split,
        map=headline.map,
        accuracy=headline.accuracy,
        calibration_error=calibration_error(known.labels, known.utterance_scores),
        inputs=scored.inputs,
        utterances=headline.rows,
        coverage=headline.rows / len(wanted),
        skipped_clips=sorted({example.clip for example in set(wanted) - set(scored.examples)}),
        scores=scores,
        robustness=curves,
        remarks=scored.remarks,
    )


def write_submission(models: Sequence[Model], cache: Cache, out: Output, device: str) -> Submission:
    """The file for EvalAI. Every face image gets its segment's score, as in the official baseline."""
    clips = [clip for clip in cache.catalog.clips.values() if clip.split == "test"]
    if others := [clip.id for clip in clips if not (clip.media and clip.media.is_segment)]:
        raise InputError(f"A submission is for Ego4D's test set, and these test clips are not from it: {some(others)}.")
    if not clips:
        raise InputError(f"{cache.store.root} has no test set. Ingest Ego4D's social_test folder first.")
    times_ms = {clip.id: read_boxes(cache.store, clip.annotations["faces"]).time_ms for clip in clips}
    scored = score_split(models, cache, "test", device, labelled=False)  # it refuses a split with gaps
    results = [
        {"video_id": example.clip, "frame_id": str(frame), "label": 1, "score": score}
        for example, score in zip(scored.examples, scored.utterance_scores.tolist(), strict=True)
        for frame in np.rint(times_ms[example.clip] * GRID_HZ / 1000).astype(int)
    ]
    document = {"version": "1.0", "challenge": "ego4d_talking_to_me", "results": results}
    out.write(json.dumps(document).encode())
    names = " + ".join(str(model.path) for model in models)
    return Submission(str(out.path), len(clips), len(results), names, str(cache.store.root), scored.remarks)


def _scores(scored: ScoredSplit) -> Iterator[Score]:
    """Every unit with both rules for unknown speakers, unless the model left out some that could be kept."""
    clips = {example.clip for example in scored.examples}
    utterances = (utterance for clip in clips for utterance in scored.cache.catalog.utterances[clip])
    has_unknown = any(u.span.speaker == UNKNOWN_SPEAKER and u.label is not None for u in utterances)
    scored_unknown = any(example.span.speaker == UNKNOWN_SPEAKER for example in scored.examples)
    for unit in get_args(Unit):
        for keep_unknown in [False] if has_unknown and not scored_unknown else [False, True]:
            labels, values, groups = scored.rows(unit, keep_unknown)
            if len(labels):
                score = Jackknife.of(labels, values, groups).score()
                interval, reason = score.interval, score.why_no_interval
                yield Score(unit, keep_unknown, len(labels), score.value, interval, reason, accuracy(labels, values))
