"""95% intervals for a score, and for one model's gain over another on the same rows.

The rows of a group, such as four views of one meeting, are not independent, so whole groups are resampled. This is a
jackknife with Student's t, because a percentile bootstrap is too narrow with as few groups as most datasets have.
benchmarks/interval_coverage.py measures both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from scipy import special

from egocache.heads.scoring.metrics import Ranking
from egocache.support.arrays import Floats

FEWEST_GROUPS = 4
_MOST_GROUPS = 200  # more are merged into this many, which keeps the time linear in the number of rows


@dataclass(frozen=True)
class Estimate:
    value: float | None  # the mean over seeds; None unless both labels occur
    interval: tuple[float, float] | None = None
    why_no_interval: str | None = None


@dataclass(frozen=True)
class Jackknife:
    """A model's score on all rows, and again without each group in turn. NaN stands for no score."""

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

    def score(self) -> Estimate:
        value = float(self.by_seed.mean())
        if reason := self._why_no_interval():
            return Estimate(None if np.isnan(value) else value, why_no_interval=reason)
        # On the logit scale the interval stays between 0 and 100, and is longer on the side that has more room.
        share = value / 100
        margin = self._margin(self.without_group, [self.by_seed]) / (value * (1 - share))
        low, high = 100 * special.expit(special.logit(share) + np.array([-margin, margin]))
        return Estimate(value, (float(low), float(high)))

    def gain_over(self, baseline: "Jackknife") -> Estimate:
        """Paired: both must be of the same rows, so that what is merely hard about a group cancels."""
        gain = float(self.by_seed.mean() - baseline.by_seed.mean())
        if (reason := self._why_no_interval()) and baseline._why_no_interval():
            return Estimate(None if np.isnan(gain) else gain, why_no_interval=reason)
        margin = self._margin(self.without_group - baseline.without_group, [self.by_seed, baseline.by_seed])
        return Estimate(gain, (gain - margin, gain + margin))

    def _why_no_interval(self) -> str | None:
        if (count := len(self.without_group)) < FEWEST_GROUPS:
            return f"it takes {FEWEST_GROUPS} independent groups of clips, and these rows come from {count}"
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
