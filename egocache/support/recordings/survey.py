"""Looks through a media file once, and remembers what decoding it will need."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Literal

import av
import msgspec
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from platformdirs import user_cache_path

from egocache.support.arrays import Array
from egocache.support.digests import digest_json, remember, stamp_of
from egocache.support.recordings.packets import Timeline, open_file, picture_stream, read_packets, try_decoding

Transfer = Literal["sdr", "hlg", "pq"]

_VERSION = 2  # raise it when the same file would give another survey
_WORTH_REMEMBERING_BYTES = 10_000_000
_HDR_TRANSFERS: dict[int, Transfer] = {16: "pq", 18: "hlg"}  # by their numbers in ITU-T H.273
_JOINABLE_FORMATS = ("mpegts", "mpeg", "matroska,webm", "flv")  # their files can be joined end to end
_ORDER_PACKETS = 16
_LARGEST_HEADER_BYTES = 256  # between two packets of a Matroska file

_RATE_HZ = 8000
_BLOCK_SAMPLES = 2000  # a quarter of a second
_SPEECH_BINS = slice(200 * _BLOCK_SAMPLES // _RATE_HZ, None)  # above a subwoofer's range, and most wind
_PLACES = 24  # of a longer recording, half a second is heard at this many places
_LARGEST_LOUDSPEAKER_LAYOUT = 8  # 7.1
_NOT_A_MICROPHONE = Disposition.dub | Disposition.comment | Disposition.visual_impaired | Disposition.descriptions
_SILENT_POWER = 1e-7  # -70 dB of full scale


class Survey(msgspec.Struct):
    """What a file holds. The quirks say why plain decoding would be wrong; they enter keys, so they never change."""

    duration_s: float  # from the player's time zero, 0 if unknown. A file that was cut off may state more than it has.
    sound_track_count: int
    has_picture: bool = False
    picture_s: float = 0.0  # the stated length of the picture alone, 0 if unknown
    upright_px: tuple[int, int] = (0, 0)  # width and height
    pixel_aspect: float = 1.0  # of the upright picture
    transfer: Transfer = "sdr"
    joins_s: tuple[float, ...] = ()  # where its timestamps start again or leap, on the player's timeline
    skipped_s: tuple[tuple[float, float], ...] = ()  # timestamps between which the demuxer skips damaged pictures
    microphone_tracks: tuple[int, ...] = ()  # counted from 0
    channel_weights: tuple[tuple[float, ...], ...] = ()  # for each sound track; empty for FFmpeg's own downmix
    picture_quirks: tuple[str, ...] = ()
    sound_quirks: tuple[str, ...] = ()

    def size_px(self, rotation_deg: int = 0) -> tuple[int, int]:
        """The upright picture's width and height after a further turn, as boxes count them."""
        return self.upright_px[::-1] if rotation_deg % 180 else self.upright_px


def survey(path: Path) -> Survey:
    """What the file holds. It is read again only if it may have changed. Raises `MediaError` if it is unreadable."""
    return _remembered(path, stamp_of(path)) if path.is_file() else _survey(path)


@functools.lru_cache(maxsize=1024)
def _remembered(path: Path, stamp: str) -> Survey:
    note = user_cache_path("egocache") / "surveys" / digest_json([_VERSION, str(path.resolve()), stamp])
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(note.read_bytes(), type=Survey)
    found = _survey(path)
    if path.stat().st_size >= _WORTH_REMEMBERING_BYTES:
        remember(note, msgspec.json.encode(found))
    return found


def _survey(path: Path) -> Survey:
    with open_file(path) as container:
        found = Survey((container.duration or 0) / av.time_base, len(container.streams.audio))
        if (stream := picture_stream(container)) and stream.codec_context is not None:
            _survey_picture(found, container, stream)
        if container.format.name in _JOINABLE_FORMATS:
            _survey_timestamps(found, path)
        tracks = found.microphone_tracks = _microphone_tracks(path, container)
    found.channel_weights = tuple(_channel_weights(path, n, found.duration_s) for n in range(found.sound_track_count))
    has_weights = any(found.channel_weights[track] for track in tracks)
    found.sound_quirks = _those_that_hold(tracks=len(tracks) > 1, channels=has_weights, joined=tracks and found.joins_s)
    return found


def _those_that_hold(**quirks: object) -> tuple[str, ...]:
    return tuple(word for word, holds in quirks.items() if holds)


