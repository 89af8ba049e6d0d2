"""Any dataset as a folder of tables: clips.csv, and utterances.csv or annotation files, and perhaps boxes.csv.

The result never depends on the order of rows. So equal rows are merged, and rows that contradict each
other are an `InputError` rather than a choice between them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from egocache.cache_schema.annotations import Boxes, Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.pipeline.sources import annotation_files, box_table, checks, folders, spreadsheet
from egocache.pipeline.sources.base import WEARER, Reading, SourceClip
from egocache.pipeline.sources.spreadsheet import Columns, Sheet, plain_label, read_sheet, transcript_check
from egocache.support.errors import InputError
from egocache.support.terminal import log

# What these cells of clips.csv must be if they are filled, and how to say that.
_FORMS = {
    "rotate": (r"[+-]?(0|90|180|270|360)([.,]0+)?", "the degrees to turn clockwise: 90, 180 or 270"),
    "audio_offset": (r"[+-]?\d{1,5}([.,]\d+)?", "the second of the video at which the sound starts, such as -1.5"),
    "audio_track": (r"all|[1-9]\d?(\.0+|([ ,;+]+[1-9]\d?)*)", "2, 1 2 or all, counting from 1"),
    "box_units": (r"pixels|percent|shares|[1-9]\d{0,4} ?x ?[1-9]\d{0,4}", "pixels, percent, shares or such as 640x480"),
    **dict.fromkeys(("prefer_text", "trust_boxes"), (r"[01]([.,]0+)?|true|false|yes|no", "yes or no")),
}
_YES = re.compile("1|true|yes")
_SELDOM_USED = ("audio", "annotations", "tiers", *_FORMS)
_ABSENT = "absent"  # no transcript_check looks like this
TABLES = {
    "clips": Columns(
        ("clip",),
        optional={"media": "", "split": "train", "group": "", "wearer": ""} | dict.fromkeys(_SELDOM_USED, ""),
        verbatim=("media", "audio", "annotations"),
        seldom_used=_SELDOM_USED,
    ),
    "utterances": Columns(
        ("clip", "speaker", "start", "end"),
        optional={"text": "", "label": "", "transcript": "", "transcript_check": _ABSENT},
        numeric=("start", "end"),
        seldom_used=("transcript", "transcript_check"),
    ),
    "boxes": box_table.COLUMNS,
}
TABLE_SUFFIXES = (".csv", *spreadsheet.WORKBOOK_SUFFIXES)
# What "Save as" or a second download makes of a table, such as utterances.numbers or boxes (1).csv.
_LOOKALIKES = {"clips": "clips", "utterances": "utterances?", "boxes": "box(es)?"}
_LOOKALIKE_ENDING = r"([^a-z].*)?\.(csv|tsv|xlsx?|ods|numbers)"


def recognises(path: Path) -> bool:
    """One of the main tables is enough, so that `read` can name the other."""
    is_candidate = path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES + annotation_files.SUFFIXES
    folder = path if path.is_dir() else path.parent
    return is_candidate and bool(_copies(folder, "clips") or _copies(folder, "utterances"))


def read(path: Path) -> Reading:
    """The dataset in a folder, given the folder or one of its files."""
    folder, dropped = (path if path.is_dir() else path.parent).resolve(), Counter[str]()
    files = _table_files(folder)
    sheets = {table: read_sheet(file, TABLES[table], dropped, table) for table, file in files.items()}
    clips = _read_clips(sheets["clips"], dropped)
    cells = sheets["clips"].rows.set_index("clip").to_dict()  # by column and clip
    unlisted = f"is not in {files['clips'].name}. Add it, or spell it the same in both (case and leading zeros count)."
    for sheet in sheets.values():
        sheet.reject(~sheet.rows["clip"].isin(cells["media"]), lambda row: f"clip {row['clip']!r} {unlisted}")
    if "utterances" not in files and not any(clip.media or cells["annotations"][clip.id] for clip in clips):
        raise InputError(f"{folder / 'utterances.csv'} is absent. Add it, or give the clips media to find speech in.")
    corrected = _take_corrections(sheets["utterances"], dropped) if "utterances" in files else set()
    utterances = _read_utterances(sheets["utterances"], cells["wearer"], dropped) if "utterances" in files else {}
    media = {clip.id: clip.media for clip in clips}
    boxes = box_table.read_boxes(sheets["boxes"], media, cells["box_units"], dropped) if "boxes" in files else {}
    # Where faces are given at all, an annotated clip without any is one in which none can be seen.
    gives_faces = "boxes" in files and {kind for _, kind in boxes} != {"body"}

    sidecars = annotation_files.beside([Path(clip.media.path) for clip in clips if clip.media])
    sources, used = [], list(files.values())
    watched = [folder / (table + suffix) for table in TABLES for suffix in TABLE_SUFFIXES]
    for clip in clips:
        recording = Path(clip.media.path if clip.media else "")
        own_files = [folder / name.strip() for name in cells["annotations"][clip.id].split(";") if name.strip()]
        if own_files and clip.id in utterances:
            both = f"{files['utterances']} and {own_files[0]}"
            raise InputError(f"Clip {clip.id!r} has utterances in both {both}. Remove its rows, or its `annotations`.")
        if clip.id in utterances:
            clip = checks.with_speech(clip, utterances[clip.id], files["utterances"], dropped)
        else:
            if clip.media and not own_files:
                own_files = sidecars[recording]
                watched += annotation_files.expected_beside(recording)
            clip = annotation_files.annotated(clip, own_files, recording, cells["tiers"][clip.id], dropped)
        if clip.media and (clip.id, "face") not in boxes and ("spans" in clip.detectable or not gives_faces):
            clip = replace(clip, detectable=("faces", *clip.detectable))
        faces, bodies = (boxes.get((clip.id, kind), Boxes.of()) for kind in ("face", "body"))
        asks_for_text = _YES.match(cells["prefer_text"][clip.id]) and any(u.text for u in clip.utterances)
        prefers_text = bool(asks_for_text) or clip.id in corrected
        sources.append(replace(clip, faces=faces, bodies=bodies, prefers_text=prefers_text))
        used += own_files
    checks.check_people(sources, folder)

    if path.is_file() and path.resolve() not in {file.resolve() for file in used}:
        fix = "Name it clips.csv, utterances.csv or boxes.csv, or list it in the `annotations` column of clips.csv."
        raise InputError(f"{path} would not be read. {fix}")
    recordings = [Path(part.path) for own in media.values() if own for part in (own, own.sound) if part]
    sounds = "sound files that clips.csv does not list (its `audio` column pairs one with a video)"
    left_out = folders.left_out(folders.files_below(folder), used + recordings, sounds)
    return Reading(folder, sources, +dropped, depends_on=[*watched, *used], left_out=left_out)


def _copies(folder: Path, table: str) -> list[Path]:
    """The table's files, the CSV first. Case is ignored: a Boxes.csv that works on Windows must work on Linux."""
    files = sorted(folder.iterdir())
    return [file for suffix in TABLE_SUFFIXES for file in files if file.name.lower() == table + suffix]


