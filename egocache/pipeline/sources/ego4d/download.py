"""Ego4D's Talking-to-Me annotations, as the `ego4d` command downloads them.

A file that breaks the schema is an `InputError`.
"""

from collections import Counter
from pathlib import Path

from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.pipeline.sources.ego4d import schema
from egocache.pipeline.sources.ego4d.cleaning import TEST_CLIPS, clean
from egocache.pipeline.sources.ego4d.layout import Download, find_prepared
from egocache.support.errors import InputError


def recognises(path: Path) -> bool:
    """A prepared folder has its own reader, even with copies of these annotations: the clips are the same."""
    return Download.find(path) is not None and find_prepared(path) is None


def read(path: Path) -> Reading:
    """Every train and val clip, whichever part of the download `path` names."""
    download = Download.find(path)
    if download is None or not (labelled := download.files("train", "val")):
        raise InputError(
            f"{path} has neither av_train.json nor av_val.json. Fetch them with "
            "`ego4d -o DIR --datasets annotations clips --benchmarks av`."
        )

    clips: dict[str, SourceClip] = {}
    dropped: Counter[str] = Counter()
    for split, file in labelled.items():
        for video in schema.load(file, schema.Annotations).videos:
            for clip in video.clips:
                if earlier := clips.get(clip.clip_uid):
                    raise InputError(
                        f"{file} lists clip {clip.clip_uid}, which av_{earlier.split}.json has listed "
                        "already. Remove one of the two, or download the annotations again."
                    )
                media = download.media(video.video_uid, clip)
                clips[clip.clip_uid] = clean(clip, split, video.video_uid, media, dropped)

    for file in download.files("test_unannotated").values():
        for test_video in schema.load(file, schema.Unannotated).videos:
            dropped[TEST_CLIPS] += len(test_video.clips)
    occurred = +dropped  # without the reasons whose count is 0
    files = [download.annotations / f"av_{split}.json" for split in ("train", "val")]
    if any(clip.media and clip.media.box_frame_width for clip in clips.values()):
        files.append(download.root / "ego4d.json")
    ordered = [clips[uid] for uid in sorted(clips)]
    return Reading(download.root, ordered, occurred, partial_download=True, depends_on=[*files])
