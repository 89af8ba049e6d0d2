"""Ego4D's Talking-to-Me annotations and videos, where the `ego4d` command puts them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Self

from egocache.cache_schema.clip import Media
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.pipeline.sources.ego4d import prepared, schema
from egocache.pipeline.sources.ego4d.cleaning import TEST_CLIPS, clean
from egocache.pipeline.sources.ego4d.schema import FRAME_RATE_HZ
from egocache.support.errors import InputError

DOWNSCALED_SHORT_SIDE = 540
# Each in order of preference.
VERSIONS = ("v2", "v1")
ANNOTATION_FOLDERS = ("annotations", "annotations_540ss")
CLIP_FOLDERS = ("clips", "clips_540ss")
WHOLE_VIDEO_FOLDERS = ("full_scale", "video_540ss")


def recognises(path: Path) -> bool:
    """A prepared folder has its own reader, even with copies of these annotations: the clips are the same."""
    return Download.find(path) is not None and not prepared.recognises(path)


def read(path: Path) -> Reading:
    """Every train and val clip, whichever part of the download `path` names."""
    download = Download.find(path)
    if download is None or not (labelled := download.files("train", "val")):
        raise InputError(
            f"{path} has neither av_train.json nor av_val.json. Fetch them with "
            "`ego4d -o DIR --datasets annotations clips --benchmarks av`."
        )
    clips, dropped = dict[str, SourceClip](), Counter[str]()
    for split, file in labelled.items():
        for video in schema.load(file, schema.File[schema.Video[schema.AnnotatedClip]]).videos:
            for clip in video.clips:
                if earlier := clips.get(clip.clip_uid):
                    raise InputError(
                        f"{file} lists clip {clip.clip_uid}, which av_{earlier.split}.json has listed "
                        "already. Remove one of the two, or download the annotations again."
                    )
                media = download.media(video.video_uid, clip)
                clips[clip.clip_uid] = clean(clip, split, video.video_uid, media, dropped)
    for file in download.files("test_unannotated").values():
        for unannotated in schema.load(file, schema.File[schema.Video[object]]).videos:
            dropped[TEST_CLIPS] += len(unannotated.clips)
    files = [download.annotations / f"av_{split}.json" for split in ("train", "val")]
    if any(clip.media and clip.media.box_frame_width for clip in clips.values()):
        files.append(download.root / "ego4d.json")
    ordered = [clips[uid] for uid in sorted(clips)]
    return Reading(download.root, ordered, +dropped, partial_download=True, depends_on=files)  # "+" removes zeros


@dataclass(frozen=True)
class Download:
    root: Path  # what was given to `ego4d -o`
    annotations: Path  # the folder of av_*.json

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """The download that `path` names: its root, a version folder, an annotation folder or file."""
        path = path.absolute()
        if path.is_file():
            candidates = [path.parent] if path.match("av_*.json") else []
        else:
            below = product((*VERSIONS, ""), (*ANNOTATION_FOLDERS, ""))
            candidates = [path / version / folder for version, folder in below]
        for folder in candidates:
            download = cls(_above(_above(folder, ANNOTATION_FOLDERS), VERSIONS).resolve(), folder)
            if download.files("train", "val", "test_unannotated"):
                return download
        return None

    def files(self, *splits: str) -> dict[str, Path]:
        """The annotation file of each of these splits that has one."""
        return {split: file for split in splits if (file := self.annotations / f"av_{split}.json").is_file()}

    def media(self, video_uid: str, clip: schema.AnnotatedClip) -> Media:
        """The best file that holds the clip or, with none, where `--datasets clips` would put it."""
        for folder, version in product(CLIP_FOLDERS + WHOLE_VIDEO_FOLDERS, (*VERSIONS, "")):
            is_whole = folder in WHOLE_VIDEO_FOLDERS
            path = self.root / version / folder / f"{video_uid if is_whole else clip.clip_uid}.mp4"
            if path.is_file():
                return Media(
                    path=str(path),
                    # By frames: video_start_sec is not on the frame grid, and can be negative.
                    offset_s=clip.video_start_frame / FRAME_RATE_HZ if is_whole else 0.0,
                    duration_s=clip.frame_count / FRAME_RATE_HZ if is_whole else None,
                    from_first_frame=True,
                    box_frame_width=self._box_frame_width(video_uid, folder),
                    box_only=True,
                )
        clips = _above(self.annotations, ANNOTATION_FOLDERS).resolve() / "clips"
        return Media(path=str(clips / f"{clip.clip_uid}.mp4"), from_first_frame=True, box_only=True)

    def _box_frame_width(self, video_uid: str, folder: str) -> int | None:
        """The width of the picture that the boxes refer to, where the videos in `folder` have another."""
        boxes_downscaled = "annotations_540ss" in (self.annotations.name, self.annotations.resolve().name)
        if boxes_downscaled == folder.endswith("540ss"):
            return None
        metadata = self.root / "ego4d.json"
        if video_uid not in self._full_sizes:
            lack = f"gives no size for video {video_uid}" if metadata.is_file() else "is absent"
            matching = "annotations" if boxes_downscaled else "annotations_540ss"
            raise InputError(
                f"{metadata} {lack}, so the boxes in {self.annotations.name} cannot be scaled to the "
                f"videos in {folder}. Run the `ego4d` command again to fetch it, or download "
                f"`{matching}` and ingest that folder."
            )
        width, height = self._full_sizes[video_uid]
        return round(width * DOWNSCALED_SHORT_SIDE / min(width, height)) if boxes_downscaled else width

    @cached_property
    def _full_sizes(self) -> dict[str, tuple[int, int]]:
        """Width and height by video. Read on first need: the file is 85 MB and most layouts do without."""
        metadata = self.root / "ego4d.json"
        videos = schema.load(metadata, schema.File[schema.VideoRecord]).videos if metadata.is_file() else []
        return {
            video.video_uid: (size.display_resolution_width, size.display_resolution_height)
            for video in videos
            if (size := video.video_metadata) and size.display_resolution_width and size.display_resolution_height
        }


def _above(folder: Path, names: Collection[str]) -> Path:
    """The parent of a folder with one of these names; any other folder itself.

    The name as given comes first, since parts of a download are often links to another disk.
    """
    return next((form.parent for form in (folder, folder.resolve()) if form.name in names), folder)