def _table_files(folder: Path) -> dict[str, Path]:
    """The file to read for each table that there is. Newer annotations must never give way to older ones unnoticed."""
    if not (clips := _copies(folder, "clips")):
        raise InputError(f"{folder / 'clips.csv'} is absent. Tables need clips.csv and utterances.csv.")
    sheet_names = [] if clips[0].suffix.lower() == ".csv" else spreadsheet.open_workbook(clips[0]).sheet_names
    files = {name: clips[0] for name in TABLES if name in map(str.lower, sheet_names)}
    for table, columns in TABLES.items():
        if copies := _copies(folder, table):
            files[table] = copies[0]
        for other in sorted(folder.iterdir()):
            if other == files.get(table) or not re.fullmatch(_LOOKALIKES[table] + _LOOKALIKE_ENDING, other.name, re.I):
                continue
            if table not in files:
                raise InputError(f"{other} would not be read. Save it as {table}.csv or {table}.xlsx, or move it away.")
            is_newer = other.lstat().st_mtime >= files[table].lstat().st_mtime
            if is_newer and other in copies:
                first, second = (read_sheet(file, columns, Counter(), table).rows for file in (copies[0], other))
                if not first.reset_index(drop=True).equals(second.reset_index(drop=True)):
                    raise InputError(f"{other} is newer than {copies[0].name}, and differs from it. Keep only one.")
            elif is_newer:
                log.warning("%s is newer than %s, and is not read. Rename it to use it.", other, files[table].name)
    return files


