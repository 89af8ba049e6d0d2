"""A cache's clips, utterances and boxes as files to label in a spreadsheet or in ELAN, and ingest again.

Times and boxes read back to the same digests, so no feature is computed twice.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from egocache.cache_schema.annotations import Boxes, Facet, Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip
from egocache.exchange.elan import elan_document
from egocache.pipeline.sources.base import NOTICE_FILE
from egocache.pipeline.sources.spreadsheet import transcript_check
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
        lines = [f"Wrote {self.clips:,} clips, {self.utterances:,} utterances and {self.boxes:,} boxes to {self.path}."]
        lines += [f"Left out {some(clips)}: {reason}." for reason, clips in self.left_out.items()]
        advice = f"Fill in {labels} (1: to the wearer, 0: not) and `split` in clips.csv, then run: "
        return "\n".join([*lines, advice + command("ingest", self.path, "--cache", self.cache)])


def export_tables(cache: Cache, out: Path, elan: bool = False) -> TablesExport:
    """Writes clips.csv, boxes.csv, and either utterances.csv or an ELAN document for each clip."""
    if not out.is_dir() and (out.exists() or out.suffix.lower() in (*TABLE_SUFFIXES, ".eaf")):
        raise InputError(f"{out} names a file. Name a folder for tables or --elan, or a .h5 file for features.")
    clips, left_out = _exportable(cache)
    utterances = {clip.id: cache.catalog.utterances[clip.id] for clip in clips}
    documents = {clip.id: _document_name(clip.id) for clip in clips if elan}
    names = [*documents.values(), "clips.csv"] if elan else ["utterances.csv", "clips.csv"]
    # Without boxes.csv, faces that have not been sought yet are still left to detection.
    if not all(map(_awaits_faces_only, clips)):
        names.append("boxes.csv")
    if cache.catalog.notices:
        names.append(NOTICE_FILE)
    outputs = _outputs(out, names, purpose=f"annotations from {cache.store.root.resolve()}")

    transcripts = {clip.id: _transcripts(cache, clip) for clip in clips}
    if elan:
        for clip in clips:
            outputs[documents[clip.id]].write(elan_document(clip, utterances[clip.id], transcripts[clip.id], out))
    else:
        outputs["utterances.csv"].write(csv_bytes(_UTTERANCE_HEADER, _utterance_rows(cache, transcripts), _ENCODING))
    boxes = {(c.id, kind): read_boxes(cache.store, c.annotations[f]) for c in clips for f, kind in _KINDS.items()}
    if "boxes.csv" in outputs:
        outputs["boxes.csv"].write(csv_bytes(_BOX_HEADER, _box_rows(boxes), _ENCODING))
    if NOTICE_FILE in outputs:
        outputs[NOTICE_FILE].write(" ".join(cache.catalog.notices).encode())
    # Last, so that an export that was interrupted cannot be ingested.
    cells = [_clip_cells(c, documents.get(c.id), len(transcripts[c.id]) == len(utterances[c.id])) for c in clips]
    header = [name for name in cells[0] if name not in TABLES["clips"].seldom_used or any(row[name] for row in cells)]
    outputs["clips.csv"].write(csv_bytes(header, ([row[name] or "" for name in header] for row in cells), _ENCODING))
    counts = len(clips), sum(map(len, utterances.values())), sum(map(len, boxes.values()))
    return TablesExport(str(out), str(cache.store.root), *counts, left_out, len(documents))


def _outputs(out: Path, names: list[str], purpose: str) -> dict[str, Output]:
    """Refuses a folder in which the export would replace someone's tables, or be ingested together with them."""
    for file in sorted(out.glob("*")):
        if file.stem.lower() in TABLES and file.suffix.lower() in TABLE_SUFFIXES and file.name not in names:
            raise InputError(f"{out} already has {file.name}, which may hold labels. Name another folder.")
    try:
        return {name: Output(out / name, purpose, "the export") for name in names}
    except InputError as error:
        raise InputError(f"{error} The folder may hold labels." if out.is_dir() else str(error)) from None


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
        causes = "".join(f" {some(ids)}: {reason}." for reason, ids in left_out.items())
        raise InputError(f"{cache.store.root} has nothing to export.{causes}")
    return clips, left_out


def _awaits_faces_only(clip: Clip) -> bool:
    return clip.detectable == ("faces",) and not clip.detected and not clip.annotations["bodies"]


def _detection_command(cache: Cache, clip: Clip) -> str:
    """It names the cache's own recipe, as a stage's bare name would reset its settings."""
    detects, default = ("utterances", "speakers") if "spans" in clip.detectable else ("faces", "faces")
    current = [recipe.name for recipe in map(cache.recipe, cache.current) if recipe.traits.detects == detects]
    return cache.extract_command(current[:1] or [default])


def _document_name(clip: str) -> str:
    """An id that is not safe as a file name on every system gets a digest, which keeps names apart."""
    stem = re.sub(r"[^\w.~-]|^[.~-]", "_", clip)[:50]
    return f"{stem}.eaf" if stem == clip else f"{stem}~{digest_json(clip)[:8]}.eaf"


def _clip_cells(clip: Clip, document: str | None, has_only_whispers_words: bool) -> dict[str, object]:
    media, sound = clip.media, clip.media and clip.media.sound
    return {
        "clip": clip.id,
        "media": media and media.path,
        "split": "train" if clip.is_plain_video and not clip.split else clip.split,
        "group": clip.group,
        "wearer": clip.wearer,
        "annotations": document,
        "rotate": media and media.rotation_deg,
        "audio": sound and sound.path,
        "audio_offset": sound and -sound.offset_s,
        "audio_track": media and " ".join(map(str, media.sound_tracks)),
        "trust_boxes": "yes" if media and media.trusts_boxes else "",
        "prefer_text": "yes" if clip.prefers_text or has_only_whispers_words else "",  # new text is then a correction
    }


def _transcripts(cache: Cache, clip: Clip) -> dict[Span, str]:
    """Whisper's words for the utterances that have no text, if the cache has them."""
    for recipe in map(cache.recipe, cache.current):
        if recipe.traits.role == "words" and not cache.gaps(recipe, [clip.id]):
            spans = [span for span, text, _ in cache.catalog.utterances[clip.id] if not text]
            return {span: " ".join(cache.features(recipe, clip.id, span).values.ravel()) for span in spans}
    return {}


def _utterance_rows(cache: Cache, transcripts: Mapping[str, Mapping[Span, str]]) -> Iterator[Sequence[object]]:
    """Whisper's words are kept apart from `text`, where they would be a new input and change keys."""
    for clip, heard in transcripts.items():
        for span, text, label in cache.catalog.utterances[clip]:
            words, times_s = heard.get(span, ""), (span.start_ms / 1000, span.end_ms / 1000)
            yield clip, span.speaker, *times_s, label, text, words, transcript_check(words)


def _box_rows(by_clip_and_kind: Mapping[tuple[str, str], Boxes]) -> Iterator[Sequence[object]]:
    for (clip, kind), boxes in by_clip_and_kind.items():
        columns = boxes.person.tolist(), boxes.time_ms.tolist(), boxes.xywh.astype(float).round(2).tolist()
        for person, time_ms, xywh in zip(*columns, strict=True):
            yield clip, boxes.people[person], time_ms / 1000, *xywh, kind
