"""Looks through a media file once, and remembers what decoding it will need."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Literal

import av
import msgspec
import numpy as np
from av.container import InputContainer
from platformdirs import user_cache_path

from egocache.support.digests import digest_json, stamp_of
from egocache.support.files import write_atomically
from egocache.support.recordings.microphones import channel_weights, microphone_tracks
from egocache.support.recordings.packets import Timeline, open_file, picture_stream, read_packets, try_decoding

Transfer = Literal["sdr", "hlg", "pq"]

_VERSION = 1  # raise it when the same file would give another survey
_WORTH_REMEMBERING_BYTES = 10_000_000
_HDR_TRANSFERS: dict[int, Transfer] = {16: "pq", 18: "hlg"}  # by their numbers in ITU-T H.273
_JOINABLE_FORMATS = ("mpegts", "mpeg", "matroska,webm", "flv")  # their files can be joined end to end
_ORDER_PACKETS = 16
_LARGEST_HEADER_BYTES = 256  # between two packets of a Matroska file


class PictureSurvey(msgspec.Struct, frozen=True):
    width: int  # as stored, before any turn
    height: int
    pixel_aspect: float
    quarter_turns: int  # anticlockwise, as the display matrix asks
    is_mirrored: bool  # the matrix swaps top and bottom before it turns the picture
    transfer: Transfer
    is_unordered: bool  # its timestamps follow the order of decoding, not of showing


class Survey(msgspec.Struct, frozen=True):
    duration_s: float  # from the player's time zero, 0 if unknown. A file that was cut off may state more than it has.
    picture: PictureSurvey | None
    joins_s: tuple[float, ...]  # where its timestamps start again or leap, on the player's timeline
    skipped_s: tuple[tuple[float, float], ...]  # timestamps between which the demuxer skips damaged pictures
    microphone_tracks: tuple[int, ...]  # counted from 0
    channel_weights: tuple[tuple[float, ...], ...]  # for each sound track; empty for FFmpeg's own downmix

    @property
    def has_joins(self) -> bool:
        return bool(self.joins_s)

    @property
    def has_picture(self) -> bool:
        return self.picture is not None

    @property
    def sound_track_count(self) -> int:
        return len(self.channel_weights)

    def size_px(self, rotation_deg: int = 0) -> tuple[int, int]:
        """The upright picture's width and height after a further turn, as boxes count them. Zeros if it has none."""
        if self.picture is None:
            return 0, 0
        width, height = self.picture.width, self.picture.height
        return (height, width) if (self.picture.quarter_turns + rotation_deg // 90) % 2 else (width, height)

    @property
    def picture_quirks(self) -> tuple[str, ...]:
        """Why plain decoding would give wrong pictures. These words enter keys, so they never change."""
        quirks = {
            "hdr": self.picture and self.picture.transfer != "sdr",
            "mirrored": self.picture and self.picture.is_mirrored,
            "unordered": self.picture and self.picture.is_unordered,
            "joined": self.picture and self.has_joins,
            "damaged": self.skipped_s,
        }
        return tuple(word for word, applies in quirks.items() if applies)

    @property
    def sound_quirks(self) -> tuple[str, ...]:
        """Why plain decoding would give wrong sound. These words enter keys, so they never change."""
        quirks = {
            "tracks": len(self.microphone_tracks) > 1,
            "channels": any(self.channel_weights[track] for track in self.microphone_tracks),
            "joined": self.microphone_tracks and self.has_joins,
        }
        return tuple(word for word, applies in quirks.items() if applies)


def survey(path: Path) -> Survey:
    """What the file holds. It is read again only if it may have changed. Raises `MediaError` if it is unreadable."""
    return _remembered(path, stamp_of(path)) if path.is_file() else _survey(path)


@functools.lru_cache(maxsize=1024)
def _remembered(path: Path, stamp: str) -> Survey:
    if path.stat().st_size < _WORTH_REMEMBERING_BYTES:
        return _survey(path)
    note = user_cache_path("egocache") / "surveys" / digest_json([_VERSION, str(path.resolve()), stamp])
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(note.read_bytes(), type=Survey)
    found = _survey(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, msgspec.json.encode(found))
    return found


def _survey(path: Path) -> Survey:
    with open_file(path) as container:
        duration_s, track_count = (container.duration or 0) / av.time_base, len(container.streams.audio)
        is_joinable = container.format.name in _JOINABLE_FORMATS
        picture = _survey_picture(container)
    joins_s: list[float] = []
    skipped_s: tuple[tuple[float, float], ...] = ()
    if is_joinable:
        with open_file(path) as container:
            timeline = Timeline(container)
            skipped_s = tuple(_skipped_stretches(container, timeline.follow(read_packets(container))))
            found_s = timeline.end_s - (container.start_time or 0) / av.time_base
            shown = picture_stream(container)
            joins_s = (shown and timeline.joins_s[shown.index]) or max(timeline.joins_s.values(), key=len, default=[])
        duration_s = found_s if joins_s else max(found_s, duration_s)
    weights = tuple(channel_weights(path, track, duration_s) for track in range(track_count))
    return Survey(duration_s, picture, tuple(sorted(joins_s)), skipped_s, microphone_tracks(path), weights)


def _survey_picture(container: InputContainer) -> PictureSurvey | None:
    stream = picture_stream(container)
    if stream is None or stream.codec_context is None:
        return None
    packets = read_packets(container, stream)
    opening = list(islice(packets, _ORDER_PACKETS))
    frames = (frame for packet in chain(opening, packets, [None]) for frame in try_decoding(stream, packet) or ())
    first = next(frames, None) or av.VideoFrame(stream.width, stream.height)
    is_unordered = False
    if stream.codec_context.has_b_frames and _is_rising(packet.pts for packet in opening):
        shown = (frame.pts for frame in chain([first], islice(frames, _ORDER_PACKETS)))
        is_unordered = container.format.name == "avi" or not _is_rising(shown)  # AVI has no times of showing
    is_mirrored = False
    if matrix := first.side_data.get("DISPLAYMATRIX"):
        is_mirrored = bool(np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0)
    return PictureSurvey(
        width=first.width,
        height=first.height,
        pixel_aspect=float(stream.sample_aspect_ratio or 1),
        quarter_turns=round(first.rotation / 90),
        is_mirrored=is_mirrored,
        transfer=_HDR_TRANSFERS.get(first.color_trc, "sdr"),
        is_unordered=is_unordered,
    )


def _is_rising(timestamps: Iterable[int | None]) -> bool:
    return all(earlier <= later for earlier, later in pairwise(each for each in timestamps if each is not None))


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
