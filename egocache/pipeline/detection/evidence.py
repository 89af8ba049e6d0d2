"""Whether a face is speaking: its mouth moves, and opens as the sound gets louder."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, uniform_filter1d

from egocache.pipeline.detection.speech import STEP_S, Voice, steps_in
from egocache.support.arrays import Array

CONVINCING = 6.0  # this much evidence names a face as the speaker

_LAGS_S = np.arange(-5, 9) * 0.025  # the lags of the sound behind the picture that are tried
_USUAL_LAG_S = 0.04
_SMOOTH_STEPS = 0.7
_RANGE_DB = 35  # below the nearby peak, changes of loudness are the background's
_WINDOW_S = 1.5
_BRIDGED_S = 0.25  # the longest gap between samples of a mouth that still counts as in sight
_IN_STEP = 0.25  # half the correlation of a speaker's opening with rising loudness; a bystander's is zero
_STILL, _STILL_S = 0.06, 0.5  # a mouth that is slower than this for this long is not speaking
_STILLNESS = 1.0  # the evidence against a still mouth, per step
_MARGIN_STEPS = 3  # lips part before the first sound, and close after the last


class LipMotion(NamedTuple):
    """How one person's mouth moves, in eye-to-mouth distances per second."""

    time_s: Array  # [sample], midway between the two pictures compared
    speed: Array  # [sample], of the mouth, beyond what is left in the rest of the face
    opening: Array  # [sample], positive as the mouth opens


class Evidence:
    """Scores each face and step by how much likelier it is to be speaking than not. Zero means chance."""

    def __init__(
        self, voice: Voice, lips: Mapping[str, LipMotion], speech: Iterable[range], out_of_sight: float = 0
    ) -> None:
        """`speech` serves to find how far the sound lags the picture. A hidden face scores `out_of_sight` a step."""
        self._level_db, self._lips, self._out_of_sight = voice.level_db, lips, out_of_sight
        self._people = np.array(list(lips), dtype=object)
        self._seen_s = np.array([motion.time_s[[0, -1]] for motion in lips.values()]).reshape(-1, 2)
        support = -0.5 * (_LAGS_S / _USUAL_LAG_S) ** 2
        for steps in speech:
            support += [max(map(_best_stretch, self._during(steps, lag_s).values()), default=0) for lag_s in _LAGS_S]
        self.lag_s = float(_LAGS_S[support.argmax()])

    def during(self, steps: range) -> dict[str, Array]:
        """The evidence [step] for each face that is in sight during these steps."""
        return self._during(steps, self.lag_s)

    def _during(self, steps: range, lag_s: float) -> dict[str, Array]:
        first = max(steps.start - _MARGIN_STEPS, 0)
        level_db = self._level_db[first : steps.stop + _MARGIN_STEPS]
        rise = np.gradient(gaussian_filter1d(np.maximum(level_db, level_db.max() - _RANGE_DB), _SMOOTH_STEPS))
        times_s = (first + np.arange(len(rise)) + 0.5) * STEP_S - lag_s
        firsts = np.r_[0, np.arange(steps.start + 1, steps.stop) - first]  # the margins count towards the ends
        in_sight = self._people[(self._seen_s[:, 0] < times_s[-1]) & (self._seen_s[:, 1] > times_s[0])]
        return {
            person: np.add.reduceat(_agreement(self._lips[person], times_s, rise, self._out_of_sight), firsts)
            for person in in_sight
        }


def _best_stretch(scores: Array) -> float:
    """The highest sum of consecutive scores, since a face may speak for only part of the time."""
    totals = np.r_[0, scores.cumsum()]
    return float((totals - np.minimum.accumulate(totals)).max())


def _agreement(lips: LipMotion, times_s: Array, rise: Array, out_of_sight: float) -> Array:
    """Summed over steps, the correlation of a mouth's opening with the rise in loudness, less what chance allows."""
    start, stop = lips.time_s.searchsorted([times_s[0], times_s[-1]])
    known_s, speed, opening = (series[max(start - 1, 0) : stop + 1] for series in lips)
    fenced_s = np.r_[-np.inf, known_s, np.inf]
    after = fenced_s.searchsorted(times_s)
    is_seen = fenced_s[after] - fenced_s[after - 1] <= _BRIDGED_S

    def around(values: Array, window_s: float = _WINDOW_S) -> Array:
        window = steps_in(window_s)
        return uniform_filter1d(values * is_seen, window) / uniform_filter1d(is_seen * 1.0, window).clip(min=1e-6)

    opens = np.interp(times_s, known_s, opening)
    product = opens * rise / np.sqrt((around(opens**2) * around(rise**2)).clip(min=1e-9))
    movement = (around(np.interp(times_s, known_s, speed), _STILL_S) / _STILL).clip(0, 1)
    return np.where(is_seen, movement * product.clip(-3, 3) - _IN_STEP - _STILLNESS * (1 - movement), out_of_sight)
