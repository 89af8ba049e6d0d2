"""How loud each step of sound is, and its timbre."""

import numpy as np
from scipy.fft import dct

from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.support.arrays import Array

_BANDS = 32
_LOWEST_HZ, _HIGHEST_HZ = 100, 7000
_VOICE_HZ = 250, 4000  # wind and handling noise lie mostly below
_FLOOR = 1e-10


def level_and_cepstrum(waveform: Waveform, step_samples: int, coefficients: int) -> tuple[Array, Array]:
    """Decibels of full scale [step], and mel cepstra [step, coefficient] without coefficient 0."""
    steps = np.pad(waveform, (0, -len(waveform) % step_samples)).reshape(-1, step_samples)
    window = np.hanning(step_samples)
    power = 2 * np.abs(np.fft.rfft(steps * window)) ** 2 / (step_samples * (window**2).sum())
    hz = np.fft.rfftfreq(step_samples, 1 / SAMPLE_RATE_HZ)
    level_db = 10 * np.log10(power[:, (hz >= _VOICE_HZ[0]) & (hz <= _VOICE_HZ[1])].sum(axis=1) + _FLOOR)
    edges, spacing = np.linspace(_mel(_LOWEST_HZ), _mel(_HIGHEST_HZ), _BANDS + 2, retstep=True)
    triangles = (1 - np.abs(_mel(hz)[:, None] - edges[1:-1]) / spacing).clip(min=0)
    return level_db, dct(np.log(power @ triangles + _FLOOR), norm="ortho")[:, 1 : coefficients + 1]


def _mel(hz: Array | float) -> Array:
    return np.log1p(np.asarray(hz) / 700)
