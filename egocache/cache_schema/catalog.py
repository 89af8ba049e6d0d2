"""The catalog: clips, utterances and boxes. Each change is a new immutable snapshot."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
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
from egocache.support.errors import DamagedError
from egocache.support.terminal import progress

_NO_LABEL = -1
_COLUMNS = {
    "clip": "int32",
    "speaker": TEXT,
    "start_ms": "int64",
    "end_ms": "int64",
    "text": TEXT,
    "label": "int8",
}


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
        with _repaired_by_ingest():
            try:
                group = SealedGroup.checked(store.catalogs / key)
            except DamagedError:
                if not is_intact(store.spare_catalogs / key):
                    raise
                group = SealedGroup(store.spare_catalogs / key)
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

    def remove(self, clip_id: str) -> None:
        del self.clips[clip_id], self.utterances[clip_id]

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
            writer.seal({"clips": clips, "watched": watched, "format": self._least_format()})
            store.commit(shutil.copytree(writer.path, workspace / "spare"), store.spare_catalogs / key, replace=True)
            store.commit(writer.path, store.catalogs / key, replace=True)
        return key

    def _least_format(self) -> int:
        """A reader of format 1 would overlook these two facets, and serve the wrong entries."""
        return 2 if any({"picture", "sound"} & clip.facets.keys() for clip in self.clips.values()) else 1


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


def record_media(store: Store, workspace: Path, refreshed: Mapping[str, Clip]) -> None:
    """Keep newly taken media digests, so that those files need not be read again."""
    with store.changing_state() as state:
        catalog = Catalog.read(store, state.catalog)
        for clip_id in refreshed.keys() & catalog.clips.keys():
            catalog.clips[clip_id] = catalog.clips[clip_id].refreshed()
        state.catalog = catalog.write(store, workspace)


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
    with _repaired_by_ingest():
        group = SealedGroup.checked(store.boxes / digest)
    return Boxes(tuple(group.read("people")), group.read("person"), group.read("time_ms"), group.read("xywh"))


@contextmanager
def _repaired_by_ingest() -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{error}. Run `egocache ingest` on your data again; features are kept.") from None
