"""The pictures that a player would show at given frames of the 30 Hz grid, past damage and across joins."""

import bisect
import functools
import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import numpy.typing as npt
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter
from PIL import Image

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ, LONGEST_CLIP_S
from egocache.pipeline.media.colour import tone_mapped
from egocache.pipeline.media.container import clip_origin_s, decoded_packets, keyframe_before_s, open_media, survey_of
from egocache.support.arrays import Array
from egocache.support.errors import MediaError
from egocache.support.recordings.packets import is_bad, picture_stream, try_decoding

Picture = npt.NDArray[np.uint8]  # [height, width, 3], RGB, upright
_Timed = tuple[float, av.VideoFrame | None]  # a timestamp in seconds, and the picture, or None if it is damaged

# A grid frame is sampled just short of its middle, so rounded or drifting timestamps pick the nearest picture.
_SAMPLE_DELAY_S = 0.015
# Indexes hold decoding times, and reordered pictures are shown a little later than those.
_REORDER_S = 0.25
_ROUNDING_S = 1e-6
_REORDER_PICTURES = 16  # the most that H.264 and HEVC allow
_SMALLEST_JUMP_S = 0.5  # a seek drains the decoder's threads, which costs about this much decoding
_MOST_STRETCH = 4  # beyond this, the file's tag is a mistake


class TimedPicture(NamedTuple):
    frame: int
    picture: Picture
    scale: float  # from pixels of the file's picture to pixels of this one
    time_s: float = 0.0  # when it came on show, which at other rates than 30 Hz is not the frame's time
    part: int = 0  # how many joins lie before it
    damaged_count: int = 0  # of the file's pictures so far


def pictures_at(media: Media, frames: Iterable[int], tone_map: bool = True) -> Iterator[Picture | None]:
    """One picture for each of the rising frame numbers, or None where the file has none or a damaged one.

    A caller that keeps only parts of each picture turns `tone_map` off, and applies `tone_mapped` to those parts.
    """
    if media.is_segment:
        paths = {int(path.stem): path for path in Path(media.path).glob("face/*.jpg") if path.stem.isdecimal()}
        yield from (_read_image(paths[frame]) if frame in paths else None for frame in frames)
        return
    wanted = list(frames)
    done = 0
    for timed in timed_pictures_at(media, wanted, tone_map):
        place = wanted.index(timed.frame, done)
        yield from [None] * (place - done) + [timed.picture]
        done = place + 1
    yield from [None] * (len(wanted) - done)


def _read_image(path: Path) -> Picture:
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert("RGB"))
    except OSError as error:
        raise MediaError(f"{path} is damaged or is not a picture ({error}). Download it again.") from None


def timed_pictures_at(
    media: Media, frames: Iterable[int], tone_map: bool = True, scale_for: Callable[[int], float] | None = None
) -> Iterator[TimedPicture]:
    """Those of a video's frames that have a picture, resized by `scale_for(shorter side)` if it is given."""
    found = survey_of(media)
    if not found.has_picture:
        return
    is_hdr = found.transfer != "sdr"
    reformatter, converted = VideoReformatter(), None  # one for all, since setting it up costs more than using it
    with ExitStack() as files:
        player = _Player(media, files)
        for frame in frames:
            if media.duration_s is not None and frame >= round(media.duration_s * GRID_HZ):
                return
            if (shown := player.shown_at(frame)) is not None:
                if shown is not converted:  # a picture that is shown again gives the very same array
                    scale = scale_for(min(shown.width, shown.height)) if scale_for else None
                    picture = _to_rgb(reformatter, shown, scale, is_hdr)
                    if is_hdr and tone_map:
                        picture = np.asarray(tone_mapped(Image.fromarray(picture), media))
                    if "mirrored" in found.picture_quirks:  # its matrix swaps top and bottom before it turns
                        picture = picture[::-1]
                    converted, picture = shown, np.rot90(picture, round((shown.rotation - media.rotation_deg) / 90))
                part = bisect.bisect(found.joins_s, player.shown_s + _ROUNDING_S)
                yield TimedPicture(
                    frame, picture, scale or 1, player.shown_s - player.origin_s, part, player.damaged_count
                )
            elif player.has_ended:
                return


def _to_rgb(reformatter: VideoReformatter, frame: av.VideoFrame, scale: float | None, is_hdr: bool) -> Picture:
    # For 8 bits FFmpeg repeats the colour samples. HDR's features are nearest to those if it does the same.
    if scale is None:  # threads would cost more than the work
        rgb = reformatter.reformat(frame, format="rgb24", interpolation="POINT" if is_hdr else "BILINEAR", threads=1)
    else:
        width, height = (max(round(side * scale), 1) for side in (frame.width, frame.height))
        rgb = reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA")
    return rgb.to_ndarray().astype(np.uint8, copy=False)


def sample_pictures(media: Media, stride: int, scale_for: Callable[[int], float]) -> Iterator[TimedPicture]:
    """Every `stride`-th frame that has a picture, to the clip's end."""
    return timed_pictures_at(media, range(0, LONGEST_CLIP_S * GRID_HZ, stride), scale_for=scale_for)


def quickest_frames(media: Media) -> list[int]:
    """The frames that `pictures_at` reaches straight from a keyframe, rising. Empty if the file does not tell."""
    if media.is_segment or not survey_of(media).has_picture:
        return []
    frames = []
    with ExitStack() as files:
        player = _Player(media, files)
        before_s = player.origin_s + (media.duration_s or LONGEST_CLIP_S)
        while (found_s := keyframe_before_s(player.stream, before_s)) is not None and player.origin_s <= found_s:
            frames.append(math.ceil((found_s + player.reorder_s - player.origin_s - _SAMPLE_DELAY_S) * GRID_HZ))
            before_s = min(found_s, before_s) - _REORDER_S
    return frames[::-1]


