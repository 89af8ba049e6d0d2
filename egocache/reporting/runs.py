"""Runs on one split, side by side. Every figure is per utterance and without unknown speakers."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import Example
from egocache.heads.runs.run import Run
from egocache.heads.scoring.metrics import accuracy, calibration_error, map_interval, mean_average_precision
from egocache.heads.scoring.robustness import Point, Robustness, measure_robustness
from egocache.heads.scoring.scored_split import Scored
from egocache.reporting.charts import Chart, Line, calibration, precision_recall
from egocache.support.errors import InputError
from egocache.support.terminal import log

_MISTAKES_PER_LABEL = 4


@dataclass(frozen=True)
class RunView:
    run: Run
    examples: list[Example]
    labels: npt.NDArray[np.bool_]
    scores: npt.NDArray[np.float64]
    robustness: Robustness
    epochs: list[dict[str, Any]]
    skipped_clips: int
    remarks: list[str]

    @classmethod
    def of(cls, run: Run, cache: Cache, split: str, device: str, skip_incomplete: bool) -> "RunView":
        with _warnings_kept() as remarks:
            scored = Scored.of(run, cache, split, device, labelled=True, skip_incomplete=skip_incomplete)
            if not (is_known := scored.is_known).any():
                raise InputError(f"Split '{split}' has no labelled utterance of a known speaker. Try another --split.")
            robustness = measure_robustness(scored, split)
        examples = [example for example, known in zip(scored.data.examples, is_known, strict=True) if known]
        labels, scores = scored.headline
        skipped_clips = len(scored.data.skipped_clips)
        return cls(run, examples, labels.astype(bool), scores, robustness, _read_epochs(run), skipped_clips, remarks)

    @property
    def map(self) -> float | None:
        return mean_average_precision(self.labels, self.scores)

    @property
    def map_interval(self) -> tuple[float, float] | None:
        return map_interval(self.labels, self.scores, [example.clip for example in self.examples])

    @property
    def accuracy(self) -> float:
        return accuracy(self.labels, self.scores)

    @property
    def calibration_error(self) -> float:
        return calibration_error(self.labels, self.scores)

    @property
    def mistakes(self) -> list[tuple[Example, float]]:
        """The most confident false alarms, and then the most confident misses."""
        surest_first = np.argsort(-np.abs(self.scores - 0.5), kind="stable")
        wrong = surest_first[((self.scores >= 0.5) != self.labels)[surest_first]]
        rows = [row for label in (False, True) for row in wrong[self.labels[wrong] == label][:_MISTAKES_PER_LABEL]]
        return [(self.examples[row], float(self.scores[row])) for row in rows]


def charts_of(views: Sequence[RunView]) -> dict[str, list[Chart]]:
    """By topic. A chart that no run has data for is left out."""

    def chart(title: str, x: str, y: str, line: Callable[[RunView], Line], unit: bool = False) -> Chart | None:
        return Chart.of(title, x, y, dict(enumerate(map(line, views))), unit=unit)

    def by_epoch(title: str, y: str, key: str) -> Chart | None:
        return chart(title, "Epoch", y, lambda view: [(record["epoch"], record.get(key)) for record in view.epochs])

    def against(title: str, x: str, points: Callable[[Robustness], list[Point]], scale: int = 1) -> Chart | None:
        return chart(title, x, "mAP", lambda view: [(scale * float(p.at), p.map) for p in points(view.robustness)])

    topics = {
        "Precision, recall and calibration": [
            chart("Talking to me", "Recall", "Precision", lambda v: precision_recall(v.labels, v.scores), True),
            chart("Not talking to me", "Recall", "Precision", lambda v: precision_recall(~v.labels, -v.scores), True),
            chart("Calibration", "Mean score", "Share of positives", lambda v: calibration(v.labels, v.scores), True),
        ],
        "Learning": [
            by_epoch("Training loss", "Loss", "loss"),
            by_epoch("Tuning loss", "Calibrated cross-entropy", "tuning_loss"),
            by_epoch("Tuning mAP", "mAP", "tuning_map"),
        ],
        "Robustness": [
            against("Noise", "SNR (dB)", lambda robustness: robustness.snr_db),
            against("Faces removed", "Share of frames (%)", lambda robustness: robustness.faces_removed, 100),
            against("People in view", "People", lambda robustness: robustness.people),
        ],
    }
    return {topic: drawn for topic, charts in topics.items() if (drawn := list(filter(None, charts)))}


def differing_settings(views: Sequence[RunView]) -> list[dict[str, Any]]:
    """For each run, the settings that tell it from the others; for a lone run, those that the user set."""
    configs = [view.run.config for view in views]
    if len(configs) == 1:
        return [configs[0].given]
    chosen = [{key: config.settings[key] for key in config.given} | {"seed": config.seed} for config in configs]
    return [
        {key: value for key, value in own.items() if any(c.get(key, ...) != value for c in chosen)} for own in chosen
    ]


def _read_epochs(run: Run) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in run.metrics.read_text().splitlines()]
    except FileNotFoundError:  # a head with nothing to learn has no epochs
        return []
    except ValueError as error:
        raise InputError(f"{run.metrics} is not part of a whole run ({error}). Restore it.") from None


@contextmanager
def _warnings_kept() -> Iterator[list[str]]:
    """Warnings about a score go beside it, where whoever is sent the page will see them too."""
    kept: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            kept.append(record.getMessage())
        return record.levelno < logging.WARNING

    log.addFilter(keep)
    try:
        yield kept
    finally:
        log.removeFilter(keep)