def _read_clips(sheet: Sheet, dropped: Counter[str]) -> list[SourceClip]:
    """In order of id, and as yet without annotations."""
    rows = sheet.rows
    if rows.empty:
        raise InputError(f"{sheet.path} lists no clips. Add a row for each clip.")
    sheet.reject_cells("clip", rows["clip"] == "", "Give the clip an id, or remove the row.")
    for column in TABLES["clips"].verbatim:
        rows[column] = rows[column].str.replace("\\", "/")
    rows["split"] = rows["split"].str.lower().replace({"valid": "val", "validation": "val"})
    rows["group"] = rows["group"].mask(rows["group"] == "", rows["clip"])
    for column, (form, fix) in _FORMS.items():
        rows[column] = rows[column].str.lower()
        sheet.reject_cells(column, ~rows[column].str.fullmatch(f"({form})?"), f"Write {fix}, or leave it empty.")
    has_offset, has_audio = rows["audio_offset"].str.contains("[1-9]"), rows["audio"] != ""
    sheet.reject_cells("audio", has_offset & ~has_audio, "Name the sound file that audio_offset is for.")
    sheet.reject_cells("audio", has_audio & (rows["media"] == ""), "With no video, put it in media.")
    dropped[f"repeated rows in {sheet.path.name}, merged"] += sheet.merge_repeats(["clip"], "clip")
    checks.refuse_case_twins(rows["clip"], "clips", sheet.path)
    checks.refuse_case_twins(rows["group"], "groups", sheet.path)
    return [
        SourceClip(row["clip"], row["split"], row["group"], row["wearer"], _media(row, sheet.path.parent), [])
        for _, row in sheet.rows.sort_values("clip").iterrows()
    ]


def _media(row: "pd.Series[str]", folder: Path) -> Media | None:
    if not row["media"]:
        return None
    degrees, offset_s = (float(row[column].replace(",", ".") or 0) for column in ("rotate", "audio_offset"))
    sound = Media(path=str(folder / row["audio"]), offset_s=0.0 - offset_s) if row["audio"] else None
    path, tracks = str(folder / row["media"]), tuple(sorted(set(map(int, re.findall(r"[1-9]\d?", row["audio_track"])))))
    if row["audio_track"] == "all" and (found := checks.surveyed(sound or Media(path=path))):
        tracks = tuple(range(1, found.sound_track_count + 1))
    is_trusted = bool(_YES.match(row["trust_boxes"]))
    return Media(path=path, rotation_deg=int(degrees) % 360, sound=sound, sound_tracks=tracks, trusts_boxes=is_trusted)


def _read_utterances(sheet: Sheet, wearers: Mapping[str, str], dropped: Counter[str]) -> dict[str, list[Utterance]]:
    """By clip, in order of time. `wearers` is by clip too."""
    rows = sheet.rows
    sheet.reject_cells("speaker", rows["speaker"] == "", "Give an id, or -1 for an unknown one.")
    rows["start_ms"], rows["end_ms"] = sheet.milliseconds("start"), sheet.milliseconds("end")
    problem = "end ({end}) is not at least 1 ms after start ({start}). Give both in seconds from the start of the clip."
    sheet.reject(rows["end_ms"] <= rows["start_ms"], lambda row: problem.format(**row))
    labels = rows["label"].map(plain_label)
    sheet.reject_cells("label", ~labels.isin(["1", "0", ""]), "Write 1 or 0, or leave it empty for context only.")
    is_wearer = (rows["speaker"].str.lower() == WEARER) & (rows["clip"].map(wearers) == WEARER)
    sheet.reject_cells("speaker", is_wearer & (rows["speaker"] != WEARER), f"Write {WEARER}, as clips.csv does.")
    rows["label"] = labels

    key = ["clip", "start_ms", "end_ms", "speaker"]
    sheet.rows = rows[[*key, "text", "label"]]
    dropped[f"repeated rows in {sheet.path.name}, merged"] += sheet.merge_repeats(key, "utterance")
    utterances = defaultdict(list)
    for clip, start_ms, end_ms, speaker, text, label in sorted(sheet.rows.itertuples(index=False)):
        utterances[clip].append(Utterance(Span(speaker, start_ms, end_ms), text, int(label) if label else None))
    return dict(utterances)


def _take_corrections(sheet: Sheet, dropped: Counter[str]) -> set[str]:
    """Moves the transcripts that were edited since the export into `text`, and returns their clips.

    The others stay out, so that no key changes. Without `transcript_check`, any of them may be a correction.
    """
    text, transcript, check = (sheet.rows[name] for name in ("text", "transcript", "transcript_check"))
    is_edited = (transcript.map(transcript_check) != check).where(check != _ABSENT, (transcript != "") & (text == ""))
    is_corrected = is_edited & (transcript != "")
    problem = "transcript was edited, and text has other words. Put the right words in text, and empty transcript."
    sheet.reject(is_corrected & (text != "") & (text != transcript), lambda _: problem)
    dropped["transcripts kept as text, which takes the place of Whisper's words"] += int(is_corrected.sum())
    dropped["erased transcripts, which Whisper will fill again"] += sum(is_edited & ~is_corrected & (text == ""))
    sheet.rows["text"] = text.mask(is_corrected, transcript)
    return set(sheet.rows["clip"][is_corrected])
