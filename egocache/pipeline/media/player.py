"""Moves through a file's pictures as a player does, past damage and across joins."""

import bisect
import heapq
import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack

import av
from av.video.frame import PictureType

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ, LONGEST_CLIP_S
from egocache.pipeline.media.container import (
    clip_origin_s,
    decoded_packets,
    is_bad,
    keyframe_before_s,
    open_media,
    survey_of,
)
from egocache.support.errors import MediaError
from egocache.support.recordings.packets import picture_stream, try_decoding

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
            reached_s = self._shown_s
            self._open(is_careful=True)
            self._move_to(reached_s)  # so that the damage is passed, and counted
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
        self._shown_s, self._is_decoding = -math.inf, False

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
        if "unordered" in self._survey.picture_quirks:
            self._pictures = _with_sorted_times(self._pictures)
        self._next: av.VideoFrame | None = None
        self._next_s = -math.inf
        self._advance()

    def _advance(self) -> None:
        self._shown_s, self._shown = self._next_s, self._next
        self._next_s, self._next = next(self._pictures, (math.inf, None))

    def _decode(self) -> Iterator[_Timed]:
        """Pictures in the order of showing, with None for those that are damaged or predicted from damaged ones.

        A B-frame's damage ends at the next P-frame, and any other's at the next keyframe.
        """
        is_broken = False
        lost_b_frames_s: list[float] = []  # a heap
        newest_s = lost_until_s = -math.inf
        expected_s = self._first_s
        has_only_dts = self._container.format.name == "avi" and "unordered" in self._survey.picture_quirks
        for packet, frames in decoded_packets(self._media, self._container, self._stream, has_only_dts):
            if is_bad(frames) and not self._is_careful:
                raise _Damaged
            packet_s = expected_s if packet is None or packet.pts is None else float(packet.pts * self._tick_s)
            is_reference_lost, newest_s = frames is None and packet_s >= newest_s, max(newest_s, packet_s)
            if is_reference_lost:  # take the good pictures that are held back for reordering, before more can be lost
                frames = try_decoding(self._stream, None)
                self._stream.codec_context.flush_buffers()
            elif frames is None:
                heapq.heappush(lost_b_frames_s, packet_s)
                lost_until_s = newest_s
            for frame in frames or ():
                time_s = expected_s if frame.pts is None else float(frame.pts * self._tick_s)
                expected_s = time_s + (self._duration_s(frame) or 1 / GRID_HZ)
                while lost_b_frames_s and lost_b_frames_s[0] < time_s:
                    yield heapq.heappop(lost_b_frames_s), None
                is_b_frame = frame.pict_type == PictureType.B
                is_broken = (is_broken and not frame.key_frame) or (frame.is_corrupt and not is_b_frame)
                is_lost = is_broken or frame.is_corrupt or (is_b_frame and time_s < lost_until_s)
                yield time_s, None if is_lost else frame
            if is_reference_lost:
                yield packet_s if is_broken else min(expected_s, packet_s), None
                is_broken = True

    def _duration_s(self, frame: av.VideoFrame) -> float:
        return float((frame.duration or 0) * self._tick_s)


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
