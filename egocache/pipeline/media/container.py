"""A clip's files, and the clock that its sound and picture share."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from egocache.cache_schema.clip import Media
from egocache.pipeline.media import segment
from egocache.support.digests import stamp_of
from egocache.support.errors import MediaError
from egocache.support.recordings.packets import Timeline, open_file, picture_stream, read_packets
from egocache.support.recordings.survey import Survey, survey

_SUSPICIOUS_PACKETS = 8


def open_media(media: Media) -> AbstractContextManager[InputContainer]:
    """Opens the clip's file. FFmpeg's errors, here or inside the block, become a `MediaError` that names it."""
    return open_file(_file_of(media))


def survey_of(media: Media) -> Survey:
    return survey(_file_of(media))


def _file_of(media: Media) -> Path:
    return Path(media.path, segment.SOUND) if media.is_segment else Path(media.path)


def stated_duration_s(media: Media) -> float:
    """The clip's length, or 0 if unknown. A file that was cut off may hold less."""
    in_file_s = survey_of(media).duration_s
    return media.duration_s or in_file_s


def stated_picture_s(media: Media) -> float:
    """The same for its picture alone."""
    with open_media(media) as container:
        stream = picture_stream(container)
        if stream and stream.duration and stream.time_base and not survey_of(media).has_joins:
            return float(stream.duration * stream.time_base)
    return stated_duration_s(media)


def clip_origin_s(container: InputContainer, media: Media) -> float:
    """The timestamp at which the clip's time is zero."""
    picture = picture_stream(container) if media.from_first_frame else None
    if picture and picture.start_time is not None and picture.time_base:
        return float(picture.start_time * picture.time_base) + media.offset_s
    return (container.start_time or 0) / av.time_base + media.offset_s


def keyframe_before_s(stream: Stream, timestamp_s: float) -> float | None:
    """Where decoding can start in order to reach a timestamp, if the file's index tells."""
    if not stream.time_base:
        return None
    position = stream.index_entries.search_timestamp(int(timestamp_s / stream.time_base))
    return float(stream.index_entries[position].timestamp * stream.time_base) if position >= 0 else None


def packets_of(container: InputContainer, stream: Stream, has_joins: bool) -> Iterator["av.Packet[Any] | None"]:
    """A stream's packets with a player's timestamps, and last None, which flushes a decoder."""
    if has_joins:
        packets = Timeline(container).follow(read_packets(container))
        yield from (packet for packet in packets if packet.stream_index == stream.index)
    else:
        yield from read_packets(container, stream)
    yield None


class DamageCount:
    """Counts the packets that a decoder rejects, and refuses a stream of which most are."""

    def __init__(self, media: Media, stream: Stream) -> None:
        self._path, self._stream_index = _file_of(media), stream.index
        self._excess = 0  # of bad packets over good ones

    def add(self, is_bad: bool) -> None:
        self._excess += 1 if is_bad else -1
        if self._excess == _SUSPICIOUS_PACKETS:  # the part in use is mostly bad, which the whole need not be
            _refuse_if_mostly_unreadable(self._path, self._stream_index, stamp_of(self._path))


@functools.lru_cache(maxsize=64)
def _refuse_if_mostly_unreadable(path: Path, stream_index: int, _stamp: str) -> None:
    bad = total = 0
    with open_file(path) as container:
        stream = container.streams[stream_index]
        for packet in read_packets(container, stream):
            total += 1
            try:
                bad += any(frame.is_corrupt for frame in packet.decode())
            except av.FFmpegError:
                bad += 1
        if bad > total / 2:
            raise MediaError(
                f"{path} is damaged: {bad:,} of its {total:,} {stream.type} packets cannot be decoded. "
                "Copy or download it again."
            )
