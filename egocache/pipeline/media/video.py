"""The pictures that a player would show at given frames of the 30 Hz grid."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import numpy.typing as npt
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ, LONGEST_CLIP_S
from egocache.pipeline.media import segment
from egocache.pipeline.media.container import clip_origin_s, keyframe_before_s, open_media, picture_stream
from egocache.support.errors import MediaError

Picture = npt.NDArray[np.uint8]  # [height, width, 3], RGB, upright

# A grid frame is sampled just short of its middle, so rounded or drifting timestamps pick the nearest picture.
_SAMPLE_DELAY_S = 0.015
# Indexes hold decoding times, and reordered pictures are shown a little later than those.
_REORDER_S = 0.25
_SMALLEST_JUMP_S = 0.5  # a seek drains the decoder's threads, which costs about this much decoding


def pictures_at(media: Media, frames: Iterable[int]) -> Iterator[Picture | None]:
    """One picture for each of the rising frame numbers, or None where the file has none."""
    if media.is_segment:
        yield from segment.crops_at(Path(media.path), frames)
        return
    with open_media(media) as container:
        stream = picture_stream(container)
        if stream is None:
            yield from (None for _ in frames)
            return
        player = _Player(container, stream)
        origin_s = clip_origin_s(container, media)
        reformatter = VideoReformatter()  # shared, since setting one up costs more than using it
        converted, picture = None, None
        for frame in frames:
            is_in_clip = media.duration_s is None or frame < round(media.duration_s * GRID_HZ)
            shown = player.shown_at(origin_s + frame / GRID_HZ + _SAMPLE_DELAY_S) if is_in_clip else None
            if shown is not None and shown is not converted:
                rgb = reformatter.reformat(shown, format="rgb24", threads=1)  # threads cost more than the work
                converted, picture = shown, _upright(rgb, shown)
            yield None if shown is None else picture


class TimedPicture(NamedTuple):
    frame: int
    picture: Picture
    scale: float  # from pixels of the file's picture to pixels of this one


def sample_pictures(
    media: Media, stride: int, scale_for: Callable[[int], float]
) -> Generator[TimedPicture, None, None]:
    """Every `stride`-th frame that has a picture, to the clip's end, resized by `scale_for(shorter side)`."""
    with open_media(media) as container:
        stream = picture_stream(container)
        if stream is None:
            return
        player = _Player(container, stream)
        origin_s = clip_origin_s(container, media)
        reformatter = VideoReformatter()
        converted = None
        for frame in range(0, round((media.duration_s or LONGEST_CLIP_S) * GRID_HZ), stride):
            shown = player.shown_at(origin_s + frame / GRID_HZ + _SAMPLE_DELAY_S)
            if shown is None:
                if player.has_ended:
                    return
                continue
            if shown is not converted:
                scale = scale_for(min(shown.width, shown.height))
                width, height = (max(round(side * scale), 1) for side in (shown.width, shown.height))
                resized = reformatter.reformat(shown, width, height, "rgb24", interpolation="AREA")
                converted, picture = shown, _upright(resized, shown)
            yield TimedPicture(frame, picture, scale)


def _upright(rgb: av.VideoFrame, decoded: av.VideoFrame) -> Picture:
    return np.rot90(rgb.to_ndarray().astype(np.uint8, copy=False), round(decoded.rotation / 90))


class _Player:
    """Moves forward through a stream, and jumps over stretches in which nothing is wanted."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        stream.thread_type = "AUTO"
        self._container, self._stream = container, stream
        self._may_seek = True
        self._start_decoding()
        if self._next is None:
            raise MediaError(f"{container.name} has no picture that can be decoded. Copy or download it again.")
        self._first_s = self._next_s

    @property
    def has_ended(self) -> bool:
        return self._next is None

    def shown_at(self, timestamp_s: float) -> av.VideoFrame | None:
        if self._may_seek and timestamp_s > self._next_s + _SMALLEST_JUMP_S:
            self._jump_towards(timestamp_s)
        while self._next_s <= timestamp_s:
            self._advance()
        if self._next is None and self._shown is not None:  # the last picture, whose duration is often too short
            duration_s = float((self._shown.duration or 0) * (self._stream.time_base or 0))
            return self._shown if timestamp_s < self._shown_s + max(duration_s, 1 / GRID_HZ) else None
        return self._shown

    def _jump_towards(self, timestamp_s: float) -> None:
        keyframe_s = keyframe_before_s(self._stream, timestamp_s - _REORDER_S)
        if keyframe_s is None or keyframe_s < self._next_s + _SMALLEST_JUMP_S:
            return
        self._seek(timestamp_s - _REORDER_S)
        if self._next_s > timestamp_s:  # this container's seeks overshoot, so start over without them
            self._may_seek = False
            self._seek(self._first_s - 1)

    def _seek(self, timestamp_s: float) -> None:
        assert self._stream.time_base
        self._container.seek(int(timestamp_s / self._stream.time_base), stream=self._stream)
        self._start_decoding()

    def _start_decoding(self) -> None:
        self._decoded = self._container.decode(self._stream)
        self._next: av.VideoFrame | None = None
        self._next_s = -math.inf
        self._advance()

    def _advance(self) -> None:
        self._shown, self._shown_s = self._next, self._next_s
        self._next = next(self._decoded, None)
        if self._next is None:
            self._next_s = math.inf
        elif self._next.pts is None or self._next.is_corrupt:
            raise MediaError(f"{self._container.name} has damaged or untimed pictures. Encode it again.")
        else:
            self._next_s = self._next.time
