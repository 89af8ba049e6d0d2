"""A cache's clips, utterances and boxes as tables, to label in a spreadsheet and ingest again.

Times and boxes read back to the same digests, so no feature is computed twice.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.recipe import Facet
from egocache.support.errors import InputError
from egocache.support.files import write_csv
from egocache.support.settings import command
from egocache.support.terminal import some

_FILES = ("utterances.csv", "boxes.csv", "clips.csv")
_ENCODING = "utf-8-sig"  # without the mark, Excel takes the text for a local encoding
_KINDS: dict[Facet, str] = {"faces": "face", "bodies": "body"}

Row = Sequence[object]


@dataclass(frozen=True)
class TablesExport:
    path: str
    cache: str
    clips: int
    utterances: int
    boxes: int
    left_out: dict[str, list[str]]  # clips, by reason

    def describe(self) -> str:
        return "\n".join(
            [
                f"Wrote {self.clips:,} clips, {self.utterances:,} utterances and {self.boxes:,} boxes to {self.path}.",
                *(f"Left out {some(clips)}: {reason}." for reason, clips in self.left_out.items()),
                "Fill in `label` in utterances.csv (1: to the wearer, 0: not) and `split` in clips.csv, then run: "
                + command("ingest", self.path, "--cache", self.cache),
            ]
        )


def export_tables(cache: Cache, out: Path) -> TablesExport:
    """Tables that are already in `out` may hold someone's labels, so they are never replaced."""
    if not out.is_dir() and (out.exists() or out.suffix.lower() in (".csv", ".xlsx")):
        raise InputError(f"{out} names a file. Name a folder for the tables, or a file ending in .h5 for features.")
    if present := sorted(path.name for path in out.glob("*") if path.name.lower() in _FILES):
        raise InputError(f"{out} already has {', '.join(present)}, which may hold labels. Name another folder.")
    clips, left_out = [], dict[str, list[str]]()
    for clip in map(cache.clip, sorted(cache.catalog.clips)):
        if reason := _obstacle(cache, clip):
            left_out.setdefault(reason, []).append(clip.id)
        else:
            clips.append(clip)
    if not clips:
        causes = [f"{some(ids)}: {reason}." for reason, ids in left_out.items()]
        raise InputError(" ".join([f"{cache.store.root} has nothing to export.", *causes]))

    utterances = [row for clip in clips for row in _utterance_rows(cache, clip)]
    box_counts: list[int] = []
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".") as folder:
            for name, header, rows in (
                ("clips.csv", "clip media split group wearer", map(_clip_row, clips)),
                ("utterances.csv", "clip speaker start end label text transcript", utterances),
                ("boxes.csv", "clip person time x y width height kind", _box_rows(cache, clips, box_counts)),
            ):
                write_csv(Path(folder, name), header.split(), rows, _ENCODING)
            for name in _FILES:
                Path(folder, name).rename(out / name)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Name another folder.") from None
    return TablesExport(str(out), str(cache.store.root), len(clips), len(utterances), sum(box_counts), left_out)


def _obstacle(cache: Cache, clip: Clip) -> str | None:
    if clip.media and (clip.media.box_only or not clip.media.is_whole_file):
        return "tables cannot describe Ego4D's timing and crops"
    if clip.awaits_detection:
        stage = "speakers" if "spans" in clip.detectable else "faces"
        pinned = cache.recipe(stage).name if stage in cache.current else stage  # a bare name resets its settings
        return f"detection is not done (run: {cache.extract_command([pinned])})"
    return None if cache.catalog.utterances[clip.id] else "there is no speech to label"


def _clip_row(clip: Clip) -> Row:
    is_new = clip.media and clip.source == clip.media.path  # a plain video, which is in no split yet
    return clip.id, clip.media.path if clip.media else "", "train" if is_new else clip.split, clip.group, clip.wearer


def _utterance_rows(cache: Cache, clip: Clip) -> Iterator[Row]:
    """The `transcript` column only helps whoever labels. Ingest ignores it, as new `text` would be a new input."""
    recipe = cache.recipe("transcript") if "transcript" in cache.current else None
    if recipe and cache.gaps(recipe, [clip.id]):
        recipe = None
    for span, text, label in cache.catalog.utterances[clip.id]:
        heard = " ".join(cache.features(recipe, clip.id, span).values.ravel()) if recipe and not text else ""
        yield clip.id, span.speaker, span.start_ms / 1000, span.end_ms / 1000, label, text, heard


def _box_rows(cache: Cache, clips: Sequence[Clip], counts: list[int]) -> Iterator[Row]:
    for clip in clips:
        for facet, kind in _KINDS.items():
            boxes = read_boxes(cache.store, clip.annotations[facet])
            counts.append(len(boxes))
            columns = boxes.person.tolist(), boxes.time_ms.tolist(), boxes.xywh.astype(float).round(2).tolist()
            for person, time_ms, xywh in zip(*columns, strict=True):
                yield clip.id, boxes.people[person], time_ms / 1000, *xywh, kind
