"""Opening a media file, and the clock that its sound and picture share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from egocache.cache_schema.clip import Media
from egocache.pipeline.media import segment
from egocache.support.errors import MediaError


@contextmanager
def open_media(media: Media) -> Iterator[InputContainer]:
    """Errors from FFmpeg, on opening or inside the block, become a `MediaError` that names the file."""
    path = Path(media.path, segment.SOUND) if media.is_segment else Path(media.path)
    if not path.is_file():
        raise MediaError(f"{path} does not exist. Put it back, or ingest the dataset from where it is now.")
    if not path.stat().st_size:
        raise MediaError(f"{path} is empty. Copy or download it again.")
    try:
        # A playlist posing as a video must not make FFmpeg open network addresses.
        with av.open(path, container_options={"protocol_whitelist": "file"}, metadata_errors="replace") as file:
            if not (file.streams.video or file.streams.audio):
                raise MediaError(f"{path} has neither picture nor sound. Copy or download it again.")
            yield file
    except av.FFmpegError as error:
        raise MediaError(
            f"{path} is damaged or is not a video ({error.strerror}). Copy or download it again."
        ) from None


def stated_duration_s(media: Media) -> float:
    """What the file says of its length: good for a progress bar, but it may be wrong, and is 0 if absent."""
    with open_media(media) as container:
        return media.duration_s or (container.duration or 0) / av.time_base


def stated_picture_s(media: Media) -> float:
    """The same for its picture alone."""
    with open_media(media) as container:
        stream = picture_stream(container)
        if stream and stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
    return stated_duration_s(media)


def picture_stream(container: InputContainer) -> av.VideoStream | None:
    """The stream that a player would show. Cover art is not one."""
    stream = container.streams.best("video")
    is_video = isinstance(stream, av.VideoStream) and not stream.disposition & Disposition.attached_pic
    return stream if is_video else None  # type: ignore[return-value]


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
