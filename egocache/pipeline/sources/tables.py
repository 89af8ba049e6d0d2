"""Any dataset as clips.csv, utterances.csv and, optionally, boxes.csv in one folder.

The result never depends on the order of rows. So equal rows are merged, and rows that contradict each
other are an `InputError` rather than a choice between them.
"""

import re
from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd

from egocache.cache_schema.annotations import Boxes, Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.cache_schema.recipe import Facet
from egocache.cache_schema.timing import LONGEST_CLIP_S, to_ms
from egocache.pipeline.sources.base import WEARER, Reading, SourceClip
from egocache.pipeline.sources.spreadsheet import Columns, Sheet, read_sheet
from egocache.pipeline.sources.videos import VIDEO_SUFFIXES
from egocache.support.errors import InputError
from egocache.support.terminal import log

XYWH = ["x", "y", "width", "height"]
CLIP_COLUMNS = Columns(
    ("clip",), optional={"media": "", "split": "train", "group": "", "wearer": ""}, verbatim=("media",)
)
UTTERANCE_COLUMNS = Columns(
    ("clip", "speaker", "start", "end"), optional={"text": "", "label": ""}, numeric=("start", "end")
)
BOX_COLUMNS = Columns(("clip", "person", "time", *XYWH), optional={"kind": "face"}, numeric=("time", *XYWH))

MAIN_FILES = ("clips.csv", "utterances.csv")
SPLIT_SYNONYMS = {"valid": "val", "validation": "val"}
MOST_PIXELS = 100_000
# What "Save as" or a second download makes of the optional tables, such as utterances.xlsx or boxes (1).csv.
LOOKALIKES = {"utterances.csv": "utterances?", "boxes.csv": "box(es)?"}
LOOKALIKE_ENDING = r"([^a-z].*)?\.(csv|tsv|xlsx?|ods|numbers)"


def recognises(path: Path) -> bool:
    """One of the main files is enough, so that `read` can name the other."""
    is_candidate = path.is_dir() or (path.is_file() and path.suffix.lower() == ".csv")
    return is_candidate and not _csv_files(_folder(path)).keys().isdisjoint(MAIN_FILES)


def read(path: Path) -> Reading:
    """The tables in a folder, given the folder or one of them."""
    folder = _folder(path)
    files = _csv_files(folder)
    if "clips.csv" not in files:
        raise InputError(f"{folder / 'clips.csv'} is absent. Tables need {' and '.join(MAIN_FILES)}.")
    if path.is_file() and path.name.lower() not in (*MAIN_FILES, "boxes.csv"):
        raise InputError(f"{path} would not be read. Name it clips.csv, utterances.csv or boxes.csv.")
    _check_lookalikes(folder, files)

    dropped: Counter[str] = Counter()
    clips = _clips(files["clips.csv"], dropped)
    wearers = dict(zip(clips["clip"], clips["wearer"], strict=True))
    if "utterances.csv" not in files and not clips["media"].any():
        raise InputError(f"{folder / 'utterances.csv'} is absent. Add it, or give the clips media to find speech in.")
    utterances = _utterances(files["utterances.csv"], wearers, dropped) if "utterances.csv" in files else {}
    boxes = _boxes(files["boxes.csv"], list(wearers), dropped) if "boxes.csv" in files else {}
    no_boxes = Boxes.of()
    # Where faces are given at all, an annotated clip without any is one in which none can be seen.
    gives_faces = "boxes.csv" in files and {kind for _, kind in boxes} != {"body"}

    def left_open(clip: str) -> tuple[Facet, ...]:
        if clip in utterances:
            return () if gives_faces else ("faces",)
        return ("spans",) if (clip, "face") in boxes else ("faces", "spans")

    source_clips = [
        SourceClip(
            id=row["clip"],
            split=row["split"],
            group=row["group"],
            wearer=row["wearer"] or (WEARER if "spans" in detectable else ""),
            media=Media(path=str(folder / row["media"])) if row["media"] else None,
            utterances=utterances.get(row["clip"], []),
            faces=boxes.get((row["clip"], "face"), no_boxes),
            bodies=boxes.get((row["clip"], "body"), no_boxes),
            detectable=detectable,
        )
        for row in clips.sort_values("clip").to_dict("records")
        for detectable in [left_open(row["clip"]) if row["media"] else ()]
    ]
    listed = {Path(clip.media.path).resolve() for clip in source_clips if clip.media}
    beside = {file.resolve() for file in folder.glob("[!.]*") if file.suffix.lower() in VIDEO_SUFFIXES}
    dropped["videos beside clips.csv that it does not list"] += len(beside - listed)
    return Reading(folder, source_clips, +dropped)  # "+" removes the reasons whose count is 0


def _folder(path: Path) -> Path:
    return (path.parent if path.is_file() else path).resolve()


def _csv_files(folder: Path) -> dict[str, Path]:
    """By lower-case name: a Boxes.csv that works on Windows must not be overlooked on Linux."""
    return {file.name.lower(): file for file in sorted(folder.glob("*.[cC][sS][vV]"))}


def _check_lookalikes(folder: Path, files: dict[str, Path]) -> None:
    """Annotations under another name must not give way to detection, or to an older file, unnoticed."""
    for name, stem in LOOKALIKES.items():
        for other in sorted(folder.iterdir()):
            if other.name.lower() == name or not re.fullmatch(stem + LOOKALIKE_ENDING, other.name.lower()):
                continue
            if name not in files:
                raise InputError(f"{other} would not be read. Save it as {name} (CSV UTF-8), or move it away.")
            if other.lstat().st_mtime > files[name].lstat().st_mtime:
                log.warning("%s is newer than %s, and is not read. Save it under that name to use it.", other, name)


