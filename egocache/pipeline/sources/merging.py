"""Turns what a source read into the catalog's clips, and decides which earlier clips they replace."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace as changed

from egocache.cache_schema.annotations import Facet, Utterance
from egocache.cache_schema.catalog import Catalog, read_boxes, refresh, write_boxes
from egocache.cache_schema.clip import Clip, digest_annotations
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.leaks import folded
from egocache.cache_schema.store import Store
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.support.errors import DamagedError, InputError
from egocache.support.terminal import log, some

Record = tuple[Clip, list[Utterance]]


def clip_of(source: SourceClip, root: str, earlier: Clip | None = None, notice: str = "") -> Clip:
    """What is known of the media is taken from the `earlier` clip, so it need be neither read again nor present."""
    annotations = digest_annotations(source.utterances, source.faces, source.bodies)
    media = source.media
    if media and earlier and earlier.media and earlier.media.digest:
        # Ego4D's ids name content, whichever form was downloaded. Tables need the same file name and utterances.
        has_same_name = os.path.relpath(earlier.media.path, earlier.source) == os.path.relpath(media.path, root)
        is_same = media.from_first_frame or (has_same_name and earlier.annotations["spans"] == annotations["spans"])
        is_deleted = earlier.media.path != media.path and not Path(media.path).exists()
        media = earlier.media if is_same and is_deleted else media.with_digests_of(earlier.media)
    given = source.id, root, source.split, source.group, source.wearer
    return Clip(*given, media, annotations, source.detectable, notice=notice, prefers_text=source.prefers_text)


def dataset_records(
    store: Store, workspace: Path, reading: Reading, known: Mapping[str, Clip], dropped: Counter[str]
) -> list[Record]:
    """Also stores the clips' boxes."""
    root, notice = str(reading.root), reading.notice()
    clips = refresh([clip_of(source, root, known.get(source.id), notice) for source in reading.clips])
    absent = {clip.id: clip.media.path for clip in clips if clip.media and not clip.media.digest}
    if absent and not reading.partial_download:
        paths = some([*absent.values()])
        log.warning("These media files cannot be read, so their clips will fail to extract: %s", paths)
    elif absent and len(absent) == len(clips):
        log.warning("%s has no videos, so only its annotations are registered.", root)
        clips = [changed(clip, media=None) for clip in clips]
    elif absent:
        dropped["clips whose video is not downloaded"] += len(absent)
        clips = [clip for clip in clips if clip.id not in absent]

    sources = {source.id: source for source in reading.clips}
    for clip in clips:
        write_boxes(store, workspace, clip.annotations["faces"], sources[clip.id].faces)
        write_boxes(store, workspace, clip.annotations["bodies"], sources[clip.id].bodies)
    return [(clip, sources[clip.id].utterances) for clip in clips]


def merge_dataset(store: Store, catalog: Catalog, root: str, new: Sequence[Record], replace: bool) -> list[str]:
    """Returns the clips that were in the dataset, here or where it was copied or moved from, and are gone."""
    pairs = [(catalog.clips[clip.id], clip, spoken) for clip, spoken in new if clip.id in catalog.clips]
    # A dataset has moved here if its folder is gone and one of its clips is the same.
    roots = {root} | {old.source for old, clip, _ in pairs if _is_same(old, clip) and not Path(old.source).exists()}
    lost_labels = Counter[str]()  # as when an older export of the same videos takes their clips over
    for old, clip, spoken in pairs:
        if old.source in roots:
            continue
        if not (replace or _is_same(old, clip)):
            raise InputError(
                f"Clip '{clip.id}' of {root} differs from the clip of that id ingested from {old.source}. "
                "Rename it, use another --cache, or replace the earlier one with `ingest --replace`."
            )
        before, after = ({u.span for u in own if u.label is not None} for own in (catalog.utterances[old.id], spoken))
        lost_labels[old.source] += len(before - after)
    for source, count in (+lost_labels).items():
        log.warning("%d labels from %s are replaced by none. Ingest that again to get them back.", count, source)
    # This is a version of an earlier dataset if the two share at least half of the smaller one's clips.
    sizes = Counter(clip.source for clip in catalog.clips.values())
    shared = Counter(old.source for old, *_ in pairs)
    roots |= {source for source, count in shared.items() if 2 * count >= min(sizes[source], len(new))}
    gone = sorted({clip.id for clip in catalog.clips.values() if clip.source in roots} - {clip.id for clip, _ in new})
    catalog.remove(*gone)
    for record in new:
        _put(store, catalog, *record)
    return gone


