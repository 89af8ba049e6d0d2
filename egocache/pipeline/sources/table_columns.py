"""What the columns of clips.csv and utterances.csv mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from egocache.cache_schema.annotations import Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.pipeline.sources.base import WEARER, SourceClip
from egocache.pipeline.sources.cells import plain_label, transcript_check
from egocache.pipeline.sources.checks import refuse_case_twins, surveyed
from egocache.pipeline.sources.spreadsheet import Columns, Sheet
from egocache.support.errors import InputError

_SELDOM_USED = ("rotate", "audio", "audio_offset", "audio_track", "annotations", "tiers", "box_units")
CLIP_COLUMNS = Columns(
    ("clip",),
    optional={"media": "", "split": "train", "group": "", "wearer": ""} | dict.fromkeys(_SELDOM_USED, ""),
    verbatim=("media", "audio", "annotations"),
    seldom_used=_SELDOM_USED,
)
_ABSENT = "absent"  # no check looks like this
UTTERANCE_COLUMNS = Columns(
    ("clip", "speaker", "start", "end"),
    optional={"text": "", "label": "", "transcript": "", "transcript_check": _ABSENT},
    numeric=("start", "end"),
    times=("start", "end"),
    seldom_used=("transcript", "transcript_check"),
)
_SPLIT_SYNONYMS = {"valid": "val", "validation": "val"}
# What a cell must be if it is filled, and how to say that.
_FORMS = {
    "rotate": (r"[+-]?(0|90|180|270|360)([.,]0+)?", "the degrees to turn clockwise: 90, 180 or 270"),
    "audio_offset": (r"[+-]?\d{1,5}([.,]\d+)?", "the second of the video at which the sound starts, such as -1.5"),
    "audio_track": (r"all|[1-9]\d?(\.0+|([ ,;+]+[1-9]\d?)*)", "2, 1 2 or all, counting from 1"),
    "box_units": (r"pixels|percent|shares|[1-9]\d{0,4} ?x ?[1-9]\d{0,4}", "pixels, percent, shares or such as 640x480"),
}


def read_clips(sheet: Sheet, dropped: Counter[str]) -> list[SourceClip]:
    """In order of id, and as yet without annotations. Paths are taken from the table's folder."""
    rows, folder = sheet.rows, sheet.path.parent
    if rows.empty:
        raise InputError(f"{sheet.path} lists no clips. Add a row for each clip.")
    sheet.reject(rows["clip"] == "", lambda _: "clip is empty. Give the clip an id, or remove the row.")
    for column in CLIP_COLUMNS.verbatim:
        rows[column] = rows[column].str.replace("\\", "/")
    rows["split"] = rows["split"].str.lower().replace(_SPLIT_SYNONYMS)
    rows["group"] = rows["group"].mask(rows["group"] == "", rows["clip"])
    for column, (form, fix) in _FORMS.items():
        rows[column] = rows[column].str.lower()
        _refuse_cells(sheet, column, ~rows[column].str.fullmatch(f"({form})?"), f"Write {fix}, or leave it empty.")
    has_offset = rows["audio_offset"].str.contains("[1-9]")
    _refuse_cells(sheet, "audio_offset", has_offset & (rows["audio"] == ""), "But audio is empty: name the sound file.")
    _refuse_cells(sheet, "audio", (rows["audio"] != "") & (rows["media"] == ""), "With no video, put it in media.")
    dropped[f"repeated rows in {sheet.path.name}, merged"] += sheet.merge_repeats(["clip"], "clip")
    refuse_case_twins(rows["clip"], "clips", sheet.path)
    refuse_case_twins(rows["group"], "groups", sheet.path)
    return [
        SourceClip(row["clip"], row["split"], row["group"], row["wearer"], _media(row, folder), [])
        for _, row in sheet.rows.sort_values("clip").iterrows()
    ]


