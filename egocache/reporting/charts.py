"""Line charts, laid out for the page's SVG macro, and the curves that go in them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from egocache.heads.scoring.metrics import Ranking, calibration_curve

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
    def of(
        cls, title: str, x_label: str, y_label: str, lines: Mapping[int, Line], *, unit: bool = False
    ) -> "Chart | None":
        """None if there is nothing to draw. With `unit`, both axes go from 0 to 1."""
        drawn = {run: kept for run, line in lines.items() if (kept := [(x, y) for x, y in line if y is not None])}
        if not drawn:
            return None
        xs, ys = ((0, 1), (0, 1)) if unit else zip(*(point for line in drawn.values() for point in line), strict=True)
        is_count = not unit and all(value == int(value) for value in xs)
        x = Axis.spanning(x_label, xs, smallest_step=1 if is_count else 0)
        return cls(title, x, Axis.spanning(y_label, ys), drawn)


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
