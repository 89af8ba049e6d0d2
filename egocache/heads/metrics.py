"""Ego4D's Talking-to-Me metrics, in percent."""

import numpy as np
import numpy.typing as npt


def mean_average_precision(labels: npt.ArrayLike, scores: npt.ArrayLike) -> float | None:
    """The mean of both classes' interpolated average precision; None unless both occur. Chance is near 50."""
    is_positive, scores = np.asarray(labels, dtype=bool), np.asarray(scores, dtype=np.float64)
    if is_positive.all() or not is_positive.any():
        return None
    return 50 * (_average_precision(is_positive, scores) + _average_precision(~is_positive, -scores))


def _average_precision(is_hit: npt.NDArray[np.bool_], scores: npt.NDArray[np.float64]) -> float:
    """All-point VOC. Tied rows enter together; the official code takes them in whichever order they sort."""
    _, rank = np.unique(-scores, return_inverse=True)
    hits = np.bincount(rank, weights=is_hit)
    precision = hits.cumsum() / np.bincount(rank).cumsum()
    interpolated = np.maximum.accumulate(precision[::-1])[::-1]
    return float(hits @ interpolated / hits.sum())


def accuracy(labels: npt.ArrayLike, scores: npt.ArrayLike) -> float:
    return 100 * float(np.mean((np.asarray(scores) >= 0.5) == np.asarray(labels, dtype=bool)))
