"""Where the `ego4d` command puts annotations and videos, and which of them to use."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from egocache.cache_schema.clip import Media
from egocache.pipeline.sources.ego4d import schema
from egocache.support.errors import InputError

FRAME_RATE_HZ = 30
DOWNSCALED_SHORT_SIDE = 540
PREPARED_FOLDERS = ("json_original", "result_TTM")


class MediaFolder(NamedTuple):
    name: str
    whole_videos: bool
    downscaled: bool


# Each in order of preference.
VERSIONS = ("v2", "v1")
ANNOTATION_FOLDERS = ("annotations", "annotations_540ss")
MEDIA_FOLDERS = (
    MediaFolder("clips", whole_videos=False, downscaled=False),
    MediaFolder("clips_540ss", whole_videos=False, downscaled=True),
    MediaFolder("full_scale", whole_videos=True, downscaled=False),
    MediaFolder("video_540ss", whole_videos=True, downscaled=True),
)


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
        for folder, version in product(MEDIA_FOLDERS, (*VERSIONS, "")):
            uid = video_uid if folder.whole_videos else clip.clip_uid
            path = self.root / version / folder.name / f"{uid}.mp4"
            if path.is_file():
                return Media(
                    path=str(path),
                    # By frames: video_start_sec is not on the frame grid, and can be negative.
                    offset_s=clip.video_start_frame / FRAME_RATE_HZ if folder.whole_videos else 0.0,
                    duration_s=clip.frame_count / FRAME_RATE_HZ if folder.whole_videos else None,
                    from_first_frame=True,
                    box_frame_width=self._box_frame_width(video_uid, folder),
                    box_only=True,
                )
        clips = _above(self.annotations, ANNOTATION_FOLDERS).resolve() / "clips"
        return Media(path=str(clips / f"{clip.clip_uid}.mp4"), from_first_frame=True, box_only=True)

    def _box_frame_width(self, video_uid: str, folder: MediaFolder) -> int | None:
        """The width of the picture that the boxes refer to, where the videos in `folder` have another."""
        boxes_downscaled = "annotations_540ss" in (self.annotations.name, self.annotations.resolve().name)
        if boxes_downscaled == folder.downscaled:
            return None
        metadata = self.root / "ego4d.json"
        if video_uid not in self._full_sizes:
            lack = f"gives no size for video {video_uid}" if metadata.is_file() else "is absent"
            matching = "annotations_540ss" if folder.downscaled else "annotations"
            raise InputError(
                f"{metadata} {lack}, so the boxes in {self.annotations.name} cannot be scaled to the "
                f"videos in {folder.name}. Run the `ego4d` command again to fetch it, or download "
                f"`{matching}` and ingest that folder."
            )
        width, height = self._full_sizes[video_uid]
        return round(width * DOWNSCALED_SHORT_SIDE / min(width, height)) if boxes_downscaled else width

    @cached_property
    def _full_sizes(self) -> dict[str, tuple[int, int]]:
        """Width and height by video. Read on first need: the file is 85 MB and most layouts do without."""
        metadata = self.root / "ego4d.json"
        videos = schema.load(metadata, schema.Metadata).videos if metadata.is_file() else []
        return {
            video.video_uid: (size.display_resolution_width, size.display_resolution_height)
            for video in videos
            if (size := video.video_metadata) and size.display_resolution_width and size.display_resolution_height
        }


def find_prepared(path: Path) -> Path | None:
    """The baseline's prepared folder, if `path` is one or holds one as data/."""
    for folder in (path, path / "data"):
        if any((folder / name).is_dir() for name in PREPARED_FOLDERS):
            return folder.resolve()
    return None


def _above(folder: Path, names: Collection[str]) -> Path:
    """The parent of a folder with one of these names; any other folder itself.

    The name as given comes first, since parts of a download are often links to another disk.
    """
    return next((form.parent for form in (folder, folder.resolve()) if form.name in names), folder)