@functools.lru_cache(maxsize=64)
def stretch_of(media: Media) -> Array:
    """The factors [4] for x, y, width and height that make the upright picture's pixels square. None is below 1.

    DV and AVCHD need this. Boxes count the file's own pixels, but backbones must see a player's picture.
    """
    aspect = survey_of(media).pixel_aspect ** (-1 if media.rotation_deg % 180 else 1)
    if not 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH:
        return np.ones(4)
    return np.tile([max(aspect, 1), max(1 / aspect, 1)], 2)


def stretched(picture: Picture, stretch: Array) -> Picture:
    """The picture with square pixels."""
    if stretch.max() == 1:
        return picture
    width, height = np.rint(stretch[:2] * picture.shape[1::-1]).astype(int).tolist()
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))


class _Damaged(Exception):
    """Threads that decode several pictures at once have met damage, and cannot tell in which."""


class _Player:
    """Moves forward through a clip, and jumps over stretches in which nothing is wanted.

    At the first sign of damage it opens the file again and decodes one picture at a time, to find what is lost.
    `files` closes what it opens.
    """

    def __init__(self, media: Media, files: ExitStack) -> None:
        self.damaged_count = 0  # of the pictures that it has passed
        self._media, self._files, self._survey = media, files, survey_of(media)
        self._may_seek = not self._survey.joins_s
        self._open(is_careful=False)

    @property
    def has_ended(self) -> bool:
        return self._next_s == math.inf

    def shown_at(self, frame: int) -> av.VideoFrame | None:
        """The picture at a frame of the clip's grid, which must not lie before the last one asked for."""
        timestamp_s = self.origin_s + frame / GRID_HZ + _SAMPLE_DELAY_S
        try:
            self._move_to(timestamp_s)
        except _Damaged:
            reached_s = self.shown_s
            self._open(is_careful=True)
            self._move_to(reached_s)  # so that the damage is passed, and counted
            self._move_to(timestamp_s)
        if any(start_s <= timestamp_s < end_s for start_s, end_s in self._survey.skipped_s):
            return None
        if self.has_ended and self._shown is not None:  # the last picture, whose duration is often too short
            duration_s = max(self._duration_s(self._shown), 1 / GRID_HZ)
            return self._shown if timestamp_s < self.shown_s + duration_s else None
        return self._shown

    def _open(self, is_careful: bool) -> None:
        self._container = self._files.enter_context(open_media(self._media))
        stream = picture_stream(self._container)
        assert stream
        stream.thread_type = "SLICE" if is_careful else "AUTO"
        self.stream, self._tick_s, self._is_careful = stream, stream.time_base or 0, is_careful
        self.origin_s = clip_origin_s(self._container, self._media)
        self.reorder_s = _REORDER_S if stream.codec_context.has_b_frames else 0
        self._first_s = self._next_s = float((stream.start_time or 0) * self._tick_s)
        self.shown_s, self._is_decoding = -math.inf, False
        self._shown: av.VideoFrame | None = None
        self._next: av.VideoFrame | None = None

    def _move_to(self, timestamp_s: float) -> None:
        if self._may_seek and timestamp_s > self._next_s + _SMALLEST_JUMP_S:
            keyframe_s = keyframe_before_s(self.stream, timestamp_s - self.reorder_s)
            if keyframe_s is not None and keyframe_s >= self._next_s + _SMALLEST_JUMP_S:
                self._seek(timestamp_s - self.reorder_s)
                if self._next_s > timestamp_s:  # this container's seeks overshoot, so start over without them
                    self._may_seek = False
                    self._seek(self._first_s - 1)
        if not self._is_decoding:
            self._start_decoding()
            if self.has_ended:
                raise MediaError(f"{self._media.path} has no picture that can be decoded. Copy or download it again.")
        while self._next_s <= timestamp_s:
            self.shown_s, self._shown = self._next_s, self._next
            self._next_s, self._next = next(self._pictures, (math.inf, None))
            self.damaged_count += self._shown is None

    def _seek(self, timestamp_s: float) -> None:
        self._container.seek(int(timestamp_s / self._tick_s), stream=self.stream)
        self._start_decoding()

    def _start_decoding(self) -> None:
        is_unordered, self._is_decoding = "unordered" in self._survey.picture_quirks, True
        self._pictures = _with_sorted_times(self._decode()) if is_unordered else self._decode()
        self.shown_s, self._shown = -math.inf, None
        self._next_s, self._next = next(self._pictures, (math.inf, None))

    def _decode(self) -> Iterator[_Timed]:
        """Pictures in the order of showing, with None for those that are damaged or predicted from damaged ones.

        A B-frame's damage ends at the next P-frame, and any other's at the next keyframe.
        """
        is_broken = False
        lost_b_frames_s: list[float] = []  # a heap
        newest_s = lost_until_s = -math.inf
        expected_s = self._first_s
        for packet, frames in decoded_packets(self._media, self._container, self.stream):
            if is_bad(frames) and not self._is_careful:
                raise _Damaged
            packet_s = expected_s if packet is None or packet.pts is None else float(packet.pts * self._tick_s)
            is_reference_lost, newest_s = frames is None and packet_s >= newest_s, max(newest_s, packet_s)
            if is_reference_lost:  # take the good pictures that are held back for reordering, before more can be lost
                frames = try_decoding(self.stream, None)
                self.stream.codec_context.flush_buffers()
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
