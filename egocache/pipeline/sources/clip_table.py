"""clips.csv: each clip's media, split, group and wearer, and where its annotations are."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec

from egocache.cache_schema.clip import Media
from egocache.pipeline.sources import box_table
from egocache.pipeline.sources.cells import clock_seconds
from egocache.pipeline.sources.checks import refuse_case_twins, surveyed
from egocache.pipeline.sources.spreadsheet import Columns, Sheet
from egocache.support.errors import InputError

_SOUND = ("audio", "audio_offset", "audio_track")
_SELDOM_USED = ("rotate", *_SOUND, "annotations", "tiers", "box_units")
COLUMNS = Columns(
    ("clip",),
    optional={"media": "", "split": "train", "group": "", "wearer": ""} | dict.fromkeys(_SELDOM_USED, ""),
    verbatim=("media", "audio", "annotations"),
    seldom_used=_SELDOM_USED,
)
_SPLIT_SYNONYMS = {"valid": "val", "validation": "val"}


class ClipRow(NamedTuple):
    id: str
    split: str
    group: str
    wearer: str
    media: Media | None
    annotations: list[Path]
    tiers: str
    box_units: str


def read_clips(sheet: Sheet, dropped: Counter[str]) -> list[ClipRow]:
    """In order of id. Paths are taken from the table's folder."""
    rows, folder = sheet.rows, sheet.path.parent
    if rows.empty:
        raise InputError(f"{sheet.path} lists no clips. Add a row for each clip.")
    sheet.reject(rows["clip"] == "", lambda _: "clip is empty. Give the clip an id, or remove the row.")
    for column in COLUMNS.verbatim:
        rows[column] = rows[column].str.replace("\\", "/")
    rows["split"] = rows["split"].str.lower().replace(_SPLIT_SYNONYMS)
    rows["group"] = rows["group"].mask(rows["group"] == "", rows["clip"])
    rows["box_units"] = rows["box_units"].str.lower()
    sheet.reject(
        rows["box_units"].map(box_table.UNITS.fullmatch).isna(),
        lambda row: f"box_units is {row['box_units']!r}. Write pixels, percent, shares, or a size such as 1920x1080.",
    )
    dropped[f"repeated rows in {sheet.path.name}, merged"] += sheet.merge_repeats(["clip"], "clip")
    refuse_case_twins(rows["clip"], "clips", sheet.path)
    refuse_case_twins(rows["group"], "groups", sheet.path)

    clips = []
    for number, row in sheet.rows.sort_values("clip").to_dict("index").items():
        cells = {str(column): str(cell) for column, cell in row.items()}
        media = _media(cells, folder, f"{sheet.path}, row {number}")
        files = [folder / name.strip() for name in cells["annotations"].split(";") if name.strip()]
        ids = cells["clip"], cells["split"], cells["group"], cells["wearer"]
        clips.append(ClipRow(*ids, media, files, cells["tiers"], cells["box_units"]))
    return clips


def _media(cells: dict[str, str], folder: Path, place: str) -> Media | None:
    def value(column: str, pattern: str, fix: str) -> str:
        if not re.fullmatch(f"|{pattern}", cells[column]):
            raise InputError(f"{place}: {column} is {cells[column]!r}. Write {fix}, or leave it empty.")
        return cells[column]

    rotate = value("rotate", r"[+-]?(0|90|180|270|360)([.,]0+)?°?", "the degrees to turn clockwise: 90, 180 or 270")
    tracks = value("audio_track", r"(?i:all)|[1-9]\d?(\.0+|([ ,;+]+[1-9]\d?)*)", "2, 1 2 or all, counting from 1")
    offset = value(
        "audio_offset",
        r"[+\-\u2212]?(\d{1,5}([.,]\d+)?|[.,]\d+|(\d\d?:)?[0-5]?\d:[0-5]\d([.,]\d+)?)",
        "the second of the video at which the sound file starts, such as -1.5",
    )
    if offset and not cells["audio"] and _signed_seconds(offset):
        raise InputError(f"{place}: audio_offset is given, but audio is empty. Name the sound file there.")
    if not cells["media"]:
        if cells["audio"]:
            raise InputError(f"{place}: audio is given, but media is empty. Name a file that is only sound in media.")
        return None
    media = Media(path=str(folder / cells["media"]), rotation_deg=int(re.split("[.,°]", rotate)[0] or 0) % 360)
    sound = Media(path=str(folder / cells["audio"]), offset_s=0.0 - _signed_seconds(offset)) if cells["audio"] else None
    numbers = sorted(set(map(int, re.findall(r"[1-9]\d?", tracks))))
    if tracks and (found := surveyed(sound or media)):
        numbers = numbers or list(range(1, found.sound_track_count + 1))
        if max(numbers, default=0) > found.sound_track_count:
            raise InputError(f"{place}: audio_track is {tracks!r}, but the file has {found.sound_track_count} of them.")
    return msgspec.structs.replace(media, sound=sound, sound_tracks=tuple(numbers))


def _signed_seconds(cell: str) -> float:
    digits = cell.lstrip("+-\N{MINUS SIGN}") or "0"
    seconds = (clock_seconds(digits) or 0.0) if ":" in digits else float(digits.replace(",", "."))
    return -seconds if cell.startswith(("-", "\N{MINUS SIGN}")) else seconds
