"""Evaluating one model. Published numbers differ in what a row is, so every score here says which unit it uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import select
from egocache.heads.scoring.applied_run import AppliedRun
from egocache.heads.scoring.intervals import Jackknife
from egocache.heads.scoring.metrics import accuracy, calibration_error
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
    if not scored.is_known.any():
        raise InputError(f"No clip of split '{split}' with a known speaker has its features. Extract them first.")
    curves = None
    if robustness:
        if not isinstance(scored, AppliedRun):
            raise InputError("--robustness applies one run again. It takes no file, ensemble or out-of-fold scores.")
        curves = measure_robustness(scored, split)
    if predictions:
        rows = zip(scored.examples, scored.utterance_scores.tolist(), scored.is_known, strict=True)
        predictions.write(csv_bytes(["id", "label", "score"], [(e.id, e.label, s) for e, s, known in rows if known]))
    headline, *_ = scores = list(_scores(scored))
    labels, values, _ = scored.rows()
    return Evaluation(
        run=" + ".join(str(each.path) for each in models),
        cache=str(cache.store.root),
        split=split,
        map=headline.map,
        accuracy=headline.accuracy,
        calibration_error=calibration_error(labels, values),
        inputs=scored.inputs,
        utterances=headline.rows,
        coverage=headline.rows / len(wanted),
        skipped_clips=sorted({example.clip for example in set(wanted) - set(scored.examples)}),
        scores=scores,
        robustness=curves,
        remarks=scored.remarks,
    )


def _scores(scored: ScoredSplit) -> Iterator[Score]:
    """Every unit with both rules for unknown speakers, unless the model left out some that could be kept."""
    clips = {example.clip for example in scored.examples}
    utterances = (utterance for clip in clips for utterance in scored.cache.catalog.utterances[clip])
    has_unknown = any(u.span.speaker == UNKNOWN_SPEAKER and u.label is not None for u in utterances)
    for unit in get_args(Unit):
        for keep_unknown in [False] if has_unknown and scored.is_known.all() else [False, True]:
            labels, values, groups = scored.rows(unit, keep_unknown)
            if len(labels):
                score = Jackknife.of(labels, values, groups).score()
                interval, reason = score.interval, score.why_no_interval
                yield Score(unit, keep_unknown, len(labels), score.value, interval, reason, accuracy(labels, values))
