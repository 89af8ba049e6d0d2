"""Writes an annotated video as H.264 and AAC in MP4. Picture and sound stream through on the clip's own clock."""

import heapq
from collections.abc import Generator, Iterator
from fractions import Fraction
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.media.audio import whole_sound
from egocache.pipeline.media.container import stated_duration_s
from egocache.pipeline.media.video import sample_pictures, stretch_of, stretched
from egocache.pipeline.sources.videos import RENDERED
from egocache.prediction.annotator import Annotator
from egocache.support.errors import InputError
from egocache.support.outputs import Output
from egocache.support.prefetch import prefetched
from egocache.support.terminal import progress

_SHORTER_SIDE_PX = 480, 1080  # large enough for legible labels, and no larger than looking needs
_SOUND_HZ = 48_000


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
            streams[av.AudioFrame] = file.add_stream("aac", _SOUND_HZ, layout="mono")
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

    def encodable(image: Image.Image, frame: int) -> av.VideoFrame:
        rgb = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
        yuv = reformatter.reformat(rgb, format="yuv420p", dst_colorspace=Colorspace.ITU709)
        yuv.pts, yuv.time_base = frame, Fraction(1, GRID_HZ)
        return yuv

    with progress("Rendering", stated_duration_s(media) * GRID_HZ, "frames") as advance:
        for frame, stored, scale, *_ in sample_pictures(media, 1, scale_for):
            picture = stretched(stored, stretch)
            height, width = picture.shape[:2]
            image = Image.fromarray(picture[: height // 2 * 2, : width // 2 * 2])  # H.264 needs even sides
            box_scale = stored.shape[1] / media.box_frame_width if media.box_frame_width else scale
            annotator.draw(image, frame, box_scale * stretch)
            if frame > 0 and done == 0:  # the sound starts before the picture
                yield encodable(Image.new("RGB", image.size), 0)
            yield encodable(image, frame)
            advance(frame + 1 - done)
            done = frame + 1


def _sounds(media: Media) -> Iterator[av.AudioFrame]:
    """The mix that the stages heard, unbroken from time zero."""
    for second, sound in enumerate(whole_sound(media, _SOUND_HZ, _SOUND_HZ)):
        frame = av.AudioFrame.from_ndarray(sound.waveform[None], "fltp", "mono")
        frame.sample_rate, frame.pts, frame.time_base = _SOUND_HZ, second * _SOUND_HZ, Fraction(1, _SOUND_HZ)
        yield frame
