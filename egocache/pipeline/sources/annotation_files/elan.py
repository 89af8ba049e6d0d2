"""ELAN's documents (.eaf), and what it exports as tab-delimited text."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, product
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from egocache.cache_schema.timing import to_ms
from egocache.pipeline.sources.annotation_files.text_formats import read_text
from egocache.pipeline.sources.annotation_files.tiers import Interval, Tier
from egocache.pipeline.sources.spreadsheet import clock_seconds, transcript_check
from egocache.support.errors import InputError

# The property in which `export` lists the annotations that show Whisper's words, as START_MS:CHECK.
TRANSCRIPT_PROPERTY = "egocache-transcripts"

# ELAN writes times as hh:mm:ss.ms, ss.msec and msec, in any of these forms at once.
_TIME = re.compile(r"(\d{1,9}|(\d{1,4}:)?[0-5]?\d:[0-5]?\d)([.,]\d+)?")
_TIME_HEADER = re.compile(r"(begin time|end time|duration)( - .*)?", re.IGNORECASE)
EXPORTED_ROW = re.compile(rb"(?im)begin time.*end time|^[^\t\n]*[^\d\s][^\t\n]*(\t[^\t\n]*)?(\t\"?\d[\d:.,]*\"?){2}")


def read_document(path: Path, recording: str) -> list[Tier]:
    """The tiers, on the clock of the recording with this file name."""
    try:  # Not with pympi's parser, which fails on documents that lack optional attributes.
        return _tiers_of(ElementTree.parse(path).getroot(), recording)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not a whole ELAN document ({error}). Open it in ELAN and save it.") from None


def _tiers_of(document: ElementTree.Element, recording: str) -> list[Tier]:
    if document.tag != "ANNOTATION_DOCUMENT":
        raise ValueError(f"it begins with <{document.tag}>")
    # Where media were synchronised, ELAN counts time from an origin within each file.
    linked = list(document.iter("MEDIA_DESCRIPTOR"))
    own = [link for link in linked if re.split(r"[/\\]", unquote(link.get("MEDIA_URL", "")))[-1] == recording]
    origin_ms = int((own or linked)[0].get("TIME_ORIGIN", 0)) if linked else 0
    # Only the subdivisions of an annotation may have no time. As utterances, they are refused for being negative.
    times_ms = {
        slot.attrib["TIME_SLOT_ID"]: origin_ms + int(slot.attrib["TIME_VALUE"]) if "TIME_VALUE" in slot.attrib else -1
        for slot in document.iter("TIME_SLOT")
    }
    annotations = {element.attrib["ANNOTATION_ID"]: element for element in document.iterfind("TIER/ANNOTATION/*")}
    transcripts = set(document.findtext(f"HEADER/PROPERTY[@NAME='{TRANSCRIPT_PROPERTY}']", "").split())

    def interval(annotation: ElementTree.Element) -> Interval:
        aligned = annotation
        for _ in document.iterfind("TIER"):  # each step leads to a parent tier, so a loop of references ends
            if "ANNOTATION_REF" not in aligned.attrib:
                break
            aligned = annotations[aligned.attrib["ANNOTATION_REF"]]
        start_ms, end_ms = times_ms[aligned.attrib["TIME_SLOT_REF1"]], times_ms[aligned.attrib["TIME_SLOT_REF2"]]
        value = _tidy(annotation.findtext("ANNOTATION_VALUE", ""))
        is_whispers = aligned is annotation and f"{start_ms}:{transcript_check(value)}" in transcripts
        return Interval(start_ms, end_ms, "" if is_whispers else value)

    tiers = []
    for tier in document.iterfind("TIER"):
        name, *rest = (_tidy(tier.get(a, "")) for a in ("TIER_ID", "PARTICIPANT", "LINGUISTIC_TYPE_REF", "PARENT_REF"))
        tiers.append(Tier(name, list(map(interval, tier.iterfind("ANNOTATION/*"))), *rest))
    return tiers


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def read_export(path: Path) -> list[Tier]:
    """The tiers of an export with a row for each annotation, or with a column for each tier."""
    text = read_text(path)
    # Not the csv module: ELAN may leave text unquoted that begins with a quotation mark.
    mark = "\t" if "\t" in text else ";" if re.search(r'\d"?;"?\d', text) else ","
    one_cell = re.compile(f' *(?:"((?:[^"]|"")*)"|([^{mark}]*)) *{mark}')
    lines = [
        [(quoted.replace('""', '"') or plain).strip() for quoted, plain in one_cell.findall(line + mark)]
        for line in text.split("\n")
    ]
    header = next((cells for cells in lines if any(map(_TIME_HEADER.fullmatch, cells))), [])
    first = next((row for row, cells in enumerate(lines) if any(map(_TIME.fullmatch, cells[1:]))), len(lines))
    rows = [cells for cells in lines[first:] if any(cells) and cells != header]
    width = max(map(len, [header, *rows]))
    columns = list(zip(*(cells + [""] * (width - len(cells)) for cells in rows), strict=True))
    if any(len({cell for cell in column if cell.endswith(".eaf")}) > 1 for column in columns):
        raise InputError(f"{path} holds the annotations of several documents. Use their .eaf files instead.")
    is_by_tier = bool(header) and bool(_TIME_HEADER.fullmatch(header[0]))
    tiers = _tiers_in_columns(header, columns) if is_by_tier else _tiers_in_rows(columns)
    if tiers is None:
        fix = "Export it with begin and end times as hh:mm:ss.ms, ss.msec or msec, or use the .eaf file."
        raise InputError(f"{path} is not ELAN's tab-delimited text with two times in every row. {fix}")
    return tiers


def _times_ms(column: Sequence[str], are_seconds: bool) -> list[int]:
    scale = 1 if are_seconds else 1000
    return [to_ms(clock_seconds(c) or 0 if ":" in c else float(c.replace(",", ".")) / scale) for c in column]


def _tiers_in_columns(header: list[str], columns: Sequence[Sequence[str]]) -> list[Tier] | None:
    named = dict(zip(header, columns, strict=False))
    timed = [name for name, column in named.items() if all(map(_TIME.fullmatch, column))]
    begin, end = (next((n for n in timed if n.lower().startswith(edge)), "") for edge in ("begin time", "end time"))
    if not (begin and end):
        return None
    edges = [_times_ms(named[name], are_seconds=not name.lower().endswith("- msec")) for name in (begin, end)]
    names = [n for n in named if not _TIME_HEADER.fullmatch(n) and n.lower() not in ("", "file", "file path")]
    return [Tier(name, [Interval(*row) for row in zip(*edges, named[name], strict=True) if row[2]]) for name in names]


def _tiers_in_rows(columns: Sequence[Sequence[str]]) -> list[Tier] | None:
    """The columns have no names: tier, perhaps participant, begin, end, perhaps duration, and value.

    Participants and values may be numbers too, so the layout is the first one whose times agree in every row.
    """
    for quantities, forms, first in product((3, 2), (3, 2, 1), (2, 1)):
        stop = first + quantities * forms
        if stop > len(columns) or not all(map(_TIME.fullmatch, chain(*columns[first:stop]))):
            continue
        by_form = [columns[first + form : stop : forms] for form in range(forms)]
        times = [[_times_ms(c, are_seconds=not all(map(str.isdigit, chain(*own)))) for c in own] for own in by_form]
        is_consistent = all(a < b and rest in ([], [b - a]) for a, b, *rest in zip(*times[0], strict=True))
        if is_consistent and all(own == times[0] for own in times):
            tiers: dict[str, Tier] = {}
            values = columns[stop] if stop < len(columns) else [""] * len(columns[0])
            for row, name in enumerate(columns[0]):
                tier = tiers.setdefault(name, Tier(name, [], participant=columns[1][row] if first == 2 else ""))
                tier.intervals.append(Interval(times[0][0][row], times[0][1][row], values[row]))
            return list(tiers.values())
    return None
