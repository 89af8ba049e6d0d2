"""Stretches of sound as mono, placed by timestamp so that dropouts, drift and damage shift nothing."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

import av
import numpy as np
import numpy.typing as npt

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import LONGEST_CLIP_S
from egocache.pipeline.media.container import clip_origin_s, decoded_packets, keyframe_before_s, open_media, survey_of
from egocache.support.errors import MediaError

SAMPLE_RATE_HZ = 16_000
_DRIFT_LIMIT_S = 0.02  # under one Whisper step, and over the rounding in containers' timestamps
_SEEK_LEAD_S = 2.0  # lets the decoder settle

Waveform = npt.NDArray[np.float32]
_Run = tuple[int, float, int]  # an unbroken stretch of sound: its number, its first timestamp and its count of channels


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
    return (sound for sound, _ in _mix(media, windows, SAMPLE_RATE_HZ, None))


def whole_sound(
    media: Media, window_samples: int, rate_hz: int = SAMPLE_RATE_HZ, side: int | None = None
) -> Generator[Sound, None, None]:
    """Consecutive windows, from the clip's start to its last sample. `side` takes one channel of a stereo mix."""
    starts = range(0, LONGEST_CLIP_S * rate_hz, window_samples)
    for sound, is_last in _mix(media, (range(start, start + window_samples) for start in starts), rate_hz, side):
        if is_last:
            if length := len(np.trim_zeros(sound.heard, "b")):
                yield Sound(sound.waveform[:length], sound.heard[:length])
            return
        yield sound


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


def _mix(media: Media | None, windows: Iterable[range], rate_hz: int, side: int | None) -> Iterator[tuple[Sound, bool]]:
    """Each window's sound, summed over the tracks, and whether all of them end before the window does."""
    tracks = [_decode_track(media, track, rate_hz, side) for track in tracks_of(media)] if media else []
    buffers: list[deque[Piece]] = [deque() for _ in tracks]
    for window in windows:
        waveforms, heard = np.zeros((len(tracks), len(window)), np.float32), np.zeros(len(window), bool)
        for pieces, buffer, waveform in zip(tracks, buffers, waveforms, strict=True):
            while buffer and buffer[0].stop <= window.start:
                buffer.popleft()
            while (not buffer or buffer[-1].stop < window.stop) and (piece := next(pieces, None)):
                if piece.stop > window.start:
                    buffer.append(piece)
            for piece in buffer:
                first, stop = max(piece.start, window.start), min(piece.stop, window.stop)
                if first < stop:
                    place = slice(first - window.start, stop - window.start)
                    waveform[place], heard[place] = piece.samples[first - piece.start : stop - piece.start], True
        yield Sound(waveforms.sum(axis=0), heard), all(not own or own[-1].stop < window.stop for own in buffers)


def _decode_track(media: Media, track: int, rate_hz: int, side: int | None) -> Iterator[Piece]:
    """One track of the clip's sound, resampled, with its channels mixed into one."""
    source = media.sound or media
    found, stop = survey_of(source), round((media.duration_s or LONGEST_CLIP_S) * rate_hz)
    with open_media(source) as container:
        stream, origin_s = container.streams.audio[track], clip_origin_s(container, source)
        if stream.codec_context is None:
            raise MediaError(f"{source.path}: sound track {track + 1} is in a format that FFmpeg cannot decode.")
        if source.offset_s > _SEEK_LEAD_S and not found.joins_s and keyframe_before_s(stream, origin_s - _SEEK_LEAD_S):
            container.seek(int((origin_s - _SEEK_LEAD_S) * av.time_base))
        in_runs = _in_runs((frames for _, frames in decoded_packets(source, container, stream)), origin_s)
        for (_, start_s, channel_count), run in groupby(in_runs, key=lambda pair: pair[0]):
            layout, weights = None, np.array(found.channel_weights[track])
            if len(weights) != channel_count:
                layout, weights = ("mono", np.ones(1)) if side is None else ("stereo", np.eye(2)[side])
            # For integer output FFmpeg scales its downmix so as not to clip, as in the WAV files that labs use.
            resampler, position = av.AudioResampler("s32", layout, rate_hz), round((start_s - origin_s) * rate_hz)
            for _, frame in chain(run, [(None, None)]):  # no frame flushes the resampler
                for ready in resampler.resample(frame):
                    if position >= stop:
                        return
                    channels = ready.to_ndarray().reshape(ready.samples, -1)[: stop - position]
                    yield Piece(position, (channels.dot(weights) / 2**31).astype(np.float32))
                    position += ready.samples


def _in_runs(packets: Iterable[list[av.AudioFrame] | None], origin_s: float) -> Iterator[tuple[_Run, av.AudioFrame]]:
    """Sound is one run until a packet is damaged, its format changes, or its timestamps disagree with its length."""
    run, run_format, expected_s = (0, origin_s, 0), None, origin_s
    for frames in packets:
        if frames is None:
            run_format = None
        for frame in frames or ():
            time_s = expected_s if frame.time is None else frame.time
            own_format = frame.sample_rate, frame.format.name, frame.layout.name
            if own_format != run_format or abs(time_s - expected_s) > _DRIFT_LIMIT_S:
                run, run_format, expected_s = (run[0] + 1, time_s, frame.layout.nb_channels), own_format, time_s
            expected_s += frame.samples / frame.sample_rate
            yield run, frame
