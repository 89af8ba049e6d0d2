"""Draws a prediction on its video, as H.264 and AAC in MP4. Picture and sound stream through on the clip's clock."""

import functools
import heapq
from collections.abc import Generator, Iterator, Sequence
from fractions import Fraction
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image, ImageDraw, ImageFont

from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.timing import GRID_HZ, frame_at, frames_of, to_ms
from egocache.pipeline.media.audio import whole_sound
from egocache.pipeline.media.container import stated_duration_s
from egocache.pipeline.media.video import sample_pictures, stretch_of, stretched
from egocache.pipeline.sources.videos import RENDERED
from egocache.prediction.verdicts import Verdict
from egocache.reporting.clips import draw_pose
from egocache.support.arrays import Array
from egocache.support.errors import InputError
from egocache.support.outputs import Output
from egocache.support.prefetch import prefetched
from egocache.support.terminal import progress

_SHORTER_SIDE_PX = 480, 1080  # large enough for legible labels, and no larger than looking needs
_SOUND_HZ = 48_000
_POSE_FRAMES = 300  # poses are read for this many at a time, to bound memory
_COLOURS = {True: "#2fd39e", False: "#ffa62b", None: "#c3a6ff"}  # by `to_wearer`
_SILENT = "#e4e8ee"

_font = functools.cache(ImageFont.load_default)


