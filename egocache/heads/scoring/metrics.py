"""Ego4D's Talking-to-Me metrics, the curves that they summarise, and their 95% intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from scipy import special

from egocache.support.arrays import Array, Floats
from egocache.support.errors import InputError

_CALIBRATION_BINS = 10
_FEWEST_GROUPS = 4
_MOST_GROUPS = 200  # more are merged into this many, which keeps the time linear in the number of rows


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


@dataclass(frozen=True)
class Measurement:
    value: float | None  # the mean over seeds; None unless both labels occur
    interval: tuple[float, float] | None = None
    why_no_interval: str | None = None


@dataclass(frozen=True)
class Jackknife:
    """A model's score on all rows, and again without each group in turn. NaN stands for no score.

    The rows of a group, such as four views of one meeting, are not independent, so whole groups are left out. With as
    few groups as most datasets have, a percentile bootstrap is too narrow: see benchmarks/interval_coverage.py.
    """

    by_seed: Floats  # [seed]
    without_group: Floats  # [group], the mean over seeds
    group_sizes: npt.NDArray[np.int64]  # [group], in rows

    @classmethod
    def of(cls, labels: npt.ArrayLike, scores: npt.ArrayLike, groups: npt.ArrayLike) -> "Jackknife":
        """Of the mAP. `scores` is [row], or [seed, row]."""
        group = np.unique(np.asarray(groups), return_inverse=True)[1] % _MOST_GROUPS
        sizes = np.bincount(group)
        rankings = [Ranking(labels, each) for each in np.atleast_2d(np.asarray(scores))]
        whole = [ranking.mean_average_precision() for ranking in rankings]
        parts = [[ranking.mean_average_precision(group != out) for ranking in rankings] for out in range(len(sizes))]
        return cls(np.array(whole, dtype=float), np.array(parts, dtype=float).mean(axis=1), sizes)

    def score(self) -> Measurement:
        value = float(self.by_seed.mean())
        if reason := self._why_no_interval():
            return Measurement(None if np.isnan(value) else value, why_no_interval=reason)
        # On the logit scale the interval stays between 0 and 100, and is longer on the side that has more room.
        share = value / 100
        margin = self._margin(self.without_group, [self.by_seed]) / (value * (1 - share))
        low, high = 100 * special.expit(special.logit(share) + np.array([-margin, margin]))
        return Measurement(value, (float(low), float(high)))

    def gain_over(self, baseline: "Jackknife") -> Measurement:
        """Paired: both must be of the same rows, so that what is merely hard about a group cancels."""
        gain = float(self.by_seed.mean() - baseline.by_seed.mean())
        if (reason := self._why_no_interval()) and baseline._why_no_interval():
            return Measurement(None if np.isnan(gain) else gain, why_no_interval=reason)
        margin = self._margin(self.without_group - baseline.without_group, [self.by_seed, baseline.by_seed])
        return Measurement(gain, (gain - margin, gain + margin))

    def _why_no_interval(self) -> str | None:
        if (count := len(self.without_group)) < _FEWEST_GROUPS:
            return f"it takes {_FEWEST_GROUPS} independent groups of clips, and these rows come from {count}"
        if np.isnan(self.without_group).any():
            return "one of the two labels occurs in fewer than two groups"
        if np.ptp(self.without_group) < 1e-9:
            return "the score is the same without any one group, so its uncertainty cannot be measured"
        return None

    def _margin(self, without_group: Floats, seeds: Sequence[Floats]) -> float:
        """Half the interval. It allows for other groups and, where a model has several seeds, for other seeds."""
        # Groups of unequal sizes are worth fewer equal ones (Kish's effective sample size).
        effective_groups = self.group_sizes.sum() ** 2 / np.square(self.group_sizes).sum()
        parts = [((len(without_group) - 1) * without_group.var(), max(effective_groups - 1, 1))]
        parts += [(each.var(ddof=1) / len(each), len(each) - 1) for each in seeds if len(each) > 1]
        variances, degrees = np.transpose(parts)
        if not variances.any():
            return 0.0
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / degrees).sum()  # Welch and Satterthwaite
        return float(special.stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variances.sum()))
