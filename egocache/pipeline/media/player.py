"""Moves through a file's pictures as a player does, past damage and across joins."""

import bisect
import heapq
import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import av
from av.video.frame import PictureType

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ, LONGEST_CLIP_S
from egocache.pipeline.media.container import (
    DamageCount,
    clip_origin_s,
    keyframe_before_s,
    open_media,
    packets_of,
    survey_of,
)
from egocache.support.errors import MediaError
from egocache.support.recordings.packets import picture_stream

_Timed = tuple[float, av.VideoFrame | None]  # a timestamp in seconds, and the picture, or None if it is damaged

# A grid frame is sampled just short of its middle, so rounded or drifting timestamps pick the nearest picture.
_SAMPLE_DELAY_S = 0.015
# Indexes hold decoding times, and reordered pictures are shown a little later than those.
_REORDER_S = 0.25
_ROUNDING_S = 1e-6
_REORDER_PICTURES = 16  # the most that H.264 and HEVC allow
_SMALLEST_JUMP_S = 0.5  # a seek drains the decoder's threads, which costs about this much decoding


class _Damaged(Exception):
    """Threads that decode several pictures at once have met damage, and cannot tell in which."""


class Player:
    """Moves forward through a clip, and jumps over stretches in which nothing is wanted.

    At the first sign of damage it opens the file again and decodes one picture at a time, to find what is lost.
    `files` closes what it opens.
    """

    def __init__(self, media: Media, files: ExitStack) -> None:
        self.damaged_count = 0  # of the pictures that it has passed
        self._media, self._files, self._survey = media, files, survey_of(media)
        self._may_seek = not self._survey.has_joins
        self._open(is_careful=False)

    @property
    def has_ended(self) -> bool:
        return self._next_s == math.inf

    @property
    def shown_since_s(self) -> float:
        """The time in the clip at which the picture that was asked for last came on show."""
        return self._shown_s - self._origin_s

    @property
    def part(self) -> int:
        """How many joins lie before that picture."""
        return bisect.bisect(self._survey.joins_s, self._shown_s + _ROUNDING_S)

    def shown_at(self, frame: int) -> av.VideoFrame | None:
        """The picture at a frame of the clip's grid, which must not lie before the last one asked for."""
        timestamp_s = self._origin_s + frame / GRID_HZ + _SAMPLE_DELAY_S
        try:
            self._move_to(timestamp_s)
        except _Damaged:
            self._open(is_careful=True)
            self._move_to(timestamp_s)
        if any(start_s <= timestamp_s < end_s for start_s, end_s in self._survey.skipped_s):
            return None
        if self.has_ended and self._shown is not None:  # the last picture, whose duration is often too short
            duration_s = max(self._duration_s(self._shown), 1 / GRID_HZ)
            return self._shown if timestamp_s < self._shown_s + duration_s else None
        return self._shown

    def quickest_frames(self) -> list[int]:
        """The frames of the clip that are reached straight from a keyframe. Empty if the file's index does not tell."""
        frames = []
        before_s = self._origin_s + (self._media.duration_s or LONGEST_CLIP_S)
        while (found_s := keyframe_before_s(self._stream, before_s)) is not None and self._origin_s <= found_s:
            frames.append(math.ceil((found_s + self._reorder_s - self._origin_s - _SAMPLE_DELAY_S) * GRID_HZ))
            before_s = min(found_s, before_s) - _REORDER_S
        return frames[::-1]

    def _open(self, is_careful: bool) -> None:
        self._container = self._files.enter_context(open_media(self._media))
        stream = picture_stream(self._container)
        assert stream
        assert stream.time_base
        stream.thread_type = "SLICE" if is_careful else "AUTO"
        self._stream, self._tick_s, self._is_careful = stream, stream.time_base, is_careful
        self._origin_s = clip_origin_s(self._container, self._media)
        self._reorder_s = _REORDER_S if stream.codec_context.has_b_frames else 0
        self._first_s = self._next_s = float((stream.start_time or 0) * stream.time_base)
        self._is_decoding = False

    def _move_to(self, timestamp_s: float) -> None:
        if self._may_seek and timestamp_s > self._next_s + _SMALLEST_JUMP_S:
            keyframe_s = keyframe_before_s(self._stream, timestamp_s - self._reorder_s)
            if keyframe_s is not None and keyframe_s >= self._next_s + _SMALLEST_JUMP_S:
                self._seek(timestamp_s - self._reorder_s)
                if self._next_s > timestamp_s:  # this container's seeks overshoot, so start over without them
                    self._may_seek = False
                    self._seek(self._first_s - 1)
        if not self._is_decoding:
            self._start_decoding()
            if self.has_ended:
                raise MediaError(f"{self._media.path} has no picture that can be decoded. Copy or download it again.")
        while self._next_s <= timestamp_s:
            self._advance()
            self.damaged_count += self._shown is None

    def _seek(self, timestamp_s: float) -> None:
        self._container.seek(int(timestamp_s / self._tick_s), stream=self._stream)
        self._start_decoding()

    def _start_decoding(self) -> None:
        self._pictures, self._is_decoding = self._decode(), True
        if self._survey.picture and self._survey.picture.is_unordered:
            self._pictures = _with_sorted_times(self._pictures)
        self._next: av.VideoFrame | None = None
        self._next_s = -math.inf
        self._advance()

    def _advance(self) -> None:
        self._shown_s, self._shown = self._next_s, self._next
        self._next_s, self._next = next(self._pictures, (math.inf, None))

    def _decode(self) -> Iterator[_Timed]:
        """Pictures in the order of showing. None stands for one that is lost or shows damage."""
        is_broken = False
        for time_s, frame in self._decode_packets():
            if frame is None:
                yield time_s, None
                continue
            is_broken &= not frame.key_frame
            if frame.is_corrupt and frame.pict_type != PictureType.B:  # painted over, and others are predicted from it
                is_broken = True
            yield time_s, None if is_broken or frame.is_corrupt else frame

    def _decode_packets(self) -> Iterator[_Timed]:
        """What the decoder gives, with None for a packet that it rejects and for the pictures predicted from that."""
        has_only_dts = self._container.format.name == "avi" and "unordered" in self._survey.picture_quirks
        damage, losses = DamageCount(self._media, self._stream), _Losses()
        expected_s = 0.0
        for packet in packets_of(self._container, self._stream, self._survey.has_joins):
            if packet is not None:
                packet.pts = packet.dts if has_only_dts else packet.pts
                packet_s = expected_s if packet.pts is None else float(packet.pts * self._tick_s)
                losses.add(packet_s, packet.is_keyframe)
            try:
                frames = self._stream.decode(packet)
                is_bad = any(frame.is_corrupt for frame in frames)
            except av.FFmpegError:
                frames, is_bad = [], True
            if is_bad and not self._is_careful:
                raise _Damaged
            damage.add(is_bad)
            if is_bad and not frames and packet is not None and losses.reject(packet_s):
                frames = self._drain()
            for frame in frames:
                time_s = expected_s if frame.pts is None else float(frame.pts * self._tick_s)
                expected_s = time_s + (self._duration_s(frame) or 1 / GRID_HZ)
                yield from losses.take_before(time_s)
                if time_s not in losses.times_s:
                    yield time_s, frame
        yield from losses.take_before(math.inf)

    def _drain(self) -> list[av.VideoFrame]:
        """The good pictures that the decoder holds back for reordering, which what follows could displace."""
        frames = []
        with suppress(av.FFmpegError):
            frames = self._stream.decode(None)
        self._stream.codec_context.flush_buffers()
        return frames

    def _duration_s(self, frame: av.VideoFrame) -> float:
        return float((frame.duration or 0) * self._tick_s)


