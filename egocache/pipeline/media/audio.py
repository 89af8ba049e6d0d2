"""Stretches of sound as mono, placed by timestamp so that dropouts, drift and damage shift nothing."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import numpy.typing as npt

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import LONGEST_CLIP_S
from egocache.pipeline.media.container import (
    clip_origin_s,
    decoded_packets,
    keyframe_before_s,
    open_media,
    survey_of,
)
from egocache.support.errors import MediaError
from egocache.support.recordings.packets import open_file

SAMPLE_RATE_HZ = 16_000
_DRIFT_LIMIT_S = 0.02  # under one Whisper step, and over the rounding in containers' timestamps
_SEEK_LEAD_S = 2.0  # lets the decoder settle

Waveform = npt.NDArray[np.float32]


class Sound(NamedTuple):
    waveform: Waveform  # [samples], zeros where not heard
    heard: npt.NDArray[np.bool_]  # [samples], false where the file has no sound, or damaged sound


class Piece(NamedTuple):
    start: int  # the position of its first sample in the clip
    samples: Waveform

    @property
    def stop(self) -> int:
        return self.start + len(self.samples)


def sounds_at(media: Media | None, windows: Iterable[range]) -> Iterator[Sound]:
    """The sound at 16 kHz in each range of samples. The ranges come in order of their starts, and may overlap."""
    return (sound for sound, _ in _mix(media, windows, SAMPLE_RATE_HZ))


def whole_sound(media: Media, window_samples: int, rate_hz: int = SAMPLE_RATE_HZ) -> Generator[Sound, None, None]:
    """Consecutive windows, from the clip's start to its last sample."""
    starts = range(0, LONGEST_CLIP_S * rate_hz, window_samples)
    for sound, is_last in _mix(media, (range(start, start + window_samples) for start in starts), rate_hz):
        if is_last:
            if length := len(np.trim_zeros(sound.heard, "b")):
                yield Sound(sound.waveform[:length], sound.heard[:length])
            return
        yield sound


def read_plainly(path: Path, longest_s: int) -> Waveform:
    """The start of a sound file, without the survey that a clip gets, as a folder of noise has thousands of files."""
    pieces = [np.zeros(0, np.float32)]
    with open_file(path) as container:
        stream = container.streams.best("audio")
        frames = container.decode(stream) if isinstance(stream, av.AudioStream) else ()
        for start, samples in _resample(frames, (container.start_time or 0) / av.time_base, SAMPLE_RATE_HZ, ()):
            if start >= longest_s * SAMPLE_RATE_HZ:
                break
            pieces.append(samples[: longest_s * SAMPLE_RATE_HZ - start])
    return np.concatenate(pieces)


def tracks_of(media: Media) -> tuple[int, ...]:
    """The sound tracks that make up the clip's sound, counted from 0: those that it names, or every microphone's."""
    source = media.sound or media
    found = survey_of(source)
    if max(media.sound_tracks, default=0) > found.sound_track_count:
        raise MediaError(
            f"{source.path} has {found.sound_track_count} sound tracks, and track {max(media.sound_tracks)} is asked "
            "for. Correct `audio_track` in clips.csv, and ingest it again."
        )
    return tuple(number - 1 for number in media.sound_tracks) or found.microphone_tracks


def _mix(media: Media | None, windows: Iterable[range], rate_hz: int) -> Iterator[tuple[Sound, bool]]:
    """Each window's sound, summed over the tracks, and whether all of them end before the window does."""
    tracks = [_decode_track(media, track, rate_hz) for track in tracks_of(media)] if media else []
    buffers: list[deque[Piece]] = [deque() for _ in tracks]
    for window in windows:
        mixed = Sound(np.zeros(len(window), np.float32), np.zeros(len(window), bool))
        for pieces, buffer in zip(tracks, buffers, strict=True):
            waveform = np.zeros(len(window), np.float32)
            _refill(buffer, pieces, window)
            for piece in buffer:
                first, stop = max(piece.start, window.start), min(piece.stop, window.stop)
                if first < stop:
                    place = slice(first - window.start, stop - window.start)
                    waveform[place] = piece.samples[first - piece.start : stop - piece.start]
                    mixed.heard[place] = True
            mixed.waveform[:] += waveform
        yield mixed, all(not buffer or buffer[-1].stop < window.stop for buffer in buffers)