def merge_videos(
    store: Store, catalog: Catalog, new: Iterable[Record], rotated: Collection[str], dropped: Counter[str]
) -> dict[str, str]:
    """Each file keeps its clip, even after a move, and its rotation unless `rotated`. Returns the ids, by path."""
    from egocache.pipeline.sources.videos import free_id  # imports PyAV

    at_path = whole_files(catalog)
    plain = [clip for clip in catalog.clips.values() if clip.is_plain_video]
    lost = {(c.facets["media"], c.facets["framing"]): c for c in plain if not Path(c.source).exists()}
    ids = {}
    for clip, utterances in new:
        media = clip.media
        assert media
        earlier = at_path.get((clip.source, media.box_only))
        earlier = earlier or lost.pop((clip.facets["media"], clip.facets["framing"]), None)
        clip_id = ids[clip.source] = earlier.id if earlier else free_id(clip.id, clip.source, catalog.clips)
        if earlier and not earlier.is_plain_video:
            dropped["videos that tables already describe, left as they are"] += 1
            continue
        if earlier and earlier.media and clip.source not in rotated:
            media = changed(media, rotation_deg=earlier.media.rotation_deg)
        _put(store, catalog, changed(clip, id=clip_id, group=clip_id, media=media), utterances)
    return ids


def whole_files(catalog: Catalog) -> dict[tuple[str, bool], Clip]:
    """The clips that are all of a file, by its real path and their crop geometry."""
    return {
        (os.path.realpath(clip.media.path), clip.media.box_only): clip
        for clip in sorted(catalog.clips.values(), key=lambda clip: not clip.is_plain_video)
        if clip.media and clip.media.is_whole_file
    }


def remove_deleted_videos(store: Store, catalog: Catalog, folders: Sequence[Path], replace: bool) -> list[str]:
    """Those that were in these folders. One that has features stays, as they cannot be made again, unless `replace`."""
    recipes = [] if replace else store.recipes()
    gone = [
        clip.id
        for clip in catalog.clips.values()
        if clip.is_plain_video
        and any(map(Path(clip.source).is_relative_to, folders))
        and not Path(clip.source).exists()
        and not any(entry_path(store, recipe, clip).exists() for recipe in recipes)
    ]
    catalog.remove(*gone)
    return gone


def refuse_groups_in_two_cases(catalog: Catalog, new_ids: Collection[str]) -> None:
    """Groups `g0` and `G0` of two datasets may be the same people or not, and the leak guard cannot tell."""
    first_spelling: dict[str, Clip] = {}
    for clip in sorted(catalog.clips.values(), key=lambda clip: clip.id in new_ids):
        other = clip if clip.is_plain_video else first_spelling.setdefault(folded(clip.group), clip)
        if clip.id in new_ids and clip.group != other.group and clip.source != other.source:
            raise InputError(
                f"Group '{clip.group}' of {clip.source} and group '{other.group}' of {other.source} differ only "
                "in case. Spell them alike if they are the same people, or else rename one."
            )


def _put(store: Store, catalog: Catalog, clip: Clip, utterances: list[Utterance]) -> None:
    """What was detected in the clip stays, if it was found from all that is given now."""
    earlier = catalog.clips.get(clip.id)
    if earlier and earlier.detected and earlier.detectable == clip.detectable:
        kept = clip.with_annotations(earlier.detected, earlier.annotations, earlier.detected)
        is_unchanged = all(kept.facets[facet] == earlier.facets[facet] for facet in ("spans", "faces", "wearer"))
        if "spans" in earlier.detected:  # subtitles give times and words, and detection only names their speakers
            versions = catalog.utterances[clip.id], utterances
            before, now = ({(span[1:], text) for span, text, _ in own if text} for own in versions)
            is_unchanged &= before == now
        if is_unchanged and kept.detected_in == earlier.detected_in:
            with suppress(DamagedError):
                read_boxes(store, kept.annotations["faces"])
                clip, utterances = kept, catalog.utterances[clip.id] if "spans" in kept.detected else utterances
    catalog.put(clip, utterances)


def _is_same(earlier: Clip, clip: Clip) -> bool:
    facet: Facet = "media" if earlier.media and clip.media else "spans"
    return earlier.facets[facet] == clip.facets[facet]
