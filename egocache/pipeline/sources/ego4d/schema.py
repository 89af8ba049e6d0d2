"""The fields of Ego4D's JSON files that egocache reads.

Other fields are skipped while parsing and never become objects, which is what keeps the five million
boxes of av_train.json cheap.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from egocache.support.errors import InputError

FRAME_RATE_HZ = 30

T = TypeVar("T")


class Box(Struct, gc=False):  # holds only numbers, so the garbage collector need not visit it
    frame: int  # from 0 at the clip's start
    x: float
    y: float
    width: float
    height: float


class Track(Struct):
    track_id: str
    track: list[Box]


class Person(Struct):
    person_id: str
    camera_wearer: bool
    tracking_paths: list[Track] = []


class TalkingSegment(Struct):
    start_time: float
    end_time: float
    person: str | None
    target: str | int | None  # no default: a file without the field must not read as all negative


class Transcription(Struct):
    start_time_sec: float
    end_time_sec: float
    person_id: str | None
    transcription: str | None


class ClipOutline(Struct):
    clip_uid: str
    clip_start_frame: int
    clip_end_frame: int  # excluded

    @property
    def frame_count(self) -> int:
        return self.clip_end_frame - self.clip_start_frame


class AnnotatedClip(ClipOutline):
    video_start_frame: int
    persons: list[Person]
    social_segments_talking: list[TalkingSegment] | None
    camera_wearer: Person | None = None
    transcriptions: list[Transcription] | None = None


class Video(Struct, Generic[T]):
    video_uid: str
    clips: list[T]  # `T` says how much of each to read


class File(Struct, Generic[T]):
    """ego4d.json, with a `VideoRecord` for each video, or any av*.json, with a `Video`."""

    videos: list[T]


class DisplaySize(Struct):
    display_resolution_width: int | None = None
    display_resolution_height: int | None = None


class VideoRecord(Struct):
    video_uid: str
    video_metadata: DisplaySize | None = None


class SegmentInfo(Struct):
    """One segment of the test set, in seg_info.json."""

    frame_list: set[int]


def load(path: Path, layout: type[T], advice: str = "Download it again with the `ego4d` command.") -> T:
    with explaining_faults(path, advice):
        return msgspec.json.decode(path.read_bytes(), type=layout)


@contextmanager
def explaining_faults(path: Path, advice: str) -> Iterator[None]:
    """Turns a failure to read or decode the file into an `InputError`."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise InputError(f"{path} does not follow Ego4D's schema: {error}. {advice}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is cut short or is not UTF-8 JSON: {error}. {advice}") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
