"""Registers datasets in a cache's catalog. Ingesting one again replaces its clips and keeps all features."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from egocache.cache_schema.catalog import Catalog, read_boxes, refresh
from egocache.cache_schema.store import Store
from egocache.cache_schema.upkeep.recovery import Recovery, recover
from egocache.cache_schema.upkeep.status import describe_dataset
from egocache.cache_schema.watching import WatchedFiles
from egocache.pipeline.sources import merging
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.pipeline.sources.finding import read_datasets, read_plain_videos
from egocache.pipeline.sources.records import Record, clip_of, dataset_records
from egocache.support.errors import InputError
from egocache.support.terminal import log, some


@dataclass(frozen=True)
class IngestReport:
    clips: int
    utterances: int
    labelled: dict[str, int]  # by split
    boxes: int
    dropped: dict[str, int]  # by reason
    left_out: dict[str, list[str]]  # the files behind some of those reasons
    removed_clips: int  # ingested earlier, and no longer in their dataset
    removed: list[str]  # their ids
    videos: dict[str, str]  # each plain video's path, and the id of its clip

    def describe(self) -> str:
        lines = [
            f"Registered {describe_dataset(self.clips, self.utterances, self.labelled)}, with {self.boxes:,} boxes."
        ]
        if self.videos and not self.utterances:
            lines.append("`egocache extract` will detect faces and speech in the plain videos.")
        if self.removed:
            lines.append(f"Removed {self.removed_clips:,} clips that have left the dataset: {some(self.removed)}.")
        if self.dropped:
            lines.append("Dropped or changed:")
        for reason, count in self.dropped.items():
            files = f": {some(self.left_out[reason], shown=100)}" if reason in self.left_out else ""
            lines.append(f"{count:>9,} {reason}{files}")
        return "\n".join(lines)


@dataclass
class _Found:
    """All that one call reads, before the cache is touched."""

    box_only: bool
    rotation_deg: int | None
    needs_speakers: bool
    datasets: dict[str, Reading] = field(default_factory=dict)  # by root
    videos: dict[str, SourceClip] = field(default_factory=dict)  # by real path
    video_folders: list[Path] = field(default_factory=list)
    watched: dict[str, WatchedFiles] = field(default_factory=dict)  # by root or real path
    dropped: Counter[str] = field(default_factory=Counter)
    left_out: dict[str, list[str]] = field(default_factory=dict)

    def add(self, path: Path) -> None:
        started_ns = time.time_ns()
        readings = read_datasets(path)
        if readings and self.rotation_deg is not None:
            raise InputError(f"--rotate is for plain videos. For {path}, use the `rotate` column of clips.csv.")
        for reading in readings:
            given = reading.root if path.resolve() == reading.root else path.absolute()
            self.watched[str(reading.root)] = WatchedFiles.of(given, reading.depends_on, started_ns)
            if self.datasets.setdefault(str(reading.root), reading) is reading:
                self._count(reading)
        if not readings:
            reading = read_plain_videos(path, self.box_only, self.rotation_deg or 0, self.needs_speakers)
            videos = {clip.media.path: clip for clip in reading.clips if clip.media}
            listings: dict[str, list[str]] = {}
            for file, clip in videos.items():
                self.watched[file] = WatchedFiles.of(Path(file), clip.depends_on, started_ns, listings)
            self.videos |= videos
            if path.is_dir():
                self.video_folders.append(path.resolve())
            self._count(reading)

    def _count(self, reading: Reading) -> None:
        self.dropped += reading.dropped + Counter({reason: len(files) for reason, files in reading.left_out.items()})
        for reason, files in reading.left_out.items():
            if files:
                self.left_out.setdefault(reason, []).extend(map(str, files))


def ingest(
    store: Store,
    paths: Iterable[Path],
    replace: bool,
    box_only: bool = False,
    rotation_deg: int | None = None,
    needs_speakers: bool = False,
) -> IngestReport:
    """Read these datasets and plain videos, and change the catalog in one step.

    The last three arguments are for plain videos.

    Args:
        replace: let a clip take the place of a different one of its id, and drop deleted videos that have features.
        box_only: make clips of their own, whose faces are cropped as in Ego4D.
        rotation_deg: turn the picture clockwise. None keeps the rotation that a video already has.
        needs_speakers: leave out subtitles that name no speaker.
    """
    if rotation_deg not in (None, 0, 90, 180, 270):
        raise InputError(f"--rotate {rotation_deg}: give 0, 90, 180 or 270 degrees clockwise.")
    found = _Found(box_only, rotation_deg, needs_speakers)
    for path in paths:
        found.add(path.expanduser())
    _refuse_shared_ids(found.datasets.values())
    store.create()
    with store.workspace() as workspace:
        known = recover(store)
        if known.is_damaged:
            _read_again(known, found)
        datasets = {
            root: dataset_records(store, workspace, reading, known.clips, found.dropped)
            for root, reading in found.datasets.items()
        }
        videos = _video_records(known.catalog, found)
        with store.changing_state() as state:
            catalog = recover(store).catalog
            removed = []
            for root, records in datasets.items():
                removed += merging.merge_dataset(store, catalog, root, records, replace)
            video_ids = merging.merge_videos(store, catalog, videos, rotation_deg is None, found.dropped)
            removed += merging.remove_deleted_videos(store, catalog, found.video_folders, replace)
            ids = {clip.id for records in datasets.values() for clip, _ in records} | set(video_ids.values())
            merging.refuse_groups_in_two_cases(catalog, ids)
            if box_only:  # a video's other clip, in the usual geometry, has not been brought up to date
                usual = merging.whole_files(catalog)
                found.watched = {path: files for path, files in found.watched.items() if (path, False) not in usual}
            catalog.watched |= found.watched
            state.catalog = catalog.write(store, workspace)
    return _report(store, catalog, found, ids & catalog.clips.keys(), removed, video_ids)


def _refuse_shared_ids(readings: Iterable[Reading]) -> None:
    roots: dict[str, Path] = {}
    for reading in readings:
        for clip in reading.clips:
            if roots.setdefault(clip.id, reading.root) != reading.root:
                raise InputError(
                    f"Clip '{clip.id}' is in both {roots[clip.id]} and {reading.root}. Rename one, or ingest only one."
                )


def _read_again(recovery: Recovery, found: _Found) -> None:
    """Adds the other datasets of a damaged catalog, to be merged before those that were asked for."""
    others = _Found(box_only=False, rotation_deg=None, needs_speakers=False)
    for source in sorted(recovery.sources - found.watched.keys()):
        try:
            others.add(Path(source))
        except InputError as error:
            log.warning("%s Its clips may be missing or out of date until it is ingested again.", error)
    found.datasets = others.datasets | found.datasets
    found.videos = others.videos | found.videos
    found.watched = others.watched | found.watched
    log.warning("The catalog was damaged. It is rebuilt from %s; features are kept.", some(sorted(found.watched)))


def _video_records(known: Catalog, found: _Found) -> Sequence[Record]:
    if not found.videos:
        return []
    at_path = merging.whole_files(known)
    clips = [clip_of(video, file, at_path.get((file, found.box_only))) for file, video in found.videos.items()]
    return [Record(clip, found.videos[clip.source].utterances) for clip in refresh(clips)]


def _report(
    store: Store, catalog: Catalog, found: _Found, ids: set[str], removed: list[str], video_ids: dict[str, str]
) -> IngestReport:
    spoken = [(catalog.clips[clip].split, utterance) for clip in ids for utterance in catalog.utterances[clip]]
    given = {c.id: len(c.faces) + len(c.bodies) for r in found.datasets.values() for c in r.clips if c.id in ids}
    detected = [catalog.clips[clip].annotations["faces"] for clip in ids - given.keys()]
    return IngestReport(
        clips=len(ids),
        utterances=len(spoken),
        labelled=dict(Counter(split for split, utterance in spoken if utterance.label is not None)),
        boxes=sum(given.values()) + sum(len(read_boxes(store, digest)) for digest in detected),
        dropped=dict(found.dropped),
        left_out=found.left_out,
        removed_clips=len(removed),
        removed=removed,
        videos=video_ids,
    )
