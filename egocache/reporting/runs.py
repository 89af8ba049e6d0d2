"""Runs on one split, side by side. Every figure is per utterance and without unknown speakers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.dataset import Example
from egocache.heads.runs.run import Run
from egocache.heads.scoring.applied_run import AppliedRun
from egocache.heads.scoring.metrics import calibration_error
from egocache.heads.scoring.robustness import Point, Robustness, measure_robustness
from egocache.heads.scoring.scored_split import ScoredSplit
from egocache.reporting.charts import Chart, Line, calibration, precision_recall
from egocache.support.arrays import Floats

_MISTAKES_PER_LABEL = 4


@dataclass(frozen=True)
class RunView:
    """What the page shows of one run."""

    run: Run
    examples: list[Example]
    labels: npt.NDArray[np.int64]
    scores: Floats
    robustness: Robustness | None  # out-of-fold scores have none
    remarks: list[str]
    calibration_error: float

    @classmethod
    def of(cls, run: Run, scored: ScoredSplit, split: str) -> "RunView":
        examples = [example for example, known in zip(scored.examples, scored.is_known, strict=True) if known]
        labels, scores, _ = scored.rows()
        robustness = measure_robustness(scored, split) if isinstance(scored, AppliedRun) else None
        remarks = robustness.remarks if robustness else []
        return cls(run, examples, labels, scores, robustness, remarks, calibration_error(labels, scores))

    @property
    def mistakes(self) -> list[tuple[Example, float]]:
        """The most confident false alarms, and then the most confident misses."""
        surest_first = np.argsort(-np.abs(self.scores - 0.5), kind="stable")
        wrong = surest_first[((self.scores >= 0.5) != self.labels)[surest_first]]
        rows = [row for label in (0, 1) for row in wrong[self.labels[wrong] == label][:_MISTAKES_PER_LABEL]]
        return [(self.examples[row], float(self.scores[row])) for row in rows]


def charts_of(views: Sequence[RunView]) -> dict[str, list[Chart]]:
    """By topic. A chart that no run has data for is left out."""

    def chart(title: str, x: str, y: str, line: Callable[[RunView], Line], unit: bool = False) -> Chart | None:
        return Chart.of(title, x, y, dict(enumerate(map(line, views))), unit=unit)

    def by_epoch(title: str, y: str, key: str) -> Chart | None:
        return chart(title, "Epoch", y, lambda view: [(each["epoch"], each.get(key)) for each in view.run.epochs])

    def against(title: str, x: str, points: Callable[[Robustness], list[Point]], scale: int = 1) -> Chart | None:
        curves = {run: points(view.robustness) for run, view in enumerate(views) if view.robustness}
        lines = {run: [(scale * float(point.at), point.map) for point in curve] for run, curve in curves.items()}
        return Chart.of(title, x, "mAP", lines)

    def of_class(title: str, positive: bool) -> Chart | None:
        return chart(title, "Recall", "Precision", lambda v: precision_recall(v.labels, v.scores, positive), True)

    topics = {
        "Precision, recall and calibration": [
            of_class("Talking to me", positive=True),
            of_class("Not talking to me", positive=False),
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
