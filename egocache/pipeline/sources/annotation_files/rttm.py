"""RTTM, in which diarisation tools say who spoke when."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, Utterance
from egocache.cache_schema.timing import to_ms
from egocache.pipeline.sources.annotation_files.text import read_text
from egocache.support.errors import InputError
from egocache.support.terminal import some

_SECONDS = r"-?\d{1,9}(?:[.,]\d*)?(?:e-\d+)?"
# The fields are type, file, channel, start, duration, two unused ones, speaker, and up to two more unused ones.
# Tools do not escape spaces in the file's or the speaker's name.
_TURN = re.compile(
    rf"SPEAKER (?P<file>.+?) \S+ (?P<start>{_SECONDS}) (?P<duration>{_SECONDS}) [^\d\s]\S* \S+ "
    r"(?P<speaker>.+?)(?: (?:<NA>|[01]|\d*\.\d+) <NA>| <NA>| [01]\.\d+)?",
    re.IGNORECASE,
)
_OTHER_RECORD = re.compile(r"[;#]|(SPKR-INFO|SEGMENT|LEXEME|NON-LEX|NON-SPEECH|NOSCORE|FILLER|EDIT|SU|IP|CB) ", re.I)


def read_turns(path: Path, names: Collection[str]) -> list[Utterance]:
    """The file's turns. If it covers several recordings, those of the one that has any of these names."""
    by_file = defaultdict(list)
    for number, spaced in enumerate(read_text(path).split("\n"), 1):
        line = " ".join(spaced.split())
        if turn := _TURN.fullmatch(line):
            start_s, duration_s = (float(turn[field].replace(",", ".")) for field in ("start", "duration"))
            speaker = UNKNOWN_SPEAKER if turn["speaker"].upper() == "<NA>" else turn["speaker"]
            by_file[turn["file"]].append(Utterance(Span(speaker, to_ms(start_s), to_ms(start_s + duration_s))))
        elif line and not _OTHER_RECORD.match(line):
            raise InputError(
                f"{path}, line {number}: this is not a turn. Write it as: SPEAKER file 1 start duration <NA> <NA> "
                "speaker <NA> <NA>, with times in seconds."
            )
    own = [file for file in by_file if file.casefold() in map(str.casefold, names) or len(by_file) == 1]
    if by_file and not own:
        raise InputError(
            f"{path} has turns for {some(list(by_file))}, but none for {' or '.join(sorted(names))}. "
            "Give the clip the id that the file uses."
        )
    return [utterance for file in own for utterance in by_file[file]]
