"""Any dataset as a folder of tables: clips.csv, and utterances.csv or annotation files, and perhaps boxes.csv.

The result never depends on the order of rows. So equal rows are merged, and rows that contradict each
other are an `InputError` rather than a choice between them.
"""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from egocache.cache_schema.annotations import Boxes, Facet
from egocache.cache_schema.leaks import folded
from egocache.pipeline.sources import annotation_files, box_table, checks, folders
from egocache.pipeline.sources.base import WEARER, Reading, SourceClip
from egocache.pipeline.sources.spreadsheet import WORKBOOK_SUFFIXES, Sheet, open_workbook, read_sheet
from egocache.pipeline.sources.table_columns import CLIP_COLUMNS, UTTERANCE_COLUMNS, read_clips, read_utterances
from egocache.support.errors import InputError
from egocache.support.terminal import log, progress

TABLES = {"clips": CLIP_COLUMNS, "utterances": UTTERANCE_COLUMNS, "boxes": box_table.COLUMNS}
TABLE_SUFFIXES = (".csv", *WORKBOOK_SUFFIXES)

# What "Save as" or a second download makes of a table, such as utterances.numbers or boxes (1).csv.
_LOOKALIKES = {"clips": "clips", "utterances": "utterances?", "boxes": "box(es)?"}
_LOOKALIKE_ENDING = r"([^a-z].*)?\.(csv|tsv|xlsx?|ods|numbers)"


def recognises(path: Path) -> bool:
    """One of the main tables is enough, so that `read` can name the other."""
    is_candidate = path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES + annotation_files.SUFFIXES
    return is_candidate and any(_copies(_folder(path), name) for name in ("clips", "utterances"))


def read(path: Path) -> Reading:
    """The dataset in a folder, given the folder or one of its files."""
    folder, dropped = _folder(path), Counter[str]()
    files = _table_files(folder)
    sheet = read_sheet(files["clips"], CLIP_COLUMNS, dropped, "clips")
    clips = read_clips(sheet, dropped)
    cells = sheet.rows.set_index("clip").to_dict()  # by column and clip

    utterances, boxes = {}, {}
    if "utterances" in files:
        utterances = read_utterances(_sheet(files, "utterances", clips, dropped), cells["wearer"], dropped)
    elif not any(clip.media or cells["annotations"][clip.id] for clip in clips):
        raise InputError(f"{folder / 'utterances.csv'} is absent. Add it, or give the clips media to find speech in.")
    if "boxes" in files:
        media = {clip.id: clip.media for clip in clips}
        boxes = box_table.read_boxes(_sheet(files, "boxes", clips, dropped), media, cells["box_units"], dropped)
    # Where faces are given at all, an annotated clip without any is one in which none can be seen.
    gives_faces = "boxes" in files and {kind for _, kind in boxes} != {"body"}

    sidecars, sources, used = annotation_files.Sidecars(), [], list(files.values())
    depends_on = [folder / (n + end) for n in TABLES for end in TABLE_SUFFIXES]
    with progress("Checking annotations", len(clips), "clips") as advance:
        for clip in clips:
            recording = Path(clip.media.path if clip.media else "")
            own_files = [folder / name.strip() for name in cells["annotations"][clip.id].split(";") if name.strip()]
            if own_files and clip.id in utterances:
                raise InputError(
                    f"Clip {clip.id!r} has utterances in both {files['utterances']} and {own_files[0]}. "
                    "Remove its rows, or empty its `annotations` cell."
                )
            if clip.media and not own_files and clip.id not in utterances:
                own_files = sidecars.of(recording)
                depends_on += sidecars.patterns(recording)
            if own_files:
                clip = annotation_files.annotated(clip, own_files, recording, cells["tiers"][clip.id], dropped)
            elif clip.id in utterances:
                clip = checks.with_speech(clip, utterances[clip.id], files["utterances"], dropped)
            sources.append(_with_boxes(clip, boxes, gives_faces))
            depends_on += own_files
            used += own_files
            advance(1)
    checks.check_people(sources, folder)

    if path.is_file() and path.resolve() not in {file.resolve() for file in used}:
        raise InputError(
            f"{path} would not be read. Name it clips.csv, utterances.csv or boxes.csv if it is one of those tables, "
            f"or else name it in the `annotations` column of {files['clips']}."
        )
    used += [Path(media.path) for clip in clips if clip.media for media in (clip.media, clip.media.sound) if media]
    left_out = folders.left_out(
        folders.files_below(folder),
        used,
        videos="videos beside clips.csv that it does not list",
        sounds="sound files that clips.csv does not list (its `audio` column pairs one with a video)",
    )
    return Reading(folder, sources, +dropped, depends_on=[*depends_on], left_out=left_out)


