"""Registers datasets in a cache's catalog. Ingesting one again replaces its clips and keeps all features."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from egocache.cache_schema.annotations import Facet, Utterance
from egocache.cache_schema.catalog import Catalog, read_boxes, write_boxes
from egocache.cache_schema.clip import Clip, Media, digest_annotations
from egocache.cache_schema.store import Store
from egocache.cache_schema.upkeep.status import describe_dataset
from egocache.pipeline.sources import tables, videos
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.pipeline.sources.ego4d import download, prepared, social_test
from egocache.support.errors import DamagedError, InputError
from egocache.support.terminal import log, progress, some

_SOURCES = (download, social_test, prepared, tables)


@dataclass(frozen=True)
class IngestReport:
    clips: int
    utterances: int
    labelled: dict[str, int]  # by split
    boxes: int
    dropped: dict[str, int]  # by reason
    removed_clips: int  # ingested earlier, and no longer in their dataset
    videos: dict[str, str]  # each plain video's path, and the id of its clip

    def describe(self) -> str:
        lines = [
            f"Registered {describe_dataset(self.clips, self.utterances, self.labelled)}, with {self.boxes:,} boxes."
        ]
        if self.videos and not self.utterances:
            lines.append("`egocache extract` will detect faces and speech in the plain videos.")
        if self.removed_clips:
            lines.append(f"Removed {self.removed_clips:,} clips that are no longer in the dataset.")
        if self.dropped:
            lines.append("Dropped or changed:")
            lines += [f"{count:>9,} {reason}" for reason, count in self.dropped.items()]
        return "\n".join(lines)


def ingest(store: Store, paths: Iterable[Path], replace: bool, box_only: bool = False) -> IngestReport:
    """With `box_only`, plain videos become clips of their own whose faces are cropped as in Ego4D."""
    dropped = Counter[str]()
    found = {path: _read(path, dropped) for path in map(Path.expanduser, paths)}
    readings = list({r.root: r for own in found.values() for r in own if isinstance(r, Reading)}.values())
    files = {file.resolve(): file for own in found.values() for file in own if isinstance(file, Path)}
    folders = [path.resolve() for path, own in found.items() if path.is_dir() and isinstance(own[0], Path)]
    _refuse_shared_ids(readings)
    store.create()
    dropped = sum((reading.dropped for reading in readings), +dropped)
    with store.workspace() as workspace:
        known = _read_catalog(store)
        added = [_register(store, workspace, reading, known.clips, dropped) for reading in readings]
        at_path = _whole_files(known) if files else {}
        plain = refresh(
            [
                _describe(videos.read(f, box_only), str(real), at_path.get((str(real), box_only)))
                for real, f in files.items()
            ]
        )
        with store.changing_state() as state:
            catalog = _read_catalog(store)
            removed = sum(
                _merge(store, catalog, str(r.root), new, replace) for r, new in zip(readings, added, strict=True)
            )
            video_ids = _merge_videos(store, catalog, plain, dropped) if plain else {}
            removed += _remove_lost_videos(catalog, folders)
            state.catalog = catalog.write(store, workspace)

    ids = {clip.id for new in added for clip, _ in new} | set(video_ids.values())
    spoken = [(catalog.clips[clip].split, u) for clip in ids & catalog.clips.keys() for u in catalog.utterances[clip]]
    given = {c.id: len(c.faces) + len(c.bodies) for reading in readings for c in reading.clips if c.id in ids}
    kept = [catalog.clips[clip].annotations["faces"] for clip in set(video_ids.values()) - given.keys()]
    return IngestReport(
        clips=len(ids),
        utterances=len(spoken),
        labelled=dict(Counter(split for split, utterance in spoken if utterance.label is not None)),
        boxes=sum(given.values()) + sum(len(read_boxes(store, digest)) for digest in kept),
        dropped=dict(dropped),
        removed_clips=removed,
        videos=video_ids,
    )


def refresh(clips: Sequence[Clip]) -> list[Clip]:
    """The clips, with digests of their media as it is now. Only new and touched files are read."""
    by_file: dict[str | None, list[Clip]] = {}
    for clip in clips:
        by_file.setdefault(clip.media.path if clip.media else None, []).append(clip)
    refreshed: dict[tuple[str, str], Clip] = {}
    pool = ThreadPoolExecutor(4)
    try:
        with progress("Reading media", len(by_file), "files") as advance:
            for sharing in pool.map(lambda group: [clip.refreshed() for clip in group], by_file.values()):
                refreshed |= {(clip.source, clip.id): clip for clip in sharing}
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return [refreshed[clip.source, clip.id] for clip in clips]


def _read(path: Path, dropped: Counter[str]) -> list[Reading] | list[Path]:
    """Its datasets, as a download can hold both the annotations and the test set; or else its plain videos."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if found := [source.read(path) for source in _SOURCES if source.recognises(path)] or videos.find(path, dropped):
        return found
    raise InputError(
        f"{path} is neither an Ego4D download (v2/annotations/av_train.json), a folder of tables (clips.csv and "
        "utterances.csv), nor a video (.mp4, .mov, .mkv and others) or a folder of them. See docs/datasets.md."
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
    media = source.media
    if media and earlier and earlier.media and earlier.media.digest:
        is_deleted = earlier.media.path != media.path and not Path(media.path).exists()
        if is_deleted and _is_same_file(earlier, media, root, annotations):
            media = earlier.media  # deleting a video after extraction must not orphan its features
        else:
            media = _with_digests_of(earlier.media, media)
    return Clip(
        id=source.id,
        source=root,
        split=source.split,
        group=source.group,
        wearer=source.wearer,
        media=media,
        annotations=annotations,
        detectable=source.detectable,
    )


def _with_digests_of(earlier: Media, media: Media) -> Media:
    """Keeps what is known of the same files, which need then be neither read again nor present."""
    if media.sound and earlier.sound:
        media = msgspec.structs.replace(media, sound=_with_digests_of(earlier.sound, media.sound))
    if earlier.path != media.path:
        return media
    found = ("digest", "stamp", "picture_quirks", "sound_quirks", "examined")
    return msgspec.structs.replace(media, **{name: getattr(earlier, name) for name in found})


def _is_same_file(earlier: Clip, absent: Media, root: str, annotations: dict[Facet, str]) -> bool:
    """Ego4D's ids name content, whichever form was downloaded. Tables need the same name and utterances."""
    assert earlier.media
    has_same_name = os.path.relpath(earlier.media.path, earlier.source) == os.path.relpath(absent.path, root)
    return absent.from_first_frame or (has_same_name and earlier.annotations["spans"] == annotations["spans"])


def _merge(
    store: Store, catalog: Catalog, root: str, new: Sequence[tuple[Clip, list[Utterance]]], replace: bool
) -> int:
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
    _warn_of_lost_labels(catalog, roots, new)
    gone = {clip.id for clip in catalog.clips.values() if clip.source in roots} - {clip.id for clip, _ in new}
    for clip_id in gone:
        catalog.remove(clip_id)
    for clip, utterances in new:
        _put(store, catalog, clip, utterances)
    return len(gone)


def _warn_of_lost_labels(catalog: Catalog, roots: set[str], new: Sequence[tuple[Clip, list[Utterance]]]) -> None:
    """An older export of the same videos takes their clips over, as any other does."""
    lost = Counter[str]()
    for clip, utterances in new:
        if (old := catalog.clips.get(clip.id)) and old.source not in roots:
            before, after = (
                {u.span for u in own if u.label is not None} for own in (catalog.utterances[old.id], utterances)
            )
            lost[old.source] += len(before - after)
    for source, count in (+lost).items():
        log.warning("%d labels from %s are replaced by none. Ingest that again to get them back.", count, source)


def _merge_videos(store: Store, catalog: Catalog, new: Sequence[Clip], dropped: Counter[str]) -> dict[str, str]:
    """Each file keeps the clip that it has, even after a move. Returns the clips' ids, by path."""
    at_path = _whole_files(catalog)
    plain = [clip for clip in catalog.clips.values() if _is_plain_video(clip)]
    lost = {(c.facets["media"], c.facets["framing"]): c for c in plain if not Path(c.source).exists()}
    ids = {}
    for clip in new:
        assert clip.media
        earlier = at_path.get((clip.source, clip.media.box_only))
        earlier = earlier or lost.pop((clip.facets["media"], clip.facets["framing"]), None)
        clip_id = ids[clip.source] = earlier.id if earlier else videos.free_id(clip.id, clip.source, catalog.clips)
        if earlier and not _is_plain_video(earlier):
            dropped["videos that tables already describe, left as they are"] += 1
        else:
            _put(store, catalog, msgspec.structs.replace(clip, id=clip_id, group=clip_id), [])
    return ids


def _whole_files(catalog: Catalog) -> dict[tuple[str, bool], Clip]:
    """The clips that are all of a file, by its real path and their crop geometry."""
    return {
        (os.path.realpath(clip.media.path), clip.media.box_only): clip
        for clip in sorted(catalog.clips.values(), key=lambda clip: not _is_plain_video(clip))
        if clip.media and clip.media.is_whole_file
    }


def _is_plain_video(clip: Clip) -> bool:
    return clip.media is not None and clip.source == clip.media.path


def _remove_lost_videos(catalog: Catalog, folders: Sequence[Path]) -> int:
    """Those that were in these folders and are gone."""
    plain = {clip.id: Path(clip.source) for clip in catalog.clips.values() if _is_plain_video(clip)}
    gone = [clip for clip, path in plain.items() if any(map(path.is_relative_to, folders)) and not path.exists()]
    for clip_id in gone:
        catalog.remove(clip_id)
    return len(gone)


def _put(store: Store, catalog: Catalog, clip: Clip, utterances: list[Utterance]) -> None:
    """What was detected in the clip stays, if it was found from all that is given now."""
    earlier = catalog.clips.get(clip.id)
    if earlier and earlier.detected and earlier.detectable == clip.detectable:
        kept = clip.with_annotations(earlier.detected, earlier.annotations, earlier.detected)
        is_unchanged = all(kept.facets[facet] == earlier.facets[facet] for facet in ("spans", "faces", "wearer"))
        if is_unchanged and kept.detected_in == earlier.detected_in:
            with suppress(DamagedError):
                read_boxes(store, kept.annotations["faces"])
                clip, utterances = kept, catalog.utterances[clip.id] if "spans" in kept.detected else utterances
    catalog.put(clip, utterances)


def _is_same_clip(earlier: Clip, clip: Clip) -> bool:
    facet: Facet = "media" if earlier.media and clip.media else "spans"
    return earlier.facets[facet] == clip.facets[facet]