class Annotator:
    """Draws every face's box, and the pose and score of whoever speaks."""

    def __init__(self, verdicts: Sequence[Verdict], boxes: Boxes, pose: Entry | None) -> None:
        self._verdicts, self._boxes, self._pose = verdicts, boxes, pose
        spoken = (frames_of(to_ms(each.start), to_ms(each.end)) for each in verdicts)
        self._starts, self._stops = np.array([(frames.start, frames.stop) for frames in spoken]).reshape(-1, 2).T
        self._posed = range(0)  # the frames that are in `_rotations`
        self._rotations: dict[tuple[object, int], Array] = {}  # by person and frame

    def draw(self, image: Image.Image, frame: int, scale: Array) -> None:
        """`scale` [4] takes boxes to the image's pixels."""
        if self._pose is not None and frame not in self._posed:
            self._posed = range(frame, frame + _POSE_FRAMES)
            steps = self._pose.read(self._pose.rows_between(frame / GRID_HZ, self._posed.stop / GRID_HZ))
            seen = steps[steps.present]
            keys = zip([self._pose.tracks[track] for track in seen.track], frame_at(seen.time_s).tolist(), strict=True)
            self._rotations = dict(zip(keys, seen.columns["rotation"], strict=True))
        draw, unit_px = ImageDraw.Draw(image), max(min(image.size) // 240, 1)
        current = np.flatnonzero((self._starts <= frame) & (frame < self._stops)).tolist()
        speaking = {self._verdicts[index].speaker: self._verdicts[index] for index in current}
        for person in self._boxes.people_near(range(frame, frame + 1)):
            x, y, width, height = self._boxes.at(person, np.array([frame]))[0] * scale
            if np.isnan(x):
                continue
            verdict = speaking.get(person)
            colour = _COLOURS[verdict.to_wearer] if verdict else _SILENT
            draw.rectangle((x - 1, y - 1, x + width + 1, y + height + 1), outline="black")  # shows against the sky
            draw.rectangle((x, y, x + width, y + height), outline=colour, width=unit_px * (2 if verdict else 1))
            score = f" {verdict.score:.2f}" if verdict and verdict.score is not None else ""
            _tag(draw, (max(x, 0), max(y, 12 * unit_px)), person + score, colour, 8 * unit_px)
            if (rotation := self._rotations.get((person, frame))) is not None:
                draw_pose(draw, rotation, np.array([x + width / 2, y + height / 2]), max(width, height) / 2)
        for line, verdict in enumerate(speaking.values()):
            corner = 4 * unit_px, image.height - (4 + 16 * line) * unit_px
            _tag(draw, corner, verdict.summary, _COLOURS[verdict.to_wearer], 10 * unit_px)


def _tag(draw: ImageDraw.ImageDraw, bottom_left: tuple[float, float], text: str, colour: str, size_px: int) -> None:
    text, font, padding = " ".join(text.split()), _font(size_px), size_px // 4
    left, bottom = bottom_left
    right, top = left + font.getlength(text) + 2 * padding, bottom - size_px - 2 * padding
    draw.rectangle((left, top, right, bottom), colour)
    draw.text((left + padding, (top + bottom) / 2), text, "black", font, anchor="lm")


def destination(path: Path, video: str) -> Output:
    """The file for a rendering of `video`. Only an unedited rendering of the same video is replaced."""
    if path.suffix.lower() != ".mp4":
        raise InputError(f"--render {path}: the video is written as MP4, so end its name with .mp4.")
    return Output(path, f"a rendering of {video}", "--render")


def render(media: Media, annotator: Annotator, output: Output) -> bool:
    """Writes the annotated video. Returns False, and writes nothing, if the clip has no picture."""
    pictures, sounds = prefetched(_pictures(media, annotator)), _sounds(media)
    if (first_picture := next(pictures, None)) is None:
        return False
    with output.writing() as partial, av.open(partial.absolute(), "w", "mp4", {"movflags": "faststart"}) as file:
        file.metadata["comment"] = RENDERED
        video = file.add_stream("libx264", GRID_HZ, {"preset": "veryfast", "crf": "21"})
        video.width, video.height = first_picture.width, first_picture.height
        video.codec_context.colorspace, video.thread_type = Colorspace.ITU709, "AUTO"
        streams: dict[type, Any] = {av.VideoFrame: video}
        if first_sound := next(sounds, None):
            streams[av.AudioFrame] = file.add_stream("aac", _SOUND_HZ, layout="stereo")
            sounds = chain([first_sound], sounds)
        for frame in heapq.merge(chain([first_picture], pictures), sounds, key=attrgetter("time")):
            file.mux(streams[type(frame)].encode(frame))
        for stream in streams.values():
            file.mux(stream.encode(None))
    return True


def _pictures(media: Media, annotator: Annotator) -> Generator[av.VideoFrame, None, None]:
    def scale_for(shorter_side_px: int) -> float:
        return min(max(shorter_side_px, _SHORTER_SIDE_PX[0]), _SHORTER_SIDE_PX[1]) / shorter_side_px

    reformatter, stretch, done = VideoReformatter(), stretch_of(media), 0
    with progress("Rendering", stated_duration_s(media) * GRID_HZ, "frames") as advance:
        for frame, stored, scale, *_ in sample_pictures(media, 1, scale_for):
            picture = stretched(stored, stretch)
            height, width = picture.shape[:2]
            image = Image.fromarray(picture[: height // 2 * 2, : width // 2 * 2])  # H.264 needs even sides
            box_scale = stored.shape[1] / media.box_frame_width if media.box_frame_width else scale
            annotator.draw(image, frame, box_scale * stretch)
            opening = [(0, Image.new("RGB", image.size))] if frame > 0 and done == 0 else []  # the sound starts first
            for number, shown in [*opening, (frame, image)]:
                rgb = av.VideoFrame.from_ndarray(np.asarray(shown), "rgb24")
                yuv = reformatter.reformat(rgb, format="yuv420p", dst_colorspace=Colorspace.ITU709)
                yuv.pts, yuv.time_base = number, Fraction(1, GRID_HZ)
                yield yuv
            advance(frame + 1 - done)
            done = frame + 1


def _sounds(media: Media) -> Iterator[av.AudioFrame]:
    """The tracks that the stages heard, in stereo, unbroken from time zero."""
    sides = (whole_sound(media, _SOUND_HZ, _SOUND_HZ, side) for side in (0, 1))
    for second, (left, right) in enumerate(zip(*sides, strict=True)):
        frame = av.AudioFrame.from_ndarray(np.stack([left.waveform, right.waveform]), "fltp", "stereo")
        frame.sample_rate, frame.pts, frame.time_base = _SOUND_HZ, second * _SOUND_HZ, Fraction(1, _SOUND_HZ)
        yield frame
