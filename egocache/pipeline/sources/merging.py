"""Decides which of a catalog's clips the newly read ones replace. Each function changes the catalog in place."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import permutations
from pathlib import Path

import msgspec

from egocache.cache_schema.annotations import Facet
from egocache.cache_schema.catalog import Catalog, read_boxes
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.leaks import folded
from egocache.cache_schema.store import Store
from egocache.pipeline.sources.records import Record
from egocache.support.errors import DamagedError, InputError
from egocache.support.terminal import log


def merge_dataset(store: Store, catalog: Catalog, root: str, new: Sequence[Record], replace: bool) -> list[str]:
    """Returns the clips that were in the dataset, here or where it was copied or moved from, and are gone."""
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
    # This is a version of an earlier dataset if the two share at least half of the smaller one's clips.
    sizes = Counter(clip.source for clip in catalog.clips.values())
    shared = Counter(old.source for old, _ in pairs)
    roots |= {source for source, count in shared.items() if 2 * count >= min(sizes[source], len(new))}
    gone = sorted({clip.id for clip in catalog.clips.values() if clip.source in roots} - {clip.id for clip, _ in new})
    for clip_id in gone:
        catalog.remove(clip_id)
    for record in new:
        _put(store, catalog, record)
    return gone


def merge_videos(
    store: Store, catalog: Catalog, new: Iterable[Record], keeps_rotation: bool, dropped: Counter[str]
) -> dict[str, str]:
    """Each file keeps the clip that it has, even after a move. Returns the clips' ids, by path."""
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
        if keeps_rotation and earlier and earlier.media:
            media = msgspec.structs.replace(media, rotation_deg=earlier.media.rotation_deg)
        _put(store, catalog, Record(msgspec.structs.replace(clip, id=clip_id, group=clip_id, media=media), utterances))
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
    for clip_id in gone:
        catalog.remove(clip_id)
    return gone


def refuse_groups_in_two_cases(catalog: Catalog, new_ids: Collection[str]) -> None:
    """Groups `g0` and `G0` of two datasets may be the same people or not, and the leak guard cannot tell."""
    spellings: dict[str, dict[tuple[str, str], Clip]] = {}
    for clip in catalog.clips.values():
        if not clip.is_plain_video:
            spellings.setdefault(folded(clip.group), {})[clip.source, clip.group] = clip
    for clips in spellings.values():
        for clip, other in permutations(clips.values(), 2):
            if clip.id in new_ids and clip.group != other.group and clip.source != other.source:
                raise InputError(
                    f"Group '{clip.group}' of {clip.source} and group '{other.group}' of {other.source} differ only "
                    "in case. Spell them alike if they are the same people, or else rename one."
                )


def _warn_of_lost_labels(catalog: Catalog, roots: set[str], new: Sequence[Record]) -> None:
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


def _put(store: Store, catalog: Catalog, record: Record) -> None:
    """What was detected in the clip stays, if it was found from all that is given now."""
    clip, utterances = record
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
