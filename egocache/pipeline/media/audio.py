"""Stretches of sound as 16 kHz mono, placed by timestamp so that dropouts and drift shift nothing."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
import numpy.typing as npt

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import LONGEST_CLIP_S
from egocache.pipeline.media.container import clip_origin_s, keyframe_before_s, open_media

SAMPLE_RATE_HZ = 16_000
_DRIFT_LIMIT_S = 0.02  # under one Whisper step, and over the rounding in containers' timestamps
_SEEK_LEAD_S = 2.0  # lets the decoder settle

Waveform = npt.NDArray[np.float32]


class Sound(NamedTuple):
    waveform: Waveform  # [samples], zeros where not heard
    heard: npt.NDArray[np.bool_]  # [samples], false where the file has no sound


def sounds_at(media: Media | None, windows: Iterable[range]) -> Iterator[Sound]:
    """The sound in each range of samples. The ranges come in order of their starts, and may overlap."""
    return (sound for sound, _ in _read(media, windows))


def whole_sound(media: Media, window_samples: int) -> Generator[Sound, None, None]:
    """Consecutive windows, from the clip's start to its last sample."""
    starts = range(0, LONGEST_CLIP_S * SAMPLE_RATE_HZ, window_samples)
    for sound, is_last in _read(media, (range(start, start + window_samples) for start in starts)):
        if is_last:
            if length := len(np.trim_zeros(sound.heard, "b")):
                yield Sound(sound.waveform[:length], sound.heard[:length])
            return
        yield sound


def _read(media: Media | None, windows: Iterable[range]) -> Iterator[tuple[Sound, bool]]:
    """Each window's sound, and whether the file's sound ends before the window does."""
    pieces = decode_pieces(media) if media else iter(())
    kept: deque[tuple[int, Waveform]] = deque()
    for window in windows:
        while kept and _end(kept[0]) <= window.start:
            kept.popleft()
        while (not kept or _end(kept[-1]) < window.stop) and (piece := next(pieces, None)):
            if _end(piece) > window.start:
                kept.append(piece)
        sound = Sound(np.zeros(len(window), np.float32), np.zeros(len(window), bool))
        for start, samples in kept:
            first, stop = max(start, window.start), min(start + len(samples), window.stop)
            if first < stop:
                sound.waveform[first - window.start : stop - window.start] = samples[first - start : stop - start]
                sound.heard[first - window.start : stop - window.start] = True
        yield sound, not kept or _end(kept[-1]) < window.stop


def _end(piece: tuple[int, Waveform]) -> int:
    return piece[0] + len(piece[1])


def decode_pieces(media: Media) -> Iterator[tuple[int, Waveform]]:
    """Runs of samples, each with its first sample's position in the clip."""
    with open_media(media) as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream):
            return
        origin_s = clip_origin_s(container, media)
        if media.offset_s > _SEEK_LEAD_S and keyframe_before_s(stream, origin_s - _SEEK_LEAD_S):
            container.seek(int((origin_s - _SEEK_LEAD_S) * av.time_base))
        stop = math.inf if media.duration_s is None else round(media.duration_s * SAMPLE_RATE_HZ)
        for start, samples in _resample(container.decode(stream), origin_s):
            if start >= stop:
                return
            yield start, samples[: int(min(len(samples), stop - start))]


def _resample(frames: Iterable[av.AudioFrame], origin_s: float) -> Iterator[tuple[int, Waveform]]:
    """Sound is one unbroken run for as long as its timestamps agree with its length."""
    run: _Run | None = None
    for frame in frames:
        if run is None or not run.is_continued_by(frame):
            if run:
                yield from run.feed(None)
            run = _Run(frame, origin_s)
        yield from run.feed(frame)
    if run:
        yield from run.feed(None)


class _Run:
    def __init__(self, first: av.AudioFrame, origin_s: float) -> None:
        # For integer output FFmpeg scales its downmix so as not to clip, as in the WAV files that labs use.
        self._resampler = av.AudioResampler("s32", "mono", SAMPLE_RATE_HZ)
        self._form = _form_of(first)
        self._expected_s = origin_s if first.time is None else first.time
        self._position = round((self._expected_s - origin_s) * SAMPLE_RATE_HZ)

    def is_continued_by(self, frame: av.AudioFrame) -> bool:
        is_on_time = frame.time is None or abs(frame.time - self._expected_s) <= _DRIFT_LIMIT_S
        return is_on_time and _form_of(frame) == self._form

    def feed(self, frame: av.AudioFrame | None) -> Iterator[tuple[int, Waveform]]:
        """None flushes."""
        if frame is not None:
            self._expected_s += frame.samples / frame.sample_rate
        for resampled in self._resampler.resample(frame):
            yield self._position, resampled.to_ndarray()[0].astype(np.float32) / np.float32(2**31)
            self._position += resampled.samples


def _form_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name
