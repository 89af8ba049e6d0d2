"""The catalog: clips, utterances and boxes. Each change is a new immutable snapshot."""

import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec

from egocache.cache_schema.annotations import Boxes, Span, Utterance
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.sealed import TEXT, SealedGroup, SealedWriter, is_intact
from egocache.cache_schema.store import Store
from egocache.cache_schema.watching import WatchedFiles
from egocache.support.digests import digest_json
from egocache.support.errors import DamagedError, InputError
from egocache.support.settings import suggest
from egocache.support.terminal import progress

_NO_LABEL = -1
_COLUMNS = {"clip": "int32", "speaker": TEXT, "start_ms": "int64", "end_ms": "int64", "text": TEXT, "label": "int8"}


@dataclass
class Catalog:
    clips: dict[str, Clip] = field(default_factory=dict)
    utterances: dict[str, list[Utterance]] = field(default_factory=dict)  # by clip, in order of time
    watched: dict[str, WatchedFiles] = field(default_factory=dict)  # by `Clip.source`

    @classmethod
    def read(cls, store: Store, key: str | None) -> Self:
        """The snapshot with this key or, if it is damaged, its spare copy."""
        if key is None:
            return cls()
        group = _first_intact(store.catalogs / key, store.spare_catalogs / key)
        clips = msgspec.convert(group.attributes["clips"], list[Clip])
        watched = msgspec.convert(group.attributes.get("watched", {}), dict[str, WatchedFiles])
        by_clip: list[list[Utterance]] = [[] for _ in clips]
        columns = (group.read(name).tolist() for name in _COLUMNS)
        for clip, speaker, start_ms, end_ms, text, label in zip(*columns, strict=True):
            span = Span(speaker, start_ms, end_ms)
            by_clip[clip].append(Utterance(span, text, None if label == _NO_LABEL else label))
        ids = [clip.id for clip in clips]
        return cls(dict(zip(ids, clips, strict=True)), dict(zip(ids, by_clip, strict=True)), watched)

    @property
    def notices(self) -> list[str]:
        """What must be said beside any result from these clips, such as that they are synthetic."""
        return sorted({clip.notice for clip in self.clips.values()} - {""})

    def put(self, clip: Clip, utterances: list[Utterance]) -> None:
        self.clips[clip.id] = clip
        self.utterances[clip.id] = sorted(utterances, key=lambda u: (u.span.start_ms, u.span))

    def remove(self, *clip_ids: str) -> None:
        for clip_id in clip_ids:
            del self.clips[clip_id], self.utterances[clip_id]

    def label_counts(self, clip_ids: Iterable[str]) -> dict[str, int]:
        """How many labelled utterances these clips have, by split."""
        return dict(Counter(self.clips[c].split for c in clip_ids for u in self.utterances[c] if u.label is not None))

    def write(self, store: Store, workspace: Path) -> str:
        """Store this snapshot, and return its key."""
        ids = sorted(self.clips)
        clips = msgspec.to_builtins([self.clips[clip] for clip in ids])
        rows = [
            (index, *span, text, _NO_LABEL if label is None else label)
            for index, clip in enumerate(ids)
            for span, text, label in self.utterances[clip]
        ]
        sources = {clip.source for clip in self.clips.values()}
        watched = msgspec.to_builtins({source: files for source, files in self.watched.items() if source in sources})
        key = digest_json([clips, rows, watched])
        if not (is_intact(store.catalogs / key) and is_intact(store.spare_catalogs / key)):
            writer = SealedWriter(workspace / key)
            for position, (name, dtype) in enumerate(_COLUMNS.items()):
                writer.add(name, dtype, ["utterance"], [row[position] for row in rows])
            # A reader of format 1 would overlook these, and serve the wrong entries.
            needs_format_2 = any(c.prefers_text or {"picture", "sound"} & c.facets.keys() for c in self.clips.values())
            writer.seal({"clips": clips, "watched": watched, "format": 2 if needs_format_2 else 1})
            store.commit(shutil.copytree(writer.path, workspace / "spare"), store.spare_catalogs / key, replace=True)
            store.commit(writer.path, store.catalogs / key, replace=True)
        return key


def refresh(clips: Sequence[Clip]) -> list[Clip]:
    """The clips, with digests of their media as it is now. Only new and touched files are read."""
    refreshed = []
    with ThreadPoolExecutor(4) as pool, progress("Reading media", len(clips), "clips") as advance:
        for clip in pool.map(Clip.refreshed, clips):
            refreshed.append(clip)
            advance(1)
    return refreshed


def clips_in(catalog: Catalog, splits: Sequence[str]) -> list[str]:
    """The ids of the clips in these splits, or of all clips if no split is named."""
    known = {clip.split for clip in catalog.clips.values()}
    if unknown := sorted(set(splits) - known):
        raise InputError(f"No clip is in split '{unknown[0]}'. {suggest(unknown[0], known)}")
    return [clip.id for clip in catalog.clips.values() if clip.split in splits or not splits]


def write_boxes(store: Store, workspace: Path, digest: str, boxes: Boxes) -> None:
    if len(boxes) and not is_intact(store.boxes / digest):
        writer = SealedWriter(workspace / digest)
        writer.add("people", TEXT, ["people"], boxes.people)
        writer.add("person", "int32", ["box"], boxes.person)
        writer.add("time_ms", "int64", ["box"], boxes.time_ms)
        writer.add("xywh", "float32", ["box", "coordinate"], boxes.xywh)
        writer.seal({})
        store.commit(writer.path, store.boxes / digest, replace=True)


def read_boxes(store: Store, digest: str) -> Boxes:
    if not digest:
        return Boxes.of()
    group = _first_intact(store.boxes / digest)
    return Boxes(tuple(group.read("people")), group.read("person"), group.read("time_ms"), group.read("xywh"))


def _first_intact(*copies: Path) -> SealedGroup:
    errors = []
    for path in copies:
        try:
            return SealedGroup.checked(path)
        except DamagedError as error:
            errors.append(error)
    raise DamagedError(f"{errors[0]}. Run `egocache ingest` on your data again; features are kept.")
