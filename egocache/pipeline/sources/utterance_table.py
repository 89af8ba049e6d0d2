"""utterances.csv: who spoke when, what they said, and whether to the wearer."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import pandas as pd

from egocache.cache_schema.annotations import Span, Utterance
from egocache.pipeline.sources.base import WEARER
from egocache.pipeline.sources.cells import plain_label, transcript_check
from egocache.pipeline.sources.spreadsheet import Columns, Sheet

_ABSENT = "absent"  # no check looks like this
COLUMNS = Columns(
    ("clip", "speaker", "start", "end"),
    optional={"text": "", "label": "", "transcript": "", "transcript_check": _ABSENT},
    numeric=("start", "end"),
    times=("start", "end"),
    seldom_used=("transcript", "transcript_check"),
)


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
    sheet.reject(
        ~labels.isin(["1", "0", ""]),
        lambda row: f"label is {row['label']!r}. Write 1 or 0, or leave it empty for context only.",
    )
    is_miswritten = (rows["speaker"].str.lower() == WEARER) & (rows["speaker"] != WEARER)
    sheet.reject(
        is_miswritten & (rows["clip"].map(wearers) == WEARER),
        lambda row: f"speaker is {row['speaker']!r}. Write {WEARER}, as clips.csv does.",
    )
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