def _with_boxes(clip: SourceClip, boxes: dict[tuple[str, str], Boxes], gives_faces: bool) -> SourceClip:
    """What is not given of a clip with media is left to detection."""
    detectable: tuple[Facet, ...] = ()
    if clip.media and not ((clip.id, "face") in boxes or (clip.utterances and gives_faces)):
        detectable += ("faces",)
    if clip.media and not clip.utterances:
        detectable += ("spans",)
    wearer = clip.wearer or (WEARER if "spans" in detectable else "")
    faces, bodies = boxes.get((clip.id, "face"), clip.faces), boxes.get((clip.id, "body"), clip.bodies)
    return replace(clip, wearer=wearer, faces=faces, bodies=bodies, detectable=detectable)


def _folder(path: Path) -> Path:
    return (path if path.is_dir() else path.parent).resolve()


def _copies(folder: Path, table: str) -> list[Path]:
    """The table's files, the CSV first. Case is ignored: a Boxes.csv that works on Windows must work on Linux."""
    names = [table + suffix for suffix in TABLE_SUFFIXES]
    return sorted((f for f in sorted(folder.iterdir()) if f.name.lower() in names), key=lambda f: f.suffix.lower())


def _table_files(folder: Path) -> dict[str, Path]:
    """The file to read for each table that there is. Newer annotations must never give way to older ones unnoticed."""
    files: dict[str, Path] = {}
    for table, columns in TABLES.items():
        if copies := _copies(folder, table):
            files[table] = copies[0]
        elif table == "clips":
            raise InputError(f"{folder / 'clips.csv'} is absent. Tables need clips.csv and utterances.csv.")
        elif files["clips"].suffix.lower() != ".csv" and table in map(
            folded, open_workbook(files["clips"]).sheet_names
        ):
            files[table] = files["clips"]
        for other in copies[1:]:
            if _is_newer(other, copies[0]):
                first, second = (read_sheet(f, columns, Counter(), table).rows for f in (copies[0], other))
                if not first.reset_index(drop=True).equals(second.reset_index(drop=True)):
                    raise InputError(f"{other} is newer than {copies[0].name}, and differs from it. Keep only one.")
        for other in sorted(folder.iterdir()):
            if other in copies or not re.fullmatch(_LOOKALIKES[table] + _LOOKALIKE_ENDING, other.name.lower()):
                continue
            if table not in files:
                raise InputError(f"{other} would not be read. Save it as {table}.csv or {table}.xlsx, or move it away.")
            if _is_newer(other, files[table]):
                log.warning("%s is newer than %s, and is not read. Rename it to use it.", other, files[table].name)
    return files


def _is_newer(path: Path, other: Path) -> bool:
    return path.lstat().st_mtime >= other.lstat().st_mtime


def _sheet(files: dict[str, Path], table: str, clips: list[SourceClip], dropped: Counter[str]) -> Sheet:
    """A table whose rows each belong to one of the clips."""
    sheet = read_sheet(files[table], TABLES[table], dropped, table)
    sheet.reject(
        ~sheet.rows["clip"].isin([clip.id for clip in clips]),
        lambda row: (
            f"clip {row['clip']!r} is not in {files['clips'].name}. Add it there, or spell it the same in both "
            "(case and leading zeros count)."
        ),
    )
    return sheet