def _clips(path: Path, dropped: Counter[str]) -> pd.DataFrame:
    sheet = read_sheet(path, CLIP_COLUMNS, dropped)
    rows = sheet.rows
    if rows.empty:
        raise InputError(f"{path} lists no clips. Add a row for each clip.")
    sheet.reject(rows["clip"] == "", lambda _: "clip is empty. Give the clip an id, or remove the row.")
    rows["media"] = rows["media"].str.replace("\\", "/")
    rows["split"] = rows["split"].str.lower().replace(SPLIT_SYNONYMS)
    rows["group"] = rows["group"].mask(rows["group"] == "", rows["clip"])
    dropped["repeated rows in clips.csv, merged"] += sheet.merge_repeats(["clip"], "clip")
    return sheet.rows


def _utterances(path: Path, wearers: dict[str, str], dropped: Counter[str]) -> dict[str, list[Utterance]]:
    sheet = read_sheet(path, UTTERANCE_COLUMNS, dropped)
    rows = sheet.rows
    _check_clips(sheet, list(wearers))
    sheet.reject(rows["speaker"] == "", lambda _: "speaker is empty. Give an id, or -1 for an unknown one.")
    rows["start_ms"], rows["end_ms"] = _milliseconds(sheet, "start"), _milliseconds(sheet, "end")
    sheet.reject(
        rows["end_ms"] <= rows["start_ms"],
        lambda row: (
            f"end ({row['end']}) is not at least 1 ms after start ({row['start']}). "
            "Give both in seconds from the start of the clip."
        ),
    )

    labels = rows["label"].map(_plain_label)
    sheet.reject(
        ~labels.isin(["1", "0", ""]),
        lambda row: f"label is {row['label']!r}. Write 1 or 0, or leave it empty for context only.",
    )
    is_wearers = rows["speaker"] == rows["clip"].map(wearers)
    sheet.reject(  # spreadsheets capitalise what is typed
        (rows["speaker"].str.lower() == WEARER) & (rows["clip"].map(wearers) == WEARER) & ~is_wearers,
        lambda row: f"speaker is {row['speaker']!r}. Write {WEARER}, as clips.csv does.",
    )
    dropped["labels on the wearer's own speech, ignored"] += int((is_wearers & (labels != "")).sum())
    rows["label"] = labels.mask(is_wearers, "")

    key = ["clip", "start_ms", "end_ms", "speaker"]
    sheet.rows = rows[[*key, "text", "label"]]
    dropped["repeated rows in utterances.csv, merged"] += sheet.merge_repeats(key, "utterance")
    utterances = defaultdict(list)
    for clip, start_ms, end_ms, speaker, text, label in sorted(sheet.rows.itertuples(index=False)):
        utterances[clip].append(Utterance(Span(speaker, start_ms, end_ms), text, int(label) if label else None))
    return utterances


def _plain_label(cell: str) -> str:
    """Spreadsheets turn 1 into 1.0, 1,00 or TRUE."""
    return {"true": "1", "false": "0"}.get(cell.lower()) or re.sub(r"(?<=\d)[.,]0+$", "", cell)


def _boxes(path: Path, clips: list[str], dropped: Counter[str]) -> dict[tuple[str, str], Boxes]:
    """By clip and kind."""
    sheet = read_sheet(path, BOX_COLUMNS, dropped)
    rows = sheet.rows
    _check_clips(sheet, clips)
    sheet.reject(rows["person"] == "", lambda _: "person is empty. Give the person's speaker id.")
    kinds = rows["kind"].map({cell: cell.lower() or "face" for cell in rows["kind"].unique()})
    sheet.reject(~kinds.isin(["face", "body"]), lambda row: f"kind is {row['kind']!r}. Write face or body.")
    sheet.reject(
        (rows[XYWH].abs() > MOST_PIXELS).any(axis="columns"),
        lambda _: f"the box has a value beyond {MOST_PIXELS}. Give x, y, width and height in pixels.",
    )
    rows["kind"], rows["time"] = kinds, _milliseconds(sheet, "time") / 1000

    is_sized = (rows["width"] > 0) & (rows["height"] > 0)
    dropped["boxes with no width or height"] += int((~is_sized).sum())
    sheet.rows = rows = rows[is_sized]
    key = ["clip", "kind", "person", "time"]
    dropped["repeated rows in boxes.csv, merged"] += sheet.merge_repeats(key, "person's box at one time")
    return {
        (str(clip), str(kind)): Boxes.of(group["person"], group["time"], group[XYWH])
        for (clip, kind), group in sheet.rows.groupby(["clip", "kind"])
    }


def _check_clips(sheet: Sheet, clips: list[str]) -> None:
    sheet.reject(
        ~sheet.rows["clip"].isin(clips),
        lambda row: (
            f"clip {row['clip']!r} is not in clips.csv. Add it there, or spell it the same in both files "
            "(case and leading zeros count)."
        ),
    )


def _milliseconds(sheet: Sheet, column: str) -> "pd.Series[int]":
    times_s = sheet.rows[column]
    sheet.reject(times_s < 0, lambda row: f"{column} is negative ({row[column]}). Count from the start of the clip.")
    sheet.reject(
        times_s > LONGEST_CLIP_S,
        lambda row: (
            f"{column} is {row[column]}, which is over {LONGEST_CLIP_S // 3600} hours and probably in "
            "milliseconds. Give times in seconds."
        ),
    )
    return times_s.map(to_ms)