class _Losses:
    """Works out from the packets' times, in the order of decoding, which pictures a rejected packet costs."""

    def __init__(self) -> None:
        self.times_s: set[float] = set()
        self._unreported_s: list[float] = []  # a heap
        self._newest_s = self._lost_until_s = -math.inf

    def add(self, time_s: float, is_keyframe: bool) -> None:
        self._newest_s = max(self._newest_s, time_s)
        if is_keyframe:
            self._lost_until_s = -math.inf
        if time_s < self._lost_until_s:
            self._lose(time_s)

    def reject(self, time_s: float) -> bool:
        """Marks the packet that was added last as bad. Returns whether all is lost up to the next keyframe."""
        is_b_frame = time_s < self._newest_s  # only the B-frames beside it depend on it
        self._lost_until_s = max(self._lost_until_s, self._newest_s if is_b_frame else math.inf)
        self._lose(time_s)
        return not is_b_frame

    def take_before(self, time_s: float) -> Iterator[_Timed]:
        while self._unreported_s and self._unreported_s[0] < time_s:
            yield heapq.heappop(self._unreported_s), None

    def _lose(self, time_s: float) -> None:
        if time_s not in self.times_s:
            self.times_s.add(time_s)
            heapq.heappush(self._unreported_s, time_s)


def _with_sorted_times(pictures: Iterator[_Timed]) -> Iterator[_Timed]:
    """The decoder's order is right, so each picture in turn takes the earliest timestamp that is left."""
    times_s: list[float] = []
    waiting: deque[av.VideoFrame | None] = deque()
    for time_s, picture in pictures:
        heapq.heappush(times_s, time_s)
        waiting.append(picture)
        if len(waiting) > _REORDER_PICTURES:
            yield heapq.heappop(times_s), waiting.popleft()
    yield from zip(sorted(times_s), waiting, strict=True)
