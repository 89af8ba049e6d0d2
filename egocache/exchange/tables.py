"""A cache's clips, utterances and boxes as files to label in a spreadsheet or in ELAN, and ingest again.

Times and boxes read back to the same digests, so no feature is computed twice.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from egocache.cache_schema.annotations import Facet, Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip
from egocache.exchange.elan import elan_document
from egocache.pipeline.sources.base import NOTICE_FILE
from egocache.pipeline.sources.cells import transcript_check
from egocache.pipeline.sources.tables import TABLE_SUFFIXES, TABLES
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.files import csv_bytes
from egocache.support.outputs import Output
from egocache.support.settings import command
from egocache.support.terminal import some

_ENCODING = "utf-8-sig"  # without the mark, Excel takes the text for a local encoding
_UTTERANCE_HEADER = ("clip", "speaker", "start", "end", "label", "text", "transcript", "transcript_check")
_BOX_HEADER = ("clip", "person", "time", "x", "y", "width", "height", "kind")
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
    elan_files: int = 0

    def describe(self) -> str:
        labels = "the `label@` tiers of the .eaf files" if self.elan_files else "`label` in utterances.csv"
        return "\n".join(
            [
                f"Wrote {self.clips:,} clips, {self.utterances:,} utterances and {self.boxes:,} boxes to {self.path}.",
                *(f"Left out {some(clips)}: {reason}." for reason, clips in self.left_out.items()),
                f"Fill in {labels} (1: to the wearer, 0: not) and `split` in clips.csv, then run: "
                + command("ingest", self.path, "--cache", self.cache),
            ]
        )


def export_tables(cache: Cache, out: Path, elan: bool = False) -> TablesExport:
    """Writes clips.csv, boxes.csv, and either utterances.csv or an ELAN document for each clip."""
    if not out.is_dir() and (out.exists() or out.suffix.lower() in (*TABLE_SUFFIXES, ".eaf")):
        raise InputError(
            f"{out} names a file. Name a folder for the tables (with --elan, for ELAN's files), or a file ending in "
            ".h5 for features."
        )
    clips, left_out = _exportable(cache)
    documents = _document_names(clips) if elan else {}
    names = list(documents.values()) or ["utterances.csv"]
    # Without boxes.csv, faces that have not been sought yet are still left to detection.
    if not all(map(_awaits_faces_only, clips)):
        names.append("boxes.csv")
    if cache.catalog.notices:
        names.append(NOTICE_FILE)
    outputs = _outputs(cache, out, [*names, "clips.csv"])

    if elan:
        for clip in clips:
            document = elan_document(clip, cache.catalog.utterances[clip.id], _transcripts(cache, clip), out)
            outputs[documents[clip.id]].write(document)
    else:
        rows = (row for clip in clips for row in _utterance_rows(cache, clip))
        outputs["utterances.csv"].write(csv_bytes(_UTTERANCE_HEADER, rows, _ENCODING))
    box_counts: list[int] = []
    if "boxes.csv" in outputs:
        outputs["boxes.csv"].write(csv_bytes(_BOX_HEADER, _box_rows(cache, clips, box_counts), _ENCODING))
    if NOTICE_FILE in outputs:
        outputs[NOTICE_FILE].write(" ".join(cache.catalog.notices).encode())
    # Last, so that an export that was interrupted cannot be ingested.
    outputs["clips.csv"].write(_clip_table([_clip_cells(clip, documents.get(clip.id, "")) for clip in clips]))
    utterance_count = sum(len(cache.catalog.utterances[clip.id]) for clip in clips)
    root = str(cache.store.root)
    return TablesExport(str(out), root, len(clips), utterance_count, sum(box_counts), left_out, len(documents))


def _outputs(cache: Cache, out: Path, names: list[str]) -> dict[str, Output]:
    """Refuses a folder in which the export would replace someone's tables, or be ingested together with them."""
    purpose = f"annotations from {cache.store.root.resolve()}"
    for file in sorted(out.glob("*")):
        if file.stem.lower() in TABLES and file.suffix.lower() in TABLE_SUFFIXES and file.name not in names:
            raise InputError(f"{out} already has {file.name}, which may hold labels. Name another folder.")
    outputs = {}
    for name in names:
        try:
            outputs[name] = Output(out / name, purpose, "the export")
        except InputError as error:
            raise InputError(f"{error} It may hold labels." if (out / name).is_file() else str(error)) from None
    return outputs


