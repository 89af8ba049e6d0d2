"""Reads datasets, to register them in a cache's catalog or to compare them with it.

Ingesting one again replaces its clips and keeps all features.
"""

import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import msgspec
from platformdirs import user_cache_path

from egocache.cache_schema.catalog import Catalog, read_boxes, refresh
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.store import Store
from egocache.cache_schema.upkeep.integrity import create_or_repair, recover
from egocache.cache_schema.upkeep.status import describe_dataset
from egocache.cache_schema.watching import WatchedFiles
from egocache.pipeline.sources import merging
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.pipeline.sources.ego4d import download, prepared, social_test
from egocache.support.digests import digest_json, remember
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
        dataset = describe_dataset(self.clips, self.utterances, self.labelled)
        lines = [f"Registered {dataset}, with {self.boxes:,} boxes."]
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

    datasets: dict[str, Reading] = field(default_factory=dict)  # by root
    videos: dict[str, SourceClip] = field(default_factory=dict)  # by real path
    video_paths: list[Path] = field(default_factory=list)  # the files and folders in which they were found
    watched: dict[str, WatchedFiles] = field(default_factory=dict)  # by root or real path
    dropped: Counter[str] = field(default_factory=Counter)
    left_out: dict[str, list[str]] = field(default_factory=dict)

    def add(self, path: Path, box_only: bool = False, rotate: int | None = None, needs_speakers: bool = False) -> None:
        from egocache.pipeline.sources.videos import read_videos  # imports PyAV

        started_ns = time.time_ns()
        if readings := _read_datasets(path):
            if rotate is not None:
                raise InputError(f"--rotate is for plain videos. For {path}, use the `rotate` column of clips.csv.")
            for reading in readings:
                given = reading.root if path.resolve() == reading.root else path.absolute()
                self._watch(str(reading.root), given, reading.depends_on, started_ns)
                if self.datasets.setdefault(str(reading.root), reading) is reading:
                    self._count(reading)
        elif plain := read_videos(path, box_only=box_only, rotation_deg=rotate or 0, needs_speakers=needs_speakers):
            for file, clip in {clip.media.path: clip for clip in plain.clips if clip.media}.items():
                self._watch(file, Path(file), clip.depends_on, started_ns)
                self.videos[file] = clip
            self.video_paths.append(path.resolve())
            self._count(plain)
        else:
            raise InputError(
                f"{path} is neither an Ego4D download (v2/annotations/av_train.json), a folder of tables (clips.csv "
                "and utterances.csv), nor a video (.mp4, .mov, .mkv and others) or a folder of them. "
                "See docs/datasets.md."
            )

    def add_lost(self, sources: set[str]) -> None:
        """Adds the other datasets and videos that a damaged catalog names."""
        for source in sorted(sources - self.watched.keys()):
            try:
                self.add(Path(source))
            except InputError as error:
                log.warning("%s Its clips may be missing or out of date until it is ingested again.", error)
        log.warning("The catalog was damaged. It is rebuilt from %s; features are kept.", some(sorted(self.watched)))

    def _watch(self, source: str, given: Path, files: list[Path], read_since_ns: int) -> None:
        self.watched[source] = WatchedFiles.of(given, files)
        for file in self.watched[source].found:
            if read_since_ns < Path(file).stat().st_mtime_ns <= time.time_ns():
                raise InputError(f"{file} changed while it was being read. Run the same command again.")

    def _count(self, reading: Reading) -> None:
        self.dropped += reading.dropped + Counter({reason: len(files) for reason, files in reading.left_out.items()})
        for reason, files in reading.left_out.items():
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

    Args:
        replace: let a clip take the place of a different one of its id, and drop deleted videos that have features.
        box_only: give plain videos clips of their own, whose faces are cropped as in Ego4D.
        rotation_deg: turn plain videos clockwise. None keeps the rotation that a video already has.
        needs_speakers: leave out subtitles beside them that name no speaker.
    """
    if rotation_deg not in (None, 0, 90, 180, 270):
        raise InputError(f"--rotate {rotation_deg}: give 0, 90, 180 or 270 degrees clockwise.")
    found = _Found()
    for path in paths:
        found.add(path.expanduser(), box_only, rotation_deg, needs_speakers)
    for (root, one), (other_root, other) in combinations(found.datasets.items(), 2):
        if shared := {clip.id for clip in one.clips} & {clip.id for clip in other.clips}:
            raise InputError(f"Clip '{min(shared)}' is in both {root} and {other_root}. Rename or leave out one.")
    rotated = set() if rotation_deg is None else set(found.videos)
    create_or_repair(store)
    with store.workspace() as workspace:
        known, lost_sources = recover(store)
        if lost_sources is not None:
            found.add_lost(lost_sources)
        datasets = {
            root: merging.dataset_records(store, workspace, reading, known.clips, found.dropped)
            for root, reading in found.datasets.items()
        }
        at_path = merging.whole_files(known) if found.videos else {}
        clips = [merging.clip_of(video, file, at_path.get((file, box_only))) for file, video in found.videos.items()]
        videos = [(clip, found.videos[clip.source].utterances) for clip in refresh(clips)]
        with store.changing_state() as state:
            catalog, removed = recover(store)[0], []
            for root in reversed(datasets):  # those that were asked for have the last word
                removed += merging.merge_dataset(store, catalog, root, datasets[root], replace)
            video_ids = merging.merge_videos(store, catalog, videos, rotated, found.dropped)
            removed += merging.remove_deleted_videos(store, catalog, found.video_paths, replace)
            ids = {clip.id for records in datasets.values() for clip, _ in records} | set(video_ids.values())
            ids &= catalog.clips.keys()
            merging.refuse_groups_in_two_cases(catalog, ids)
            # A video's other clip, in the usual geometry, has not been brought up to date.
            usual = merging.whole_files(catalog) if box_only else {}
            catalog.watched |= {path: files for path, files in found.watched.items() if (path, False) not in usual}
            state.catalog = catalog.write(store, workspace)

    given = {c.id: len(c.faces) + len(c.bodies) for r in found.datasets.values() for c in r.clips if c.id in ids}
    detected = [catalog.clips[clip].annotations["faces"] for clip in ids - given.keys()]
    return IngestReport(
        clips=len(ids),
        utterances=sum(len(catalog.utterances[clip]) for clip in ids),
        labelled=catalog.label_counts(ids),
        boxes=sum(given.values()) + sum(len(read_boxes(store, digest)) for digest in detected),
        dropped=dict(found.dropped),
        left_out={reason: files for reason, files in found.left_out.items() if files},
        removed_clips=len(removed),
        removed=removed,
        videos=video_ids,
    )


def _read_datasets(path: Path) -> list[Reading]:
    """There may be none, or two, as a download can hold both the annotations and the test set."""
    from egocache.pipeline.sources import tables  # imports PyAV and pandas, which are slow to load

    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    readings = [source.read(path) for source in (download, social_test, prepared, tables) if source.recognises(path)]
    if archives := social_test.packed_archives(path):
        if not readings:
            raise InputError(social_test.unpacking_advice(archives))
        log.warning("%s", social_test.unpacking_advice(archives))
        readings[0].left_out["archives of the test set, which must be unpacked"] = archives
    return readings


def watch_every_dataset(cache: Reader) -> None:
    """Adds to `cache.watched` the datasets whose files its catalog does not list, as early catalogs do not.

    Each is read and compared with the catalog. The result is kept in the user's own cache folder, so later commands
    only look at the files' times, and the cache itself is not written to.
    """
    clips = cache.stored_catalog.clips.values()
    roots = {clip.source for clip in clips if not (clip.media and clip.media.is_segment)} - cache.watched.keys()
    for root in filter(os.path.isdir, roots):
        note = user_cache_path("egocache") / "datasets" / digest_json([cache.catalog_key, root])
        with suppress(OSError, msgspec.DecodeError):
            if not (files := msgspec.json.decode(note.read_bytes(), type=WatchedFiles)).changes():
                cache.watched[root] = files
                continue
        try:
            if compared := _compare(cache, Path(root)):
                cache.watched[root] = compared
                remember(note, msgspec.json.encode(compared))
        except (InputError, OSError) as error:
            log.warning("The cache cannot be checked against its dataset. %s", error)


def _compare(cache: Reader, root: Path) -> WatchedFiles | None:
    """The dataset's files as they are. If the catalog differs from them, the likely ones count as changed."""
    files = None
    for path in [root, *sorted(root.glob("v?/annotations*"))]:  # any of an Ego4D download's may have been ingested
        for reading in (reading for reading in _read_datasets(path) if reading.root == root):
            if _agrees(cache.stored_catalog, reading):
                return WatchedFiles.of(path, reading.depends_on)
            files = files or WatchedFiles.of(path, reading.depends_on)
    if files:
        written_ns = (cache.store.catalogs / str(cache.catalog_key)).stat().st_mtime_ns
        newer = [file for file in files.found if Path(file).stat().st_mtime_ns > written_ns]
        files.found.update(dict.fromkeys(newer or files.found, ("", "")))
    return files


def _agrees(catalog: Catalog, reading: Reading) -> bool:
    stored = [clip for clip in catalog.clips.values() if clip.source == str(reading.root)]
    read = {source.id: source for source in reading.clips}
    if any(clip.id not in read for clip in stored) or (read.keys() - catalog.clips and not reading.partial_download):
        return False
    for clip in stored:
        given = merging.clip_of(read[clip.id], clip.source)
        now = given.with_annotations(clip.detected, clip.annotations, clip.detected)
        is_same = all(getattr(clip, name) == getattr(now, name) for name in ("split", "group", "wearer", "annotations"))
        has_same_labels = "spans" in clip.detected or set(catalog.utterances[clip.id]) == set(read[clip.id].utterances)
        if not (is_same and has_same_labels and set(clip.detected) <= set(now.detectable)):
            return False
    return True