def _survey_picture(found: Survey, container: InputContainer, stream: av.VideoStream) -> None:
    packets = read_packets(container, stream)
    opening = list(islice(packets, _ORDER_PACKETS))
    frames = (frame for packet in chain(opening, packets, [None]) for frame in try_decoding(stream, packet) or ())
    first = next(frames, None) or av.VideoFrame(stream.width, stream.height)
    is_unordered = False  # whether its timestamps follow the order of decoding, and not of showing
    if stream.codec_context.has_b_frames and _is_rising(packet.pts for packet in opening):
        shown = (frame.pts for frame in chain([first], islice(frames, _ORDER_PACKETS)))
        is_unordered = container.format.name == "avi" or not _is_rising(shown)  # AVI has no times of showing
    matrix = first.side_data.get("DISPLAYMATRIX")
    is_mirrored = matrix and np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0
    found.has_picture, found.picture_s = True, float((stream.duration or 0) * (stream.time_base or 0))
    found.upright_px, found.pixel_aspect = (first.width, first.height), float(stream.sample_aspect_ratio or 1)
    if round(first.rotation / 90) % 2:
        found.upright_px, found.pixel_aspect = found.size_px(90), 1 / found.pixel_aspect
    found.transfer = _HDR_TRANSFERS.get(first.color_trc, "sdr")
    found.picture_quirks = _those_that_hold(hdr=found.transfer != "sdr", mirrored=is_mirrored, unordered=is_unordered)


def _is_rising(timestamps: Iterable[int | None]) -> bool:
    return all(earlier <= later for earlier, later in pairwise(each for each in timestamps if each is not None))


def _survey_timestamps(found: Survey, path: Path) -> None:
    """Reads through the whole file, without decoding, for joins and skipped damage."""
    with open_file(path) as container:
        timeline, shown = Timeline(container), picture_stream(container)
        found.skipped_s = tuple(_skipped_stretches(container, timeline.follow(read_packets(container))))
        joins_s = (shown and timeline.joins_s[shown.index]) or max(timeline.joins_s.values(), key=len, default=[])
        read_s = timeline.end_s - (container.start_time or 0) / av.time_base
    found.duration_s = max(read_s, found.duration_s)
    if joins_s:  # the stated lengths are one part's
        found.joins_s, found.duration_s, found.picture_s = tuple(sorted(joins_s)), read_s, 0.0
    found.picture_quirks += _those_that_hold(joined=shown and joins_s, damaged=found.skipped_s)


def _skipped_stretches(container: InputContainer, packets: Iterable["av.Packet[Any]"]) -> Iterator[tuple[float, float]]:
    """Matroska's demuxer passes over damage without an error. It shows as missing bytes where pictures are missing."""
    stream = picture_stream(container) if container.format.name == "matroska,webm" else None
    next_byte, shown_until, has_lost_bytes = 0, None, False
    for packet in packets:
        if stream is None or packet.pos is None:
            continue
        has_lost_bytes |= packet.pos > next_byte + _LARGEST_HEADER_BYTES
        next_byte = max(next_byte, packet.pos) + packet.size
        if packet.stream_index == stream.index and packet.pts is not None:
            duration = packet.duration or 0
            if has_lost_bytes and shown_until is not None and packet.pts > shown_until + duration / 2:
                yield float(shown_until * packet.time_base), float(packet.pts * packet.time_base)
            shown_until, has_lost_bytes = max(shown_until or 0, packet.pts + duration), False


def _channel_weights(path: Path, track: int, duration_s: float) -> tuple[float, ...]:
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
    if layout.name.endswith("channels") and count <= _LARGEST_LOUDSPEAKER_LAYOUT:
        layout = av.AudioLayout(f"{count}c")  # the usual layout for their number, which FFmpeg assumes
    subwoofer_power = power[[channel.name == "LFE" for channel in layout.channels]].sum()
    is_array = count > _LARGEST_LOUDSPEAKER_LAYOUT or subwoofer_power > power.max() / 100
    return (1 / count,) * count if is_array else ()


def _microphone_tracks(path: Path, container: InputContainer) -> tuple[int, ...]:
    """The track that a player would choose, and then each further one that holds sound which that one lacks.

    Tracks are counted from 0. One in another language, a commentary or a spatial copy is not a microphone.
    """
    streams, main = container.streams.audio, container.streams.best("audio")
    if not isinstance(main, av.AudioStream):
        return ()
    chosen, heard = [streams.index(main)], None
    for track, stream in enumerate(streams):
        is_other_version = stream.language not in (None, "und", main.language) or stream.disposition & _NOT_A_MICROPHONE
        if stream is main or stream.codec_context is None or stream.channels > 2 or is_other_version:
            continue
        heard, own = heard or _loudness(path, chosen[0]), _loudness(path, track)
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
    places, blocks = (_PLACES, 2) if duration_s > _PLACES / 2 else (1, 4 * _PLACES)
    for place in range(places):
        with suppress(av.FFmpegError):
            container.seek((container.start_time or 0) + int(duration_s * place / places * av.time_base))
        yield from islice(_blocks(container, stream), blocks)


def _blocks(container: InputContainer, stream: av.AudioStream) -> Iterator[Array]:
    """Blocks of sound [sample, channel] from the container's present place on, without what cannot be decoded."""
    count, resampler = stream.channels, av.AudioResampler("flt", rate=_RATE_HZ, frame_size=_BLOCK_SAMPLES)
    for packet in read_packets(container, stream):
        with suppress(av.FFmpegError, ValueError):  # ValueError: the sound has changed its format
            for frame in stream.decode(packet):
                if frame.layout.nb_channels == count:
                    yield from (block.to_ndarray().reshape(-1, count) for block in resampler.resample(frame))
