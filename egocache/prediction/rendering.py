"""Writes an annotated video as H.264 and AAC in MP4. Picture and sound stream through on the clip's own clock."""

import heapq
import uuid
from collections.abc import Generator, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.media.aspect import stretch_of, stretched
from egocache.pipeline.media.container import clip_origin_s, open_media, stated_duration_s
from egocache.pipeline.media.video import sample_pictures
from egocache.pipeline.sources.videos import RENDERED, is_rendering
from egocache.prediction.annotator import Annotator
from egocache.support.errors import InputError
from egocache.support.files import sync
from egocache.support.prefetch import prefetched
from egocache.support.terminal import progress

_SHORTER_SIDE_PX = 480, 1080  # large enough for legible labels, and no larger than looking needs
_SOUND_HZ = 48_000


def check_destination(path: Path) -> None:
    """Only an earlier rendering may be replaced."""
    if path.suffix.lower() != ".mp4":
        raise InputError(f"--render {path}: the video is written as MP4, so end its name with .mp4.")
    if path.exists() and not is_rendering(path):
        raise InputError(f"{path} exists, and this command did not write it. Move it, or choose another name.")


def render(media: Media, annotator: Annotator, path: Path) -> bool:
    """False, and no file, if the clip has no picture."""
    pictures, sounds = prefetched(_pictures(media, annotator)), _sounds(media)
    if (first_picture := next(pictures, None)) is None:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial").absolute()
    try:
        with av.open(partial, "w", "mp4", {"movflags": "faststart"}) as file:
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
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return True


def _pictures(media: Media, annotator: Annotator) -> Generator[av.VideoFrame, None, None]:
    def scale_for(shorter_side_px: int) -> float:
        return min(max(shorter_side_px, _SHORTER_SIDE_PX[0]), _SHORTER_SIDE_PX[1]) / shorter_side_px

    reformatter, stretch, done = VideoReformatter(), stretch_of(media), 0
    with progress("Rendering", stated_duration_s(media) * GRID_HZ, "frames") as advance:
        for frame, stored, scale in sample_pictures(media, 1, scale_for):
            picture = stretched(stored, stretch)
            height, width = picture.shape[:2]
            image = Image.fromarray(picture[: height // 2 * 2, : width // 2 * 2])  # H.264 needs even sides
            box_scale = stored.shape[1] / media.box_frame_width if media.box_frame_width else scale
            annotator.draw(image, frame, box_scale * stretch)
            lead_in = [(0, Image.new("RGB", image.size))] if frame and not done else []  # the sound starts first
            for number, shown in *lead_in, (frame, image):
                rgb = av.VideoFrame.from_ndarray(np.asarray(shown), "rgb24")
                yuv = reformatter.reformat(rgb, format="yuv420p", dst_colorspace=Colorspace.ITU709)
                yuv.pts, yuv.time_base = number, Fraction(1, GRID_HZ)
                yield yuv
            advance(frame + 1 - done)
            done = frame + 1


def _sounds(media: Media) -> Iterator[av.AudioFrame]:
    """Unbroken from time zero: the filter fills gaps with silence and drops overlaps, going by timestamps."""
    with open_media(media) as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream):
            return
        origin_s, position = clip_origin_s(container, media), 0
        for form, frames in groupby(container.decode(stream), lambda f: (f.sample_rate, f.format.name, f.layout.name)):
            graph = av.filter.Graph()
            graph.link_nodes(
                graph.add_abuffer(None, *form, time_base=stream.time_base),
                graph.add("asetpts", f"PTS-({origin_s + position / _SOUND_HZ})/TB"),
                graph.add("aresample", f"{_SOUND_HZ}:async=1:min_hard_comp=0.02:first_pts=0"),
                graph.add("aformat", "sample_fmts=fltp:channel_layouts=stereo"),
                graph.add("abuffersink"),
            ).configure()
            for frame in chain(frames, [None]):
                graph.push(frame)
                with suppress(av.BlockingIOError, av.EOFError):
                    while isinstance(ready := graph.pull(), av.AudioFrame):
                        ready.pts, ready.time_base = position, Fraction(1, _SOUND_HZ)
                        position += ready.samples
                        yield ready
                if media.duration_s and position >= media.duration_s * _SOUND_HZ:
                    return
