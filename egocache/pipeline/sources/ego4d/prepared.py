"""The folder that the scripts of Ego4D's Talking-to-Me baseline prepare, and that QuAVF uses too.

Its records are put back into Ego4D's schema, so that they are cleaned exactly as a download's are.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Set
from pathlib import Path
from typing import TypeVar

import msgspec

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import LONGEST_CLIP_S
from egocache.pipeline.sources.base import Reading
from egocache.pipeline.sources.ego4d import schema
from egocache.pipeline.sources.ego4d.cleaning import TEST_CLIPS, clean
from egocache.pipeline.sources.ego4d.schema import FRAME_RATE_HZ
from egocache.support.errors import InputError

REQUIRED_FOLDERS = ("json_original", "result_TTM")
# The baseline's name, then QuAVF's.
SPLIT_LISTS = {
    "train": ("train.list", "train.txt"),
    "val": ("val.list", "valid.txt"),
    "test": ("test.list", "test.txt"),
}


class BoxRow(schema.Box, rename={"frame": "frameNumber", "person": "Person ID"}):
    frame: int  # declared again, or it would not be renamed
    person: str | int


class TalkingRow(msgspec.Struct, rename={"speaker": "label", "target": "tags"}):
    speaker: str | int | None
    start_frame: int
    end_frame: int  # included
    target: str | int | None = None  # absent from negatives; 0 is a positive


Row = TypeVar("Row", BoxRow, TalkingRow)


def recognises(path: Path) -> bool:
    """One of the required folders is enough, so that `read` can name the other."""
    return any((_root(path) / name).is_dir() for name in REQUIRED_FOLDERS)


def read(path: Path) -> Reading:
    """Every clip of the train and val lists."""
    root = _root(path)
    for name in REQUIRED_FOLDERS:
        if not (root / name).is_dir():
            raise InputError(f"{root / name} is absent. Make it with the baseline's scripts.")

    splits = _splits(root / "split")
    labelled = {uid for uid, split in splits.items() if split != "test"}
    if not labelled:
        raise InputError(
            f"{root / 'split'} lists no train or val clips. Put their ids, one a line, in train.list and val.list "
            "(or train.txt and valid.txt)."
        )
    annotated = {file.stem for file in _json_files(root / "result_TTM")}
    dropped = Counter({TEST_CLIPS: len(splits) - len(labelled), "clips in no split list": len(annotated - set(splits))})

    clips = []
    for uid, (group, frame_count) in sorted(_origins(root / "json", labelled).items()):
        media = Media(path=str(root / "videos" / f"{uid}.mp4"), from_first_frame=True, box_only=True)
        clips.append(clean(_clip(root, uid, frame_count, dropped), splits[uid], group, media, dropped))
    files = [
        *(root / "split" / name for names in SPLIT_LISTS.values() for name in names),
        *(root / "result_TTM" / f"{uid}.json" for uid in labelled),
        *(root / "json_original" / uid for uid in labelled),
        *(root / "json" / name for name in ("av.json", "av_train.json", "av_val.json")),
        *(root / "json").glob("av*.json"),
    ]
    return Reading(root, clips, +dropped, partial_download=True, depends_on=files)  # "+" removes counts of 0


def _root(path: Path) -> Path:
    """The folder itself, or the one that it holds as data/."""
    return (path if any((path / name).is_dir() for name in REQUIRED_FOLDERS) else path / "data").resolve()


def _splits(folder: Path) -> dict[str, str]:
    """Each listed clip's split."""
    splits: dict[str, str] = {}
    for split, names in SPLIT_LISTS.items():
        for file in filter(Path.is_file, (folder / name for name in names)):
            try:
                uids = file.read_text(encoding="utf-8-sig").split()
            except (OSError, UnicodeDecodeError) as error:
                raise InputError(f"{file} cannot be read: {error}. Save it as UTF-8, one clip id a line.") from error
            for uid in uids:
                if splits.setdefault(uid, split) != split:
                    raise InputError(
                        f"{file} lists clip {uid}, which is in {splits[uid]} too. Remove it from one list."
                    )
    return splits


def _origins(folder: Path, uids: Set[str]) -> dict[str, tuple[str, int]]:
    """Each clip's video and frame count, which only Ego4D's own annotations give. Without them nothing is cut."""
    found: dict[str, tuple[str, int]] = {}
    for file in sorted(folder.glob("av*.json")):
        if not uids <= found.keys():  # av.json repeats the others, which are 660 MB
            videos = schema.load(file, schema.File[schema.Video[schema.ClipOutline]]).videos
            found |= {clip.clip_uid: (video.video_uid, clip.frame_count) for video in videos for clip in video.clips}
    return {uid: found.get(uid, (uid, LONGEST_CLIP_S * FRAME_RATE_HZ)) for uid in uids}


def _clip(root: Path, uid: str, frame_count: int, dropped: Counter[str]) -> schema.AnnotatedClip:
    talking_file = root / "result_TTM" / f"{uid}.json"  # a silent clip has none
    rows = _rows(talking_file, TalkingRow, dropped) if talking_file.exists() else []
    talking = [
        schema.TalkingSegment(
            start_time=row.start_frame / FRAME_RATE_HZ,
            end_time=(row.end_frame + 1) / FRAME_RATE_HZ,
            person=None if row.speaker is None else str(row.speaker),
            target=row.target,
        )
        for row in rows
    ]
    # There is no list of people, so whoever speaks is one, with or without a face.
    tracks = {segment.person: list[schema.Track]() for segment in talking if segment.person is not None}
    for file in _json_files(root / "json_original" / uid):
        boxes: defaultdict[str, list[schema.Box]] = defaultdict(list)
        for row in _rows(file, BoxRow, dropped):
            boxes[str(row.person)].append(row)
        for person, track in boxes.items():
            tracks.setdefault(person, []).append(schema.Track(file.stem, track))
    persons = [schema.Person(person, camera_wearer=False, tracking_paths=own) for person, own in tracks.items()]
    return schema.AnnotatedClip(uid, 0, frame_count, 0, persons, talking)


def _json_files(folder: Path) -> list[Path]:
    """Without hidden files, and with track_2 before track_10: of two boxes on a frame, the first is kept."""
    return sorted(folder.glob("[!.]*.json"), key=lambda file: (len(file.name), file.name))


def _rows(file: Path, layout: type[Row], dropped: Counter[str]) -> list[Row]:
    """The rows of each distinct JSON document in a file. The scripts append one on every run."""
    with schema.explaining_faults(file, advice="Delete it, and run the baseline's scripts again."):
        # Rows hold no lists, so "][" occurs only between documents.
        documents = [text.strip() for text in re.sub(rb"\]\s*\[", b"]\0[", file.read_bytes()).split(b"\0")]
        distinct = dict.fromkeys(documents)
        dropped["repeated JSON documents, merged"] += len(documents) - len(distinct)
        return [row for text in distinct for row in msgspec.json.decode(text, type=list[layout])]  # type: ignore[valid-type]
