"""The runs' line charts, laid out for the page's SVG macro."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from egocache.heads.runs.run import Run
from egocache.heads.scoring.metrics import Ranking, calibration_curve
from egocache.heads.scoring.robustness import Point, Robustness
from egocache.heads.scoring.scored_split import ScoredSplit

Line = Sequence[tuple[float, float | None]]  # (x, y); a y of None is left out

_MOST_TICKS = 6
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: list[float]

    @classmethod
    def spanning(cls, label: str, values: Sequence[float], smallest_step: float = 0) -> "Axis":
        """With round ticks, from the one below the lowest value to the one above the highest."""
        low, high = min(values), max(values)
        rough = max((high - low or abs(high) or 1) / (_MOST_TICKS - 1), smallest_step)
        decade = 10 ** math.floor(math.log10(rough))
        step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= rough)
        stop = math.ceil(round(high / step, 9))
        first = min(math.floor(round(low / step, 9)), stop - 1)
        return cls(label, [round(step * index, 12) for index in range(first, stop + 1)])

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: dict[int, list[tuple[float, float]]]  # by the run's position, which gives the colour

    @classmethod
    def of(cls, title: str, x_label: str, y_label: str, lines: Iterable[Line], unit: bool = False) -> "Chart | None":
        """None if there is nothing to draw. With `unit`, both axes go from 0 to 1."""
        drawn = {run: kept for run, line in enumerate(lines) if (kept := [(x, y) for x, y in line if y is not None])}
        if not drawn:
            return None
        xs, ys = ((0, 1), (0, 1)) if unit else zip(*(point for line in drawn.values() for point in line), strict=True)
        is_count = not unit and all(value == int(value) for value in xs)
        x = Axis.spanning(x_label, xs, smallest_step=1 if is_count else 0)
        return cls(title, x, Axis.spanning(y_label, ys), drawn)


def charts_of(
    runs: Sequence[Run], scored: Sequence[ScoredSplit], robustness: Sequence[Robustness]
) -> dict[str, list[Chart]]:
    """The charts by topic. One that no run has data for is left out."""
    rows = [(each.labels, each.utterance_scores) for each in scored]
    positive, negative = ([precision_recall(*each, label) for each in rows] for label in (True, False))

    def by_epoch(key: str) -> list[Line]:
        return [[(epoch["epoch"], epoch.get(key)) for epoch in run.epochs] for run in runs]

    def line(points: Sequence[Point], scale: int = 1) -> Line:
        return [(scale * float(point.at), point.map) for point in points]

    topics = {
        "Precision, recall and calibration": [
            Chart.of("Talking to me", "Recall", "Precision", positive, unit=True),
            Chart.of("Not talking to me", "Recall", "Precision", negative, unit=True),
            Chart.of("Calibration", "Mean score", "Share of positives", (calibration(*r) for r in rows), unit=True),
        ],
        "Learning": [
            Chart.of("Training loss", "Epoch", "Loss", by_epoch("loss")),
            Chart.of("Tuning loss", "Epoch", "Calibrated cross-entropy", by_epoch("tuning_loss")),
            Chart.of("Tuning mAP", "Epoch", "mAP", by_epoch("tuning_map")),
        ],
        "Robustness": [
            Chart.of("Noise", "SNR (dB)", "mAP", (line(each.snr_db) for each in robustness)),
            Chart.of("Faces removed", "Share of frames (%)", "mAP", (line(r.faces_removed, 100) for r in robustness)),
            Chart.of("People in view", "People", "mAP", (line(each.people) for each in robustness)),
        ],
    }
    return {topic: drawn for topic, charts in topics.items() if (drawn := list(filter(None, charts)))}


def precision_recall(labels: npt.ArrayLike, scores: npt.ArrayLike, positive: bool) -> Line:
    """One class's curve at evenly spaced recalls. The area below it is that class's part of the mAP."""
    if not (curves := Ranking(labels, scores).curves()):
        return []
    recall, precision = curves[0 if positive else 1]
    shown = np.linspace(0, 1, _CURVE_POINTS)
    return list(zip(shown.tolist(), precision[recall.searchsorted(shown)].tolist(), strict=True))


def calibration(labels: npt.ArrayLike, scores: npt.ArrayLike) -> Line:
    mean_scores, positive_shares, _ = calibration_curve(labels, scores)
    return list(zip(mean_scores.tolist(), positive_shares.tolist(), strict=True))
