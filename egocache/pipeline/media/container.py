"""A clip's files, and the clock that its sound and picture share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from egocache.cache_schema.clip import Media
from egocache.support.errors import MediaError
from egocache.support.recordings.packets import Timeline, is_bad, open_file, picture_stream, read_packets, try_decoding
from egocache.support.recordings.survey import Survey, survey

Decoded = tuple["av.Packet[Any] | None", list[Any] | None]

_SUSPICIOUS_PACKETS = 8


def open_media(media: Media) -> AbstractContextManager[InputContainer]:
    """Opens the clip's file. FFmpeg's errors, here or inside the block, become a `MediaError` that names it."""
    return open_file(_file_of(media))


def survey_of(media: Media) -> Survey:
    return survey(_file_of(media))


def _file_of(media: Media) -> Path:
    return Path(media.path, "audio/aud.wav") if media.is_segment else Path(media.path)


def stated_duration_s(media: Media) -> float:
    """The clip's length, or 0 if unknown. A file that was cut off may hold less."""
    return media.duration_s or survey_of(media).duration_s


def clip_origin_s(container: InputContainer, media: Media) -> float:
    """The timestamp at which the clip's time is zero."""
    picture = picture_stream(container) if media.from_first_frame else None
    if picture and picture.start_time is not None and picture.time_base:
        return float(picture.start_time * picture.time_base) + media.offset_s
    return (container.start_time or 0) / av.time_base + media.offset_s


def keyframe_before_s(stream: Stream, timestamp_s: float) -> float | None:
    """Where decoding can start in order to reach a timestamp, if the file's index tells."""
    index, tick_s = stream.index_entries, stream.time_base or 0
    position = index.search_timestamp(int(timestamp_s / tick_s)) if tick_s else -1
    return float(index[position].timestamp * tick_s) if position >= 0 else None


def decoded_packets(media: Media, container: InputContainer, stream: Stream) -> Iterator[Decoded]:
    """A stream's packets on a player's timeline, each with its frames, or with None if the decoder rejects it.

    The last packet is None, which flushes the decoder. A stream that is mostly unreadable raises `MediaError`.
    """
    found, packets = survey_of(media), read_packets(container, stream)
    has_only_dts = container.format.name == "avi" and stream.type == "video" and "unordered" in found.picture_quirks
    if found.joins_s:
        packets = (p for p in Timeline(container).follow(read_packets(container)) if p.stream_index == stream.index)
    excess, is_checked = 0, False  # the excess of bad packets over good ones
    for packet in chain(packets, [None]):
        if packet is not None and has_only_dts:
            packet.pts = packet.dts
        frames = try_decoding(stream, packet)
        excess += 1 if is_bad(frames) else -1
        if excess >= _SUSPICIOUS_PACKETS and not is_checked:  # the part in use is mostly bad; the whole need not be
            _refuse_if_mostly_unreadable(media, stream.index)
            is_checked = True
        yield packet, frames


def _refuse_if_mostly_unreadable(media: Media, stream_index: int) -> None:
    with open_media(media) as container:
        stream = container.streams[stream_index]
        are_bad = [is_bad(try_decoding(stream, packet)) for packet in read_packets(container, stream)]
        count = f"{sum(are_bad):,} of its {len(are_bad):,} {stream.type} packets"
    if sum(are_bad) > len(are_bad) / 2:
        raise MediaError(f"{media.path} is damaged: {count} cannot be decoded. Copy or download it again.")