def _refuse_cells(sheet: Sheet, column: str, is_bad: "pd.Series[bool]", fix: str) -> None:
    sheet.reject(is_bad, lambda row: f"{column} is {row[column]!r}. {fix}")


def _media(row: "pd.Series[str]", folder: Path) -> Media | None:
    if not row["media"]:
        return None
    rotation_deg, offset_s = (float(row[column].replace(",", ".") or 0) for column in ("rotate", "audio_offset"))
    sound = Media(path=str(folder / row["audio"]), offset_s=0.0 - offset_s) if row["audio"] else None
    path, tracks = str(folder / row["media"]), tuple(sorted(set(map(int, re.findall(r"[1-9]\d?", row["audio_track"])))))
    if row["audio_track"] == "all" and (found := surveyed(sound or Media(path=path))):
        tracks = tuple(range(1, found.sound_track_count + 1))
    return Media(path=path, rotation_deg=int(rotation_deg) % 360, sound=sound, sound_tracks=tracks)


def read_utterances(sheet: Sheet, wearers: Mapping[str, str], dropped: Counter[str]) -> dict[str, list[Utterance]]:
    """By clip, in order of time. `wearers` is by clip too."""
    rows = sheet.rows
    sheet.reject(rows["speaker"] == "", lambda _: "speaker is empty. Give an id, or -1 for an unknown one.")
    rows["start_ms"], rows["end_ms"] = sheet.milliseconds("start"), sheet.milliseconds("end")
    sheet.reject(
        rows["end_ms"] <= rows["start_ms"],
        lambda row: (
            f"end ({row['end']}) is not at least 1 ms after start ({row['start']}). "
            "Give both in seconds from the start of the clip."
        ),
    )
    labels = rows["label"].map(plain_label)
    _refuse_cells(sheet, "label", ~labels.isin(["1", "0", ""]), "Write 1 or 0, or leave it empty for context only.")
    is_miswritten = (rows["speaker"].str.lower() == WEARER) & (rows["speaker"] != WEARER)
    is_miswritten &= rows["clip"].map(wearers) == WEARER
    _refuse_cells(sheet, "speaker", is_miswritten, f"Write {WEARER}, as clips.csv does.")
    rows["label"], rows["text"] = labels, _corrected_text(sheet, dropped)

    key = ["clip", "start_ms", "end_ms", "speaker"]
    sheet.rows = rows[[*key, "text", "label"]]
    dropped[f"repeated rows in {sheet.path.name}, merged"] += sheet.merge_repeats(key, "utterance")
    utterances = defaultdict(list)
    for clip, start_ms, end_ms, speaker, text, label in sorted(sheet.rows.itertuples(index=False)):
        utterances[clip].append(Utterance(Span(speaker, start_ms, end_ms), text, int(label) if label else None))
    return dict(utterances)


def _corrected_text(sheet: Sheet, dropped: Counter[str]) -> "pd.Series[str]":
    """`text`, with the transcripts that were edited since the export. The others stay out, so no key changes."""
    text, transcript, check = (sheet.rows[name] for name in ("text", "transcript", "transcript_check"))
    is_unchecked = check == _ABSENT
    dropped["transcripts with no transcript_check, not read (move the words to keep into `text`)"] += int(
        (is_unchecked & (transcript != "") & (text == "")).sum()
    )
    if is_unchecked.all():
        return text
    is_edited = transcript.map(transcript_check) != check
    is_corrected = is_edited & (transcript != "")
    sheet.reject(
        is_corrected & (text != "") & (text != transcript),
        lambda _: "transcript was edited, and text has other words. Put the right words in text, and empty transcript.",
    )
    dropped["corrected transcripts, kept as text (read with --set transcript.source=fill)"] += int(is_corrected.sum())
    dropped["erased transcripts, which Whisper will fill again"] += int(
        (is_edited & ~is_corrected & (text == "")).sum()
    )
    return text.mask(is_corrected, transcript)
