"""Ego4D's Talking-to-Me metrics, and the curves that they summarise."""

import numpy as np
import numpy.typing as npt

from egocache.support.arrays import Array, Floats
from egocache.support.errors import InputError

_CALIBRATION_BINS = 10


def mean_average_precision(labels: npt.ArrayLike, scores: npt.ArrayLike) -> float | None:
    """Ego4D's mAP, in percent: the mean of the positive and the negative class's average precision.

    Precision is interpolated, as in Pascal VOC. Rows with tied scores enter together, so their order does not matter.
    Chance is near 50 at any balance of classes. The result is None unless both labels occur.

    Args:
        labels: 1 or 0 for each row.
        scores: a number for each row, higher where the label is more likely to be 1.
    """
    return Ranking(labels, scores).mean_average_precision()


def accuracy(labels: npt.ArrayLike, scores: npt.ArrayLike) -> float:
    """The percentage of rows that are right when a score of 0.5 or more is taken as positive."""
    return 100 * float(np.mean((np.asarray(scores) >= 0.5) == np.asarray(labels, dtype=bool)))


def calibration_error(labels: npt.ArrayLike, scores: npt.ArrayLike) -> float:
    """The expected calibration error, from 0 to 1: the mean distance of the calibration curve from the diagonal."""
    mean_scores, positive_shares, counts = calibration_curve(labels, scores)
    return float(np.average(np.abs(mean_scores - positive_shares), weights=counts))


def calibration_curve(labels: npt.ArrayLike, scores: npt.ArrayLike) -> tuple[Array, Array, Array]:
    """The mean score, the share of positives and the number of rows, in each tenth of the range that has any."""
    values = np.asarray(scores, dtype=np.float64)
    tenths = (values * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
    _, bins, counts = np.unique(tenths, return_inverse=True, return_counts=True)
    return np.bincount(bins, values) / counts, np.bincount(bins, np.asarray(labels)) / counts, counts


class Ranking:
    """Rows sorted once by falling score, so that many subsets of them can be scored quickly."""

    def __init__(self, labels: npt.ArrayLike, scores: npt.ArrayLike) -> None:
        labels, scores = np.asarray(labels), np.asarray(scores, dtype=np.float64)
        if labels.ndim != 1 or labels.shape != scores.shape:
            raise InputError(f"Give one score for each label. Their shapes are {scores.shape} and {labels.shape}.")
        if not np.isin(labels, (0, 1)).all() or np.isnan(scores).any():
            raise InputError("Every label must be 1 or 0, and no score may be NaN.")
        distinct, rank = np.unique(-scores, return_inverse=True)
        self._cell = labels.astype(bool) * len(distinct) + rank  # in a table of [label, rank]
        self._cell_count = 2 * len(distinct)

    def curves(self, kept: npt.ArrayLike = True) -> list[tuple[Floats, Floats]]:
        """Recall and interpolated precision at each rank, of the positive class and then of the negative one.

        `kept` is a mask of the rows to use. There are no curves unless both labels occur among them.
        """
        counts = np.bincount(self._cell, np.broadcast_to(kept, self._cell.shape), self._cell_count)
        negatives, positives = counts.astype(np.float64).reshape(2, -1)
        if not (positives.any() and negatives.any()):
            return []
        return [_precision_recall(positives, negatives), _precision_recall(negatives[::-1], positives[::-1])]

    def mean_average_precision(self, kept: npt.ArrayLike = True) -> float | None:
        areas = [np.average(precision, weights=np.diff(recall, prepend=0)) for recall, precision in self.curves(kept)]
        return 50 * float(sum(areas)) if areas else None


def _precision_recall(hits: Floats, misses: Floats) -> tuple[Floats, Floats]:
    """From the number of rows of the class, and of the other class, at each rank."""
    found = hits.cumsum()
    precision = found / (found + misses.cumsum()).clip(min=1)
    return found / found[-1], np.maximum.accumulate(precision[::-1])[::-1]
