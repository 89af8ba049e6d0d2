"""What a run says of each utterance, and the three text formats that hold it."""

import html
import os
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path

from egocache.cache_schema.timing import to_ms
from egocache.support.files import csv_bytes, json_bytes
from egocache.support.outputs import Output

_SUFFIXES = ".csv", ".json", ".vtt"


@dataclass(frozen=True)
class Verdict:
    """One row of the results."""

    start: float  # seconds
    end: float
    speaker: str
    by_wearer: bool
    to_wearer: bool | None  # None for the wearer's own speech, as is `score`
    score: float | None  # the probability of talking to the wearer
    face_share: float | None  # of the utterance's frames, those in which the speaker's face is in view
    text: str

    @property
    def summary(self) -> str:
        if self.score is None:
            return "The wearer"
        return f"{self.speaker}, {'to' if self.to_wearer else 'not to'} the wearer ({self.score:.2f})"


class VerdictFiles:
    """One video's table, JSON and subtitles. Make it before any work, as that refuses files which are in the way."""

    def __init__(self, out: str, name: str, video: str) -> None:
        """`out` is a folder or the files' name. `video` says which one, so that a namesake cannot replace these."""
        stem = out or "."
        if Path(stem).expanduser().is_dir() or stem.endswith(os.sep):
            stem = f"{stem}{os.sep}{name}"
        elif stem.lower().endswith(_SUFFIXES):
            stem = stem.rpartition(".")[0]
        self._outputs = [Output(stem + suffix, f"predictions for {video}") for suffix in _SUFFIXES]

    def write(self, verdicts: Sequence[Verdict], about: dict[str, object]) -> list[Path]:
        table, document, subtitles = self._outputs
        rows = [[int(cell) if isinstance(cell, bool) else cell for cell in astuple(verdict)] for verdict in verdicts]
        table.write(csv_bytes([field.name for field in fields(Verdict)], rows))
        document.write(json_bytes({"generator": "egocache", **about, "utterances": list(map(asdict, verdicts))}))
        subtitles.write(f"WEBVTT{''.join(map(_cue, verdicts))}\n".encode())
        return [output.path for output in self._outputs]


def _cue(verdict: Verdict) -> str:
    """One subtitle, on one line and escaped: a blank line or an arrow would end it, and a tag would style it."""
    words = " ".join((f"{verdict.summary}: {verdict.text}" if verdict.text else verdict.summary).split())
    return f"\n\n{clock(verdict.start)} --> {clock(verdict.end)}\n{html.escape(words, quote=False)}"


def clock(time_s: float) -> str:
    minutes, ms = divmod(to_ms(time_s), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{ms / 1000:06.3f}"