def _exportable(cache: Cache) -> tuple[list[Clip], dict[str, list[str]]]:
    """The clips to export, and the ids of the others by reason."""
    every_clip = [cache.clip(clip_id) for clip_id in sorted(cache.catalog.clips)]
    needs_boxes = not all(map(_awaits_faces_only, every_clip))
    clips, left_out = [], dict[str, list[str]]()
    for clip in every_clip:
        if clip.media and (clip.media.box_only or not clip.media.is_whole_file):
            left_out.setdefault("tables cannot describe Ego4D's timing and crops", []).append(clip.id)
        elif clip.awaits_detection and needs_boxes:
            left_out.setdefault(f"detection is not done (run: {_detection_command(cache, clip)})", []).append(clip.id)
        elif not cache.catalog.utterances[clip.id]:
            left_out.setdefault("there is no speech to label", []).append(clip.id)
        else:
            clips.append(clip)
    if not clips:
        causes = [f"{some(ids)}: {reason}." for reason, ids in left_out.items()]
        raise InputError(" ".join([f"{cache.store.root} has nothing to export.", *causes]))
    return clips, left_out


def _awaits_faces_only(clip: Clip) -> bool:
    return clip.detectable == ("faces",) and not clip.detected and not clip.annotations["bodies"]


def _detection_command(cache: Cache, clip: Clip) -> str:
    """It names the cache's own recipe, as a stage's bare name would reset its settings."""
    detects, default = ("utterances", "speakers") if "spans" in clip.detectable else ("faces", "faces")
    current = [recipe.name for recipe in map(cache.recipe, cache.current) if recipe.traits.detects == detects]
    return cache.extract_command(current[:1] or [default])


def _document_names(clips: Sequence[Clip]) -> dict[str, str]:
    """By clip. An id that is not safe as a file name on every system gets a digest, which keeps names apart."""
    names = {}
    for clip in clips:
        stem = re.sub(r"[^\w.~-]|^[.~-]", "_", clip.id)[:50]
        names[clip.id] = f"{stem}.eaf" if stem == clip.id else f"{stem}~{digest_json(clip.id)[:8]}.eaf"
    return names


def _clip_cells(clip: Clip, document: str) -> dict[str, object]:
    media, sound = clip.media, clip.media and clip.media.sound
    is_in_no_split = media and clip.source == media.path and not clip.split  # a plain video
    return {
        "clip": clip.id,
        "media": media.path if media else "",
        "split": "train" if is_in_no_split else clip.split,
        "group": clip.group,
        "wearer": clip.wearer,
        "annotations": document,
        "rotate": media.rotation_deg if media else 0,
        "audio": sound.path if sound else "",
        "audio_offset": -sound.offset_s if sound else 0,
        "audio_track": " ".join(map(str, media.sound_tracks)) if media else "",
    }


def _clip_table(rows: Sequence[dict[str, object]]) -> bytes:
    """Of the seldom used columns, only those that some clip needs."""
    header = [name for name in rows[0] if name not in TABLES["clips"].seldom_used or any(row[name] for row in rows)]
    return csv_bytes(header, ([row[name] or "" for name in header] for row in rows), _ENCODING)


def _transcripts(cache: Cache, clip: Clip) -> dict[Span, str]:
    """Whisper's words for the utterances that have no text, if the cache has them."""
    for recipe in map(cache.recipe, cache.current):
        if recipe.traits.role == "words" and not cache.gaps(recipe, [clip.id]):
            spans = [span for span, text, _ in cache.catalog.utterances[clip.id] if not text]
            return {span: " ".join(cache.features(recipe, clip.id, span).values.ravel()) for span in spans}
    return {}


def _utterance_rows(cache: Cache, clip: Clip) -> Iterator[Row]:
    """Whisper's words are kept apart from `text`, where they would be a new input and change keys."""
    transcripts = _transcripts(cache, clip)
    for span, text, label in cache.catalog.utterances[clip.id]:
        words, times_s = transcripts.get(span, ""), (span.start_ms / 1000, span.end_ms / 1000)
        yield clip.id, span.speaker, *times_s, label, text, words, transcript_check(words)


def _box_rows(cache: Cache, clips: Sequence[Clip], counts: list[int]) -> Iterator[Row]:
    for clip in clips:
        for facet, kind in _KINDS.items():
            boxes = read_boxes(cache.store, clip.annotations[facet])
            counts.append(len(boxes))
            columns = boxes.person.tolist(), boxes.time_ms.tolist(), boxes.xywh.astype(float).round(2).tolist()
            for person, time_ms, xywh in zip(*columns, strict=True):
                yield clip.id, boxes.people[person], time_ms / 1000, *xywh, kind
