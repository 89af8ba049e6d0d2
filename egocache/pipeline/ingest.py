"""Registers datasets in a cache's catalog. Ingesting one again replaces its clips and keeps all features."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from egocache.cache_schema.annotations import Utterance
from egocache.cache_schema.catalog import Catalog, write_boxes
from egocache.cache_schema.clip import Clip, Media, digest_annotations
from egocache.cache_schema.recipe import Facet
from egocache.cache_schema.status import describe_dataset
from egocache.cache_schema.store import Store
from egocache.pipeline.sources import ego4d, prepared, social_test, tables
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.support.errors import DamagedError, InputError
from egocache.support.terminal import log, progress, some

_SOURCES = (ego4d, social_test, prepared, tables)


@dataclass(frozen=True)
class IngestReport:
    clips: int
    utterances: int
    labelled: dict[str, int]  # by split
    boxes: int
    dropped: dict[str, int]  # by reason
    removed_clips: int  # ingested earlier, and no longer in their dataset

    def describe(self) -> str:
        lines = [
            f"Registered {describe_dataset(self.clips, self.utterances, self.labelled)}, with {self.boxes:,} boxes."
        ]
        if self.removed_clips:
            lines.append(f"Removed {self.removed_clips:,} clips that are no longer in the dataset.")
        if self.dropped:
            lines.append("Dropped or changed:")
            lines += [f"{count:>9,} {reason}" for reason, count in self.dropped.items()]
        return "\n".join(lines)


def ingest(store: Store, paths: Iterable[Path], replace: bool) -> IngestReport:
    readings = list({reading.root: reading for path in paths for reading in _read(path)}.values())
    _refuse_shared_ids(readings)
    store.create()
    dropped = sum((reading.dropped for reading in readings), Counter[str]())
    with store.workspace() as workspace:
        known = _read_catalog(store).clips
        added = [_register(store, workspace, reading, known, dropped) for reading in readings]
        with store.changing_state() as state:
            catalog = _read_catalog(store)
            removed = sum(_merge(catalog, str(r.root), new, replace) for r, new in zip(readings, added, strict=True))
            state.catalog = catalog.write(store, workspace)

    clips = [pair for new in added for pair in new]
    sources = {(str(reading.root), clip.id): clip for reading in readings for clip in reading.clips}
    return IngestReport(
        clips=len(clips),
        utterances=sum(len(utterances) for _, utterances in clips),
        labelled=dict(Counter(clip.split for clip, spoken in clips for u in spoken if u.label is not None)),
        boxes=sum(len(s.faces) + len(s.bodies) for clip, _ in clips for s in [sources[clip.source, clip.id]]),
        dropped=dict(dropped),
        removed_clips=removed,
    )


def refresh(clips: Sequence[Clip]) -> list[Clip]:
    """The clips, with digests of their media as it is now. Only new and touched files are read."""
    by_file: dict[str | None, list[Clip]] = {}
    for clip in clips:
        by_file.setdefault(clip.media.path if clip.media else None, []).append(clip)
    refreshed: dict[str, Clip] = {}
    pool = ThreadPoolExecutor(4)
    try:
        with progress("Reading media", len(by_file), "files") as advance:
            for sharing in pool.map(lambda group: [clip.refreshed() for clip in group], by_file.values()):
                refreshed |= {clip.id: clip for clip in sharing}
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return [refreshed[clip.id] for clip in clips]


def _read(path: Path) -> list[Reading]:
    """A download can hold both the annotations and the test set."""
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if readings := [source.read(path) for source in _SOURCES if source.recognises(path)]:
        return readings
    raise InputError(
        f"{path} is neither an Ego4D download (v2/annotations/av_train.json) nor a folder of tables "
        "(clips.csv and utterances.csv). See docs/datasets.md for all the layouts."
    )


def _refuse_shared_ids(readings: Sequence[Reading]) -> None:
    roots: dict[str, Path] = {}
    for reading in readings:
        for clip in reading.clips:
            if roots.setdefault(clip.id, reading.root) != reading.root:
                raise InputError(
                    f"Clip '{clip.id}' is in both {roots[clip.id]} and {reading.root}. Rename one, or ingest only one."
                )


def _read_catalog(store: Store) -> Catalog:
    key = store.state().catalog
    try:
        return Catalog.read(store, key)
    except DamagedError:
        log.warning("The catalog is damaged, so it starts afresh. Ingest each of this cache's datasets again.")
        return Catalog()


def _register(
    store: Store, workspace: Path, reading: Reading, known: dict[str, Clip], dropped: Counter[str]
) -> list[tuple[Clip, list[Utterance]]]:
    clips = refresh([_describe(source, str(reading.root), known.get(source.id)) for source in reading.clips])
    absent = [clip for clip in clips if clip.media and not clip.media.digest]
    if reading.partial_download and absent and len(absent) == len(clips):
        log.warning("%s has no videos, so only its annotations are registered.", reading.root)
        clips = [msgspec.structs.replace(clip, media=None) for clip in clips]
    elif reading.partial_download and absent:
        dropped["clips whose video is not downloaded"] += len(absent)
        clips = [clip for clip in clips if clip not in absent]
    elif absent:
        paths = some([clip.media.path for clip in absent if clip.media])
        log.warning("These media files cannot be read, so their clips will fail to extract: %s", paths)

    sources = {source.id: source for source in reading.clips}
    for clip in clips:
        write_boxes(store, workspace, clip.annotations["faces"], sources[clip.id].faces)
        write_boxes(store, workspace, clip.annotations["bodies"], sources[clip.id].bodies)
    return [(clip, sources[clip.id].utterances) for clip in clips]


def _describe(source: SourceClip, root: str, earlier: Clip | None) -> Clip:
    annotations = digest_annotations(source.utterances, source.faces, source.bodies)
    media = None
    if source.media:
        media = msgspec.convert(
            vars(source.media) | {"path": str(source.media.path), "is_segment": source.media.path.is_dir()}, Media
        )
        if earlier and earlier.media and earlier.media.digest:
            if earlier.media.path == media.path:
                media = msgspec.structs.replace(media, digest=earlier.media.digest, stamp=earlier.media.stamp)
            elif not source.media.path.exists() and _is_same_file(earlier, media, root, annotations):
                media = earlier.media  # deleting a video after extraction must not orphan its features
    return Clip(
        id=source.id,
        source=root,
        split=source.split,
        group=source.group,
        wearer=source.wearer,
        media=media,
        annotations=annotations,
    )


def _is_same_file(earlier: Clip, absent: Media, root: str, annotations: dict[Facet, str]) -> bool:
    """Ego4D's ids name content, whichever form was downloaded. Tables need the same name and utterances."""
    assert earlier.media
    has_same_name = os.path.relpath(earlier.media.path, earlier.source) == os.path.relpath(absent.path, root)
    return absent.from_first_frame or (has_same_name and earlier.annotations["spans"] == annotations["spans"])


def _merge(catalog: Catalog, root: str, new: Sequence[tuple[Clip, list[Utterance]]], replace: bool) -> int:
    """Returns how many of the dataset's earlier clips are gone."""
    pairs = [(catalog.clips[clip.id], clip) for clip, _ in new if clip.id in catalog.clips]
    # A dataset has moved here if its folder is gone and one of its clips is the same.
    roots = {root} | {old.source for old, clip in pairs if _is_same_clip(old, clip) and not Path(old.source).exists()}
    for old, clip in pairs:
        if not (replace or old.source in roots or _is_same_clip(old, clip)):
            raise InputError(
                f"Clip '{clip.id}' of {root} differs from the clip of that id ingested from {old.source}. "
                "Rename it, use another --cache, or replace the earlier one with `ingest --replace`."
            )
    gone = {clip.id for clip in catalog.clips.values() if clip.source in roots} - {clip.id for clip, _ in new}
    for clip_id in gone:
        catalog.remove(clip_id)
    for clip, utterances in new:
        catalog.put(clip, utterances)
    return len(gone)


def _is_same_clip(earlier: Clip, clip: Clip) -> bool:
    facet: Facet = "media" if earlier.media and clip.media else "spans"
    return earlier.facets[facet] == clip.facets[facet]
