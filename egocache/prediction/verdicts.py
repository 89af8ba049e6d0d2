"""What a run says of each utterance, and the three text formats that hold it."""

import html
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path

from egocache.cache_schema.timing import to_ms
from egocache.reporting import refuse_foreign
from egocache.support.digests import digest_file
from egocache.support.errors import InputError
from egocache.support.files import write_atomically, write_csv, write_json


@dataclass(frozen=True)
class Verdict:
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


_COLUMNS = [field.name for field in fields(Verdict)]

SUFFIXES = ".csv", ".json", ".vtt"


def check_replaceable(paths: dict[str, Path]) -> None:
    """The JSON records the other files' digests, which tell ours from a user's subtitles, labels or corrections."""
    refuse_foreign(paths[".json"], b'"generator": "egocache"')
    written = paths[".json"].read_bytes() if paths[".json"].exists() else b""
    for path in paths[".csv"], paths[".vtt"]:
        if path.exists() and not (path.is_file() and digest_file(path).encode() in written):
            raise InputError(
                f"{path} exists, and this command did not write it as it is now. Move it, or choose another --out."
            )


def write_verdicts(paths: dict[str, Path], verdicts: Sequence[Verdict], about: dict[str, object]) -> None:
    """`paths` has a file for each of `SUFFIXES`."""
    rows = [[int(cell) if isinstance(cell, bool) else cell for cell in astuple(verdict)] for verdict in verdicts]
    write_csv(paths[".csv"], _COLUMNS, rows)
    write_atomically(paths[".vtt"], f"WEBVTT{''.join(map(_cue, verdicts))}\n".encode())
    digests = {suffix: digest_file(paths[suffix]) for suffix in (".csv", ".vtt")}
    document = {"generator": "egocache", **about, "digests": digests, "utterances": list(map(asdict, verdicts))}
    write_json(paths[".json"], document)


def _cue(verdict: Verdict) -> str:
    """A blank line or an arrow would end a cue, and a tag would style it."""
    words = " ".join(f"{verdict.summary}{': ' * bool(verdict.text)}{verdict.text}".split())
    return f"\n\n{clock(verdict.start)} --> {clock(verdict.end)}\n{html.escape(words, quote=False)}"


def clock(time_s: float) -> str:
    minutes, ms = divmod(to_ms(time_s), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{ms / 1000:06.3f}"
