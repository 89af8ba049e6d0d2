"""Turns what a source read into the catalog's records, keeping what is already known of their media."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from egocache.cache_schema.annotations import Utterance
from egocache.cache_schema.catalog import refresh, write_boxes
from egocache.cache_schema.clip import Clip, Media, digest_annotations
from egocache.cache_schema.store import Store
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.pipeline.sources.finding import notice_of
from egocache.support.terminal import log, some


class Record(NamedTuple):
    clip: Clip
    utterances: list[Utterance]


def dataset_records(
    store: Store, workspace: Path, reading: Reading, known: Mapping[str, Clip], dropped: Counter[str]
) -> list[Record]:
    """Also stores the clips' boxes."""
    root, notice = str(reading.root), notice_of(reading.root)
    clips = refresh([clip_of(source, root, known.get(source.id), notice) for source in reading.clips])
    absent = {clip.id: clip.media.path for clip in clips if clip.media and not clip.media.digest}
    if absent and not reading.partial_download:
        log.warning(
            "These media files cannot be read, so their clips will fail to extract: %s", some([*absent.values()])
        )
    elif absent and len(absent) == len(clips):
        log.warning("%s has no videos, so only its annotations are registered.", root)
        clips = [msgspec.structs.replace(clip, media=None) for clip in clips]
    elif absent:
        dropped["clips whose video is not downloaded"] += len(absent)
        clips = [clip for clip in clips if clip.id not in absent]

    sources = {source.id: source for source in reading.clips}
    for clip in clips:
        write_boxes(store, workspace, clip.annotations["faces"], sources[clip.id].faces)
        write_boxes(store, workspace, clip.annotations["bodies"], sources[clip.id].bodies)
    return [Record(clip, sources[clip.id].utterances) for clip in clips]


def clip_of(source: SourceClip, root: str, earlier: Clip | None, notice: str = "") -> Clip:
    """`earlier` is the record that this one will replace."""
    clip = Clip(
        id=source.id,
        source=root,
        split=source.split,
        group=source.group,
        wearer=source.wearer,
        media=source.media,
        annotations=digest_annotations(source.utterances, source.faces, source.bodies),
        detectable=source.detectable,
        notice=notice,
    )
    if not (clip.media and earlier and earlier.media and earlier.media.digest):
        return clip
    if earlier.media.path != clip.media.path and not Path(clip.media.path).exists() and _is_same_file(earlier, clip):
        return msgspec.structs.replace(clip, media=earlier.media)  # a deleted video keeps its features
    return msgspec.structs.replace(clip, media=_with_digests_of(earlier.media, clip.media))


def _with_digests_of(earlier: Media, media: Media) -> Media:
    """Keeps what is known of the same files, which then need be neither read again nor present."""
    if media.sound and earlier.sound:
        media = msgspec.structs.replace(media, sound=_with_digests_of(earlier.sound, media.sound))
    if earlier.path != media.path:
        return media
    found = ("digest", "stamp", "picture_quirks", "sound_quirks", "examined")
    return msgspec.structs.replace(media, **{name: getattr(earlier, name) for name in found})


def _is_same_file(earlier: Clip, clip: Clip) -> bool:
    """Ego4D's ids name content, whichever form was downloaded. Tables need the same file name and utterances."""
    assert earlier.media
    assert clip.media
    has_same_name = os.path.relpath(earlier.media.path, earlier.source) == os.path.relpath(clip.media.path, clip.source)
    return clip.media.from_first_frame or (has_same_name and earlier.annotations["spans"] == clip.annotations["spans"])
