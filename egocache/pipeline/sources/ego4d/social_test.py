"""Ego4D's Talking-to-Me test set: a folder per segment, with its sound and its speaker's face crops.

Each segment becomes a clip with one unlabelled utterance. A submission needs a row for every face
image, so a download that is visibly incomplete is an `InputError`, never a smaller dataset.
"""

import os
import re
import shlex
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np

from egocache.cache_schema.annotations import Boxes, Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import to_ms
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.pipeline.sources.ego4d import schema
from egocache.pipeline.sources.ego4d.download import VERSIONS
from egocache.pipeline.sources.ego4d.schema import FRAME_RATE_HZ
from egocache.support.errors import InputError
from egocache.support.terminal import some

SPEAKER = "1"
WHOLE_CROP_XYWH = (0, 0, 224, 224)
FOLDER_NAMES = ("social_test", "final_test_data")
# By suffix, the command that unpacks an archive into a folder.
UNPACKERS = dict.fromkeys((".tar", ".tgz", ".gz", ".bz2", ".xz"), "tar -xf {} -C {}")
UNPACKERS |= {".zip": "unzip {} -d {}", ".7z": "7z x {} -o{}"}
ADVICE = "Unpack the test set again, or fetch it with `ego4d -o DIR --datasets social_test --version v1`."

_SEGMENT_ID = re.compile(r"[0-9a-f]{32}")
_FACE_IMAGE = re.compile(r"(0|[1-9][0-9]*)\.jpg")


def recognises(path: Path) -> bool:
    """The test set's own folder counts even without segments, so that `read` can say what is wrong."""
    return _find_root(path) is not None or (path.is_dir() and _has_own_name(path))


def read(path: Path) -> Reading:
    root = _find_root(path)
    if root is None:
        if archives := packed_archives(path):
            raise InputError(unpacking_advice(archives))
        raise InputError(f"{path} has no segments, which are folders that hold audio/aud.wav. {ADVICE}")

    frames = {folder.name: _face_frames(folder) for folder in sorted(root.iterdir()) if _is_segment(folder)}
    for index in (root / "seg_info.json", root.parent / "seg_info.json"):
        if index.is_file():
            _check_complete(root, frames, index)
    return Reading(root, [_clip(root / segment, found) for segment, found in frames.items()], Counter())


def packed_archives(path: Path) -> list[Path]:
    """The test set's archives at or below `path`, if nothing has been unpacked from them."""
    top = path.parent if path.suffix.lower() in UNPACKERS else path
    folders = [top.joinpath(*parts) for parts in product((*VERSIONS, ""), (*FOLDER_NAMES, ""))]
    files = {file for folder in folders if _has_own_name(folder) for file in folder.glob("[!.]*")}
    archives = sorted(file for file in files if file.suffix.lower() in UNPACKERS)
    return archives if archives and not _find_root(top) else []


def unpacking_advice(archives: list[Path]) -> str:
    quoted = {file: [shlex.quote(str(path.absolute())) for path in (file, file.parent)] for file in archives}
    commands = [UNPACKERS[file.suffix.lower()].format(*paths) for file, paths in quoted.items()]
    return (
        f"{archives[0].parent} has no segments, as Ego4D's test set is still packed. "
        f"Unpack it with this command, and ingest again: {' && '.join(commands)}"
    )


def _has_own_name(folder: Path) -> bool:
    """As given or as resolved, since parts of a download are often links to another disk."""
    return folder.name in FOLDER_NAMES or folder.resolve().name in FOLDER_NAMES


def _find_root(path: Path) -> Path | None:
    """The folder of segments, at or below `path`."""
    for parts in product((*VERSIONS, ""), ("social_test", ""), ("data", ""), ("final_test_data", "")):
        folder = path.joinpath(*parts)
        if folder.is_dir() and _has_own_name(folder) and any(map(_is_segment, folder.iterdir())):
            return folder.resolve()
    return None


def _is_segment(folder: Path) -> bool:
    """A well-formed id is enough, so that a segment which lost all its files is noticed."""
    if _SEGMENT_ID.fullmatch(folder.name):
        return folder.is_dir()
    return not folder.name.startswith(".") and ((folder / "audio").is_dir() or (folder / "face").is_dir())


def _face_frames(segment: Path) -> list[int]:
    try:
        names = os.listdir(segment / "face")  # noqa: PTH208  # half a million Path objects would take seconds
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"{segment / 'face'} cannot be read: {error.strerror}. {ADVICE}") from error
    return sorted(int(image[1]) for name in names if (image := _FACE_IMAGE.fullmatch(name)))


def _check_complete(root: Path, frames: dict[str, list[int]], index: Path) -> None:
    absent: list[str] = []
    listed = schema.load(index, dict[str, schema.SegmentInfo], advice="Make it again, or remove it.")
    for segment, info in sorted(listed.items()):
        if segment in frames:
            absent += [f"{segment}/face/{frame}.jpg" for frame in sorted(info.frame_list.difference(frames[segment]))]
        else:
            absent.append(segment)
    if absent:
        raise InputError(f"{root} is incomplete: it lacks {some(absent)}, which {index} lists. {ADVICE}")


def _clip(segment: Path, frames: list[int]) -> SourceClip:
    wav = segment / "audio" / "aud.wav"
    faces_end_s = (frames[-1] + 1) / FRAME_RATE_HZ if frames else 0.0
    end_ms = to_ms(max(_duration_s(wav), faces_end_s))
    if end_ms == 0:
        raise InputError(f"{wav} holds no sound, and its segment has no faces. {ADVICE}")
    media = Media(path=str(segment), is_segment=True, box_only=True)
    faces = Boxes.of([SPEAKER] * len(frames), np.array(frames) / FRAME_RATE_HZ, [WHOLE_CROP_XYWH] * len(frames))
    return SourceClip(segment.name, "test", segment.name, "", media, [Utterance(Span(SPEAKER, 0, end_ms))], faces)


def _duration_s(wav: Path) -> float:
    import av  # slow to import, and no other reader needs it

    try:
        # Left to itself, FFmpeg decodes seconds of sound to confirm what the header says.
        with av.open(str(wav), format="wav", options={"probesize": "32", "max_probe_packets": "1"}) as file:
            return (file.duration or 0) / av.time_base
    except av.FFmpegError as error:
        raise InputError(f"{wav} cannot be read as a wav file: {error.strerror}. {ADVICE}") from error
