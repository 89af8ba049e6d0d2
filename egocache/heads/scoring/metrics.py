"""Ego4D's Talking-to-Me metrics, in percent."""

import numpy as np
import numpy.typing as npt

from egocache.support.arrays import Floats

_RESAMPLES = 500


def mean_average_precision(labels: npt.ArrayLike, scores: npt.ArrayLike) -> float | None:
    """The mean of both classes' interpolated average precision; None unless both occur. Chance is near 50."""
    return _Ranking(labels, scores).mean_average_precision(1.0)


def accuracy(labels: npt.ArrayLike, scores: npt.ArrayLike) -> float:
    return 100 * float(np.mean((np.asarray(scores) >= 0.5) == np.asarray(labels, dtype=bool)))


def calibration_error(labels: npt.ArrayLike, scores: npt.ArrayLike) -> float:
    """How far the scores in each tenth are from the share of positives there, on average. Not in percent."""
    values = np.asarray(scores, dtype=np.float64)
    excess = np.bincount((values * 10).astype(int).clip(max=9), values - np.asarray(labels))
    return float(np.abs(excess).sum() / len(values))


def map_interval(
    labels: npt.ArrayLike, scores: npt.ArrayLike, clips: npt.ArrayLike, baseline: npt.ArrayLike | None = None
) -> tuple[float, float] | None:
    """A 95% bootstrap interval. Whole clips are resampled, since a clip's rows are not independent.

    With another model's scores as `baseline`, it is the paired interval of the gain over that model.
    """
    names, clip = np.unique(np.asarray(clips), return_inverse=True)
    if len(names) < 2:
        return None
    ranking, other = _Ranking(labels, scores), None if baseline is None else _Ranking(labels, baseline)
    values = []
    for counts in np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), _RESAMPLES):
        if (value := ranking.mean_average_precision(counts[clip])) is not None:
            values.append(value - ((other and other.mean_average_precision(counts[clip])) or 0))
    return (float(np.percentile(values, 2.5)), float(np.percentile(values, 97.5))) if values else None


class _Ranking:
    """Tied rows share a rank and enter together; the official code takes them in whichever order they sort."""

    def __init__(self, labels: npt.ArrayLike, scores: npt.ArrayLike) -> None:
        distinct, rank = np.unique(-np.asarray(scores, dtype=np.float64), return_inverse=True)
        self._cell = np.asarray(labels, dtype=bool) * len(distinct) + rank
        self._cell_count = 2 * len(distinct)

    def mean_average_precision(self, weights: npt.ArrayLike) -> float | None:
        """With each row counted `weights` times."""
        counts = np.bincount(self._cell, np.broadcast_to(weights, self._cell.shape), self._cell_count)
        negatives, positives = counts.astype(np.float64).reshape(2, -1)
        if not (positives.any() and negatives.any()):
            return None
        return 50 * (_average_precision(positives, negatives) + _average_precision(negatives[::-1], positives[::-1]))


def _average_precision(hits: Floats, misses: Floats) -> float:
    """All-point VOC, from the counts at each rank."""
    precision = hits.cumsum() / (hits + misses).cumsum().clip(min=1)
    interpolated = np.maximum.accumulate(precision[::-1])[::-1]
    return float((hits * interpolated).sum() / hits.sum())
