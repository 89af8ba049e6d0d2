"""Noise to mix into speech: recordings from a folder, such as WHAM!, or generated."""

import functools
from pathlib import Path
from typing import Literal

import numpy as np

from egocache.cache_schema.clip import Media
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform, whole_sound
from egocache.support.digests import digest_json, stamp_of, visible_files
from egocache.support.errors import InputError, MediaError

Purpose = Literal["training", "evaluation"]

_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".aiff")
_EVALUATION_SHARE = 0.2
_LONGEST_S = 120  # only this much of each recording is read, to bound memory


def recordings(folder: Path, purpose: Purpose) -> list[Path]:
    """The recordings for a purpose. A fifth are for evaluation only, and the others for training only.

    A recording's name decides which, so adding others to the folder does not carry it across.
    """
    paths = [path for path in visible_files(folder) if path.suffix.lower() in _SUFFIXES]
    if len(paths) < 2:
        raise InputError(
            f"{folder} must be a folder of at least two recordings ({', '.join(_SUFFIXES)}), since noise for "
            "evaluation is kept apart from noise for training."
        )
    draws = [int(digest_json(path.relative_to(folder).as_posix()), 16) / 2**128 for path in paths]
    limit = np.clip(_EVALUATION_SHARE, np.nextafter(min(draws), 1), max(draws))  # neither purpose goes without
    return [path for path, draw in zip(paths, draws, strict=True) if (draw < limit) == (purpose == "evaluation")]


def excerpt(paths: list[Path], length: int, rng: np.random.Generator) -> Waveform:
    """Noise from a random place in a random recording, which loops if it is short."""
    path = paths[rng.integers(len(paths))]
    samples = _read(path, stamp_of(path))
    start = rng.integers(max(len(samples) - length, 0) + 1)
    return np.resize(samples[start : start + length], length)


@functools.lru_cache(maxsize=32)
def _read(path: Path, _stamp: str) -> Waveform:
    sounds = list(whole_sound(Media(path=str(path), duration_s=_LONGEST_S), 10 * SAMPLE_RATE_HZ))
    if not any(sound.waveform.any() for sound in sounds):
        raise MediaError(f"{path} is silent. Take it out of the noise folder.")
    return np.concatenate([sound.waveform[sound.heard] for sound in sounds])


def generate(length: int, rng: np.random.Generator) -> Waveform:
    """Noise between white and brown, which swells a few times a second, as machines and crowds do."""
    frequencies_hz = np.fft.rfftfreq(length, 1 / SAMPLE_RATE_HZ).clip(min=80)
    coloured = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) * frequencies_hz ** -rng.uniform(0, 1), length)
    turns = rng.uniform(0.5, 4) * np.arange(length) / SAMPLE_RATE_HZ + rng.random()
    return (coloured * (1 + rng.uniform(0, 0.8) * np.sin(2 * np.pi * turns))).astype(np.float32)


def mix(speech: Waveform, noise: Waveform, ratio: float) -> Waveform:
    """Speech with this share of noise, by Eq. 12 of EgoAdapt."""
    return ((1 - ratio) * speech + ratio * noise).astype(np.float32)


def ratio_for(snr_db: float) -> float:
    """The mixing ratio that gives this SNR, for noise as loud as the speech."""
    return 1 / (1 + 10 ** (snr_db / 20))


def as_loud_as(speech: Waveform, noise: Waveform) -> Waveform:
    return noise * np.float32(np.linalg.norm(speech) / max(float(np.linalg.norm(noise)), 1e-12))
