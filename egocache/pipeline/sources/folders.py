"""The files below an ingested folder, and why those that look like media or annotations were not read."""

import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from egocache.pipeline.sources import annotation_files
from egocache.pipeline.sources.spreadsheet import WORKBOOK_SUFFIXES
from egocache.support.terminal import log

VIDEO_SUFFIXES = {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"}
VIDEO_SUFFIXES |= {".ogv", ".ts", ".webm", ".wmv", ".360", ".3g2", ".asf", ".dv", ".insv", ".osv", ".tod", ".vob"}
SOUND_SUFFIXES = {".aac", ".aif", ".aiff", ".amr", ".caf", ".flac", ".m4a", ".mka", ".mp3", ".oga", ".ogg", ".opus"}
SOUND_SUFFIXES |= {".wav", ".wma"}
_OTHER_MEDIA_SUFFIXES = {".bag", ".braw", ".glv", ".h264", ".h265", ".hevc", ".lrf", ".lrv", ".mjpeg", ".r3d", ".vrs"}
_OTHER_ANNOTATION_SUFFIXES = {".anvil", ".ass", ".cha", ".ctm", ".exb", ".lab", ".sbv", ".ssa", ".stm", ".trs", ".ttml"}
_SPEECH_HEADER = re.compile(rb"(?i)(?!.*by_wearer).*(speaker|begin time)")  # not a sensor's log, nor predict's table


def files_below(folder: Path) -> Iterator[Path]:
    """In a fixed order, through linked folders, and without hidden files or caches."""
    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=log.warning, followlinks=True):
        if (real := os.path.realpath(parent)) in visited or "zarr.json" in names:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$")))


def left_out(files: Iterable[Path], used: Iterable[Path], sounds: str) -> dict[str, list[Path]]:
    """The files that look like media or annotations and are not in `used`, by reason. `sounds` is that for sound."""
    real_paths, by_reason = set(map(os.path.realpath, used)), defaultdict(list)
    for file in files:
        reason = sounds if file.suffix.lower() in SOUND_SUFFIXES else _reason(file)
        if reason and os.path.realpath(file) not in real_paths:
            by_reason[reason].append(file)
    return dict(by_reason)


def _reason(file: Path) -> str | None:
    if (suffix := file.suffix.lower()) in VIDEO_SUFFIXES:
        return "videos beside clips.csv that it does not list"
    if suffix in _OTHER_MEDIA_SUFFIXES or (mimetypes.guess_type(file)[0] or "").startswith(("video/", "audio/")):
        return "preview copies, or media of a kind that is not read (convert it, or list it in clips.csv)"
    if annotation_files.is_annotation_file(file):
        return "annotation files that no clip uses (name each after its recording, or in the `annotations` column)"
    if suffix in annotation_files.SUBTITLE_SUFFIXES:
        return "subtitles that show predict's scores or a camera's readings"
    if suffix in _OTHER_ANNOTATION_SUFFIXES:
        return "annotation files of a kind that is not read (convert them to ELAN, TextGrid, RTTM, SRT or WebVTT)"
    has_speech_header = suffix in (".csv", ".tsv") and _SPEECH_HEADER.match(annotation_files.first_bytes(file))
    if has_speech_header or suffix in WORKBOOK_SUFFIXES:
        return "tables that are not this dataset's clips, utterances or boxes"
    return None