def _refill(buffer: deque[Piece], pieces: Iterator[Piece], window: range) -> None:
    """Drops the pieces that end before the window, and decodes on to its end."""
    while buffer and buffer[0].stop <= window.start:
        buffer.popleft()
    while (not buffer or buffer[-1].stop < window.stop) and (piece := next(pieces, None)):
        if piece.stop > window.start:
            buffer.append(piece)


def _decode_track(media: Media, track: int, rate_hz: int) -> Iterator[Piece]:
    """One track of the clip's sound, as mono."""
    source = media.sound or media
    found = survey_of(source)
    with open_media(source) as container:
        stream, origin_s = container.streams.audio[track], clip_origin_s(container, source)
        if stream.codec_context is None:
            raise MediaError(f"{source.path}: sound track {track + 1} is in a format that FFmpeg cannot decode.")
        may_seek = source.offset_s > _SEEK_LEAD_S and not found.has_joins
        if may_seek and keyframe_before_s(stream, origin_s - _SEEK_LEAD_S):
            container.seek(int((origin_s - _SEEK_LEAD_S) * av.time_base))
        frames = chain.from_iterable(
            [None] if own is None else own for _, own in decoded_packets(source, container, stream)
        )
        stop = math.inf if media.duration_s is None else round(media.duration_s * rate_hz)
        for start, samples in _resample(frames, origin_s, rate_hz, found.channel_weights[track]):
            if start >= stop:
                return
            yield Piece(start, samples[: int(min(len(samples), stop - start))])


def _resample(
    frames: Iterable[av.AudioFrame | None], origin_s: float, rate_hz: int, weights: tuple[float, ...]
) -> Iterator[Piece]:
    """Sound is one unbroken run until its timestamps disagree with its length, or None marks a damaged packet."""
    run: _Run | None = None
    for frame in chain(frames, [None]):
        if run and not (frame and run.is_continued_by(frame)):
            yield from run.feed(None)
            run = None
        if frame:
            run = run or _Run(frame, origin_s, rate_hz, weights)
            yield from run.feed(frame)


class _Run:
    """Resamples one unbroken run of sound, and mixes its channels."""

    def __init__(self, first: av.AudioFrame, origin_s: float, rate_hz: int, weights: tuple[float, ...]) -> None:
        if len(weights) == first.layout.nb_channels:
            self._resampler, self._weights = av.AudioResampler("s32", rate=rate_hz), np.array(weights, np.float32)
        else:  # for integer output FFmpeg scales its downmix so as not to clip, as in the WAV files that labs use
            self._resampler, self._weights = av.AudioResampler("s32", "mono", rate_hz), np.ones(1, np.float32)
        self._format = _format_of(first)
        self._expected_s = origin_s if first.time is None else first.time
        self._position = round((self._expected_s - origin_s) * rate_hz)

    def is_continued_by(self, frame: av.AudioFrame) -> bool:
        is_on_time = frame.time is None or abs(frame.time - self._expected_s) <= _DRIFT_LIMIT_S
        return is_on_time and _format_of(frame) == self._format

    def feed(self, frame: av.AudioFrame | None) -> Iterator[Piece]:
        """The samples that are ready after this frame. None ends the run."""
        if frame is not None:
            self._expected_s += frame.samples / frame.sample_rate
        for resampled in self._resampler.resample(frame):
            channels = resampled.to_ndarray().reshape(resampled.samples, -1).astype(np.float32) / np.float32(2**31)
            yield Piece(self._position, channels.dot(self._weights))
            self._position += resampled.samples


def _format_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name
