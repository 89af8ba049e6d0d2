"""Decides from a file's sound which tracks and channels are microphones, and how to mix them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from egocache.support.arrays import Array
from egocache.support.recordings.packets import open_file, read_packets

_RATE_HZ = 8000
_BLOCK_SAMPLES = 2000  # a quarter of a second
_SPEECH_BINS = slice(200 * _BLOCK_SAMPLES // _RATE_HZ, None)  # above a subwoofer's range, and most wind
_PLACES = 24  # of a longer recording, half a second is heard at this many places
_LARGEST_LOUDSPEAKER_LAYOUT = 8  # 7.1
_NOT_A_MICROPHONE = Disposition.dub | Disposition.comment | Disposition.visual_impaired | Disposition.descriptions
_SILENT_POWER = 1e-7  # -70 dB of full scale


def channel_weights(path: Path, track: int, duration_s: float) -> tuple[float, ...]:
    """The weight of each channel in the mono mix. It is empty where FFmpeg's own downmix is right.

    That downmix leaves out the subwoofer's channel, which in an array is a microphone like any other. It also adds
    channels that may be in opposite phase, and fails on more channels than it has a layout for.
    """
    with open_file(path) as container:
        stream = container.streams.audio[track]
        if stream.codec_context is None or stream.channels < 2:
            return ()
        count, layout = stream.channels, stream.layout
        if layout.name.startswith("ambisonic"):
            return (1.0, *[0.0] * (count - 1))  # the first channel hears all directions alike
        covariance = np.zeros((count, count))
        for block in _sampled_blocks(container, stream, duration_s):
            spectrum = np.fft.rfft(block.T * np.hanning(_BLOCK_SAMPLES))[:, _SPEECH_BINS]
            covariance += (spectrum @ spectrum.conj().T).real
    power = covariance.diagonal()
    signs = np.where(covariance[power.argmax()] < -0.5 * np.sqrt(power * power.max()), -1.0, 1.0)
    signs *= signs[0]
    if covariance.sum() < signs @ covariance @ signs / 4:  # the plain sum loses over 6 dB
        return tuple((signs / count).tolist())
    if count > _LARGEST_LOUDSPEAKER_LAYOUT or power[_subwoofers(layout)].sum() > power.max() / 100:
        return (1 / count,) * count
    return ()


def _subwoofers(layout: av.AudioLayout) -> list[int]:
    if layout.name.endswith("channels"):  # they have no names, so FFmpeg assumes the usual layout for their number
        layout = av.AudioLayout(f"{layout.nb_channels}c")
    return [index for index, channel in enumerate(layout.channels) if channel.name == "LFE"]


def microphone_tracks(path: Path) -> tuple[int, ...]:
    """The track that a player would choose, and then each further one that holds sound which that one lacks.

    Tracks are counted from 0. One in another language, a commentary or a spatial copy is not a microphone.
    """
    with open_file(path) as container:
        streams, main = container.streams.audio, container.streams.best("audio")
        if not isinstance(main, av.AudioStream):
            return ()
        chosen = [streams.index(main)]
        others = [
            track
            for track, stream in enumerate(streams)
            if stream is not main
            and stream.codec_context is not None
            and stream.channels <= 2
            and stream.language in (None, "und", main.language)
            and not stream.disposition & _NOT_A_MICROPHONE
        ]
    if others:
        heard = _loudness(path, chosen[0])
        for track in others:
            own = _loudness(path, track)
            # Neighbouring blocks count too, since two encodings of one sound can be a little apart in time.
            if any(power > max(10 * max(heard[b - 1], heard[b], heard[b + 1]), 0.01) for b, power in own.items()):
                chosen.append(track)
    return tuple(chosen)


def _loudness(path: Path, track: int) -> dict[int, float]:
    """Each block's power as a share of the loudest block's, by its number on the file's clock."""
    with open_file(path) as container:
        stream = container.streams.audio[track]
        first = round(float((stream.start_time or 0) * (stream.time_base or 0)) * _RATE_HZ / _BLOCK_SAMPLES)
        powers = np.array([block.var(axis=0).max() for block in _blocks(container, stream)])
    shares = powers / powers.max() if powers.max(initial=0) > _SILENT_POWER else []
    return defaultdict(float, enumerate(shares, first))


def _sampled_blocks(container: InputContainer, stream: av.AudioStream, duration_s: float) -> Iterator[Array]:
    if duration_s <= _PLACES / 2:
        yield from islice(_blocks(container, stream), 4 * _PLACES)
        return
    for place in range(_PLACES):
        with suppress(av.FFmpegError):
            container.seek((container.start_time or 0) + int(duration_s * place / _PLACES * av.time_base))
        yield from islice(_blocks(container, stream), 2)


def _blocks(container: InputContainer, stream: av.AudioStream) -> Iterator[Array]:
    """Blocks of sound [sample, channel] from the container's present place on, without what cannot be decoded."""
    count, resampler = stream.channels, av.AudioResampler("flt", rate=_RATE_HZ, frame_size=_BLOCK_SAMPLES)
    for packet in read_packets(container, stream):
        with suppress(av.FFmpegError, ValueError):  # ValueError: the sound has changed its format
            for frame in stream.decode(packet):
                if frame.layout.nb_channels == count:
                    yield from (block.to_ndarray().reshape(-1, count) for block in resampler.resample(frame))
