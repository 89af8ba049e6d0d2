"""Scores a run. Published numbers differ in what a row is, so every score here says which unit it uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import select
from egocache.heads.runs.run import Run
from egocache.heads.scoring.metrics import accuracy, calibration_error, map_interval, mean_average_precision
from egocache.heads.scoring.robustness import Robustness, measure_robustness
from egocache.heads.scoring.scored_split import Scored, in_view
from egocache.support.errors import InputError
from egocache.support.files import write_csv
from egocache.support.terminal import percent, some, table

Unit = Literal["utterance", "frame", "face frame"]


@dataclass(frozen=True)
class Score:
    unit: Unit
    unknown_speakers: bool  # whether speaker "-1" is kept
    rows: int
    map: float | None  # None unless both labels occur
    map_interval: tuple[float, float] | None  # 95%, by resampling clips
    accuracy: float


@dataclass(frozen=True)
class Evaluation:
    """`map` and `accuracy` are in percent, per utterance, and without unknown speakers."""

    run: str
    cache: str
    split: str
    map: float | None
    accuracy: float
    calibration_error: float  # expected, over ten bins, from 0 to 1
    inputs: dict[str, str]  # the recipe of each role that was read
    utterances: int
    coverage: float  # the share of the split's utterances that were scored
    skipped_clips: list[str]
    scores: list[Score]
    robustness: Robustness | None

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
            f"Expected calibration error {self.calibration_error:.3f}. Inputs from the cache: {inputs}\n",
            table(("Unit", "Unknown speakers", "Rows", "mAP", "95% interval", "Accuracy"), rows),
        ]
        titles = {"snr_db": "SNR (dB)", "faces_removed": "Share of faces removed", "people": "People", "clips": "Clip"}
        for name, points in vars(self.robustness).items() if self.robustness else ():
            if points:
                cells = [(p.at, f"{p.utterances:,}", percent(p.map), percent(p.accuracy)) for p in points]
                lines += ["", table((titles[name], "Utterances", "mAP", "Accuracy"), cells)]
        if self.skipped_clips:
            lines.append(f"This covers {self.coverage:.1%} of the split. Left out: {some(self.skipped_clips)}.")
        return "\n".join(lines)


def has_val(cache: Cache) -> bool:
    try:
        return bool(select(cache, "val", labelled=True, unknown_speakers=False))
    except InputError:
        return False


def evaluate(
    run: Run,
    cache: Cache,
    split: str,
    device: str,
    skip_incomplete: bool,
    predictions: Path | None = None,
    robustness: bool = False,
    without: Sequence[str] = (),
) -> Evaluation:
    if predictions and predictions.is_dir():
        raise InputError(f"--predictions {predictions} is a folder. Name a file, such as {predictions / 'scores.csv'}.")
    scored = Scored.of(run, cache, split, device, labelled=True, skip_incomplete=skip_incomplete, without=without)
    known_count = len(select(cache, split, labelled=True, unknown_speakers=False))
    if not scored.is_known.any():
        raise InputError(f"No clip of split '{split}' with a known speaker has its features. Extract them first.")
    if predictions:
        rows = zip(scored.data.examples, scored.utterance_scores.tolist(), scored.is_known, strict=True)
        write_csv(predictions, ["id", "label", "score"], [(e.id, e.label, score) for e, score, known in rows if known])
    headline, *_ = scores = list(_scores(scored))
    return Evaluation(
        run=str(run.path),
        cache=str(cache.store.root),
        split=split,
        map=headline.map,
        accuracy=headline.accuracy,
        calibration_error=calibration_error(*scored.headline),
        inputs={role: recipe.name for role, recipe in scored.data.recipes.items()},
        utterances=headline.rows,
        coverage=headline.rows / known_count,
        skipped_clips=scored.data.skipped_clips,
        scores=scores,
        robustness=measure_robustness(scored, split) if robustness else None,
    )


def _scores(scored: Scored) -> Iterator[Score]:
    labels, is_known = scored.labels, scored.is_known
    _, clips = np.unique([example.clip for example in scored.data.examples], return_inverse=True)
    owner = np.repeat(np.arange(len(labels)), [len(frames) for frames in scored.frame_scores])
    frame_scores = np.concatenate(scored.frame_scores)
    has_face = np.concatenate([in_view(boxes, e.span.speaker, e) for e, boxes in scored.with_boxes()])
    # For each unit, the example that each row belongs to, and the row's score.
    units: dict[Unit, tuple[np.ndarray, np.ndarray]] = {
        "utterance": (np.arange(len(labels)), scored.utterance_scores),
        "frame": (owner, frame_scores),
        "face frame": (owner[has_face], scored.utterance_scores[owner[has_face]]),  # as a submission scores them
    }
    for unit, (examples, values) in units.items():
        for keep_unknown in False, True:
            if (kept := is_known[examples] | keep_unknown).any():
                pair = labels[examples[kept]], values[kept]
                interval = map_interval(*pair, clips[examples[kept]])
                yield Score(
                    unit, keep_unknown, int(kept.sum()), mean_average_precision(*pair), interval, accuracy(*pair)
                )
