"""How speech sounds, when there is some, and where its voice changes, in the steps of the `voice` stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt
from scipy.fft import dct
from scipy.signal import find_peaks

from egocache.cache_schema.entry import Entry
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.support.arrays import Array

Flags = npt.NDArray[np.bool_]

STEP_MS = 32
STEP_S = STEP_MS / 1000
LONGEST_STEPS = 930  # an utterance fits Whisper's 30 s
_SILENCE_DB = -100
_CONTINUING_SHARE = 0.5  # speech goes on until its probability falls to this share of the threshold
_SHORTEST_S = 0.12

_COMPARED_S = 2.5  # of speech on each side of a possible change
_FEWEST_COMPARED_S = 0.4
_CHANGE = 5.0  # the gain in log likelihood per feature that marks a new voice
_SNAP_S = 0.25  # a change moves to the quietest step this near

_BANDS = 32
_MEL_RANGE_HZ = 100, 7000
_VOICE_HZ = 250, 4000  # wind and handling noise lie mostly below
_FLOOR = 1e-10


def level_and_cepstrum(waveform: Waveform, step_samples: int, coefficients: int) -> tuple[Array, Array]:
    """Decibels of full scale [step], and mel cepstra [step, coefficient] without coefficient 0."""
    steps = np.pad(waveform, (0, -len(waveform) % step_samples)).reshape(-1, step_samples)
    window = np.hanning(step_samples)
    power = 2 * np.abs(np.fft.rfft(steps * window)) ** 2 / (step_samples * (window**2).sum())
    hz = np.fft.rfftfreq(step_samples, 1 / SAMPLE_RATE_HZ)
    level_db = 10 * np.log10(power[:, (hz >= _VOICE_HZ[0]) & (hz <= _VOICE_HZ[1])].sum(axis=1) + _FLOOR)
    mel, (lowest, highest) = np.log1p(hz / 700), np.log1p(np.array(_MEL_RANGE_HZ) / 700)
    edges, spacing = np.linspace(lowest, highest, _BANDS + 2, retstep=True)
    triangles = (1 - np.abs(mel[:, None] - edges[1:-1]) / spacing).clip(min=0)
    return level_db, dct(np.log(power @ triangles + _FLOOR), norm="ortho")[:, 1 : coefficients + 1]


@dataclass(frozen=True)
class Voice:
    """What the `voice` stage measured in a clip."""

    probability: Array  # [step], of speech
    level_db: Array  # [step]
    cepstrum: Array  # [step, coefficient]

    @classmethod
    def read(cls, entry: Entry) -> Self:
        steps = entry.read(entry.rows_in_order)
        level_db = np.where(steps.present, steps.columns["level_db"], _SILENCE_DB)
        return cls(steps.columns["values"][:, 0], level_db, steps.columns["cepstrum"])

    def voiced(self, threshold: float) -> Flags:
        """Whether each step is speech."""
        flags = np.zeros(len(self.probability), dtype=bool)
        for run in runs_of(self.probability >= _CONTINUING_SHARE * threshold):
            if len(run) >= steps_in(_SHORTEST_S) and self.probability[run].max() >= threshold:
                flags[run] = True
        return flags

    def runs(self, voiced: Flags, max_pause_s: float) -> Iterator[range]:
        """Speech with its short pauses. A long run is cut where it is quiet."""
        for run in runs_of(voiced, steps_in(max_pause_s)):
            start = run.start
            while run.stop - start > LONGEST_STEPS:
                cut = self._quietest(start + LONGEST_STEPS // 3, start + 2 * LONGEST_STEPS // 3)
                yield range(start, cut)
                start = cut
            yield range(start, run.stop)

    def changes(self, run: range, voiced: Flags) -> list[int]:
        """Steps within a run at which the timbre and loudness before and after differ most, and enough."""
        steps = run.start + np.flatnonzero(voiced[run])
        reach, fewest = steps_in(_COMPARED_S), steps_in(_FEWEST_COMPARED_S)
        if len(steps) <= 2 * fewest:
            return []
        features = np.column_stack([self.cepstrum[steps], self.level_db[steps]]).astype(np.float64)
        sums = np.cumsum(np.pad([features, features**2], ((0, 0), (1, 0), (0, 0))), axis=1)
        middle = np.arange(fewest, len(steps) - fewest + 1)
        first, last = (middle - reach).clip(min=0), (middle + reach).clip(max=len(steps))

        def cost(start: Array, stop: Array) -> Array:
            """The negative log likelihood of these steps under a Gaussian of their own, but for a constant."""
            mean, square = (sums[:, stop] - sums[:, start]) / (stop - start)[:, None]
            return (stop - start) * np.log(square - mean**2 + 1e-2).mean(axis=1) / 2

        gain = cost(first, last) - cost(first, middle) - cost(middle, last)
        peaks, _ = find_peaks(gain, height=_CHANGE, distance=reach // 2)
        snap = steps_in(_SNAP_S)
        return [self._quietest(steps[middle[peak] - snap], steps[middle[peak] + snap]) for peak in peaks]

    def _quietest(self, start: int, stop: int) -> int:
        return int(start + self.level_db[start:stop].argmin())


def steps_in(seconds: float) -> int:
    return round(seconds / STEP_S)


def runs_of(flags: Flags, bridged: int = 0) -> list[range]:
    """The stretches that are true, joined across gaps of up to `bridged` steps."""
    places = np.flatnonzero(flags)
    groups = np.split(places, np.flatnonzero(np.diff(places) > bridged + 1) + 1)
    return [range(group[0], group[-1] + 1) for group in groups if len(group)]
