"""Subtitles (SRT and WebVTT), which give words and times, and sometimes speakers."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import webvtt

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, Utterance
from egocache.pipeline.sources.annotation_files.text import read_text
from egocache.support.errors import InputError

# "[SPEAKER_00]: words" or "Ana Lopez: words", as transcription services and meeting programs write them.
_NAME_FIRST = re.compile(r"(?:- ?)?(?:\[(?P<bracketed>[^\]]+)\]|(?P<bare>\w[\w.'-]*(?: [\w.'()-]+){0,3})):\s+")
_TIMES = re.compile(r"\d:\d\d\S* *[-\u2013\u2014]* *(&gt;|>|\u2192) *\d+:\d\d")
_PREDICTION = re.compile(rb"-->.*\s+(The wearer\s*(:|$)|.* to the wearer \(\d\.\d+\))", re.MULTILINE)
_CAMERA_DATA = re.compile(rb"(Frame|Srt)Cnt ?:|\[iso ?:|GPS ?\(")


def shows_data(path: Path) -> bool:
    """Whether the subtitles show `predict`'s scores or a camera's readings, and not speech."""
    with path.open("rb") as file:
        top = file.read(4096)
    return bool(_PREDICTION.search(top) or _CAMERA_DATA.search(top))


def read_cues(path: Path) -> list[Utterance]:
    """An utterance for each voice of each cue."""
    if not (text := read_text(path).lstrip()):
        return []
    try:
        document = webvtt.from_string(text, format="vtt" if text.startswith("WEBVTT") else "srt")
    except webvtt.errors.WebVTTError as error:
        raise InputError(f"{path} is neither SRT nor WebVTT ({error}). Save it again as subtitles.") from None
    # The library skips a cue whose times are malformed, or takes it for the words of the one before.
    cues, skipped = document.captions, [line for issue in document.parse_issues for line in issue.lines]
    if faulty := skipped or [line for cue in cues for line in cue.lines if _TIMES.search(line)]:
        raise InputError(
            f"{path}: {' '.join(faulty[:2])[:80]!r} is not a cue. Begin each with times such as "
            "00:00:01.500 --> 00:00:02.750, after an empty line."
        )
    # A colon can occur in any sentence, so it marks a name only where most cues begin that way.
    begins_with_names = 2 * sum(bool(_NAME_FIRST.match(cue.text)) for cue in cues if not cue.voices) > len(cues)
    utterances = []
    for cue in cues:
        speaker, words = UNKNOWN_SPEAKER, defaultdict[str, list[str]](list)
        for piece in re.split(r"\n|(?=<v[ .])", cue.raw_text):
            part = webvtt.Caption(text=[piece])
            speaker, line = part.voice or speaker, part.text
            if begins_with_names and (name := _NAME_FIRST.match(line)):
                speaker, line = name["bracketed"] or name["bare"], line[name.end() :]
            words[speaker] += line.split()
        times_ms = cue.start_in_milliseconds, cue.end_in_milliseconds
        utterances += [Utterance(Span(name, *times_ms), " ".join(said)) for name, said in words.items() if said]
    return utterances


def with_words(turns: Sequence[Utterance], cues: Sequence[Utterance], dropped: Counter[str]) -> list[Utterance]:
    """The turns, each with the words of the cues that overlap it more than any other."""
    starts_ms, ends_ms = np.array([turn.span[1:] for turn in turns]).T
    speakers = np.array([turn.span.speaker for turn in turns])
    words = defaultdict(list)
    for span, text, _ in sorted(cues, key=lambda cue: cue.span.start_ms):
        overlaps_ms = np.minimum(ends_ms, span.end_ms) - np.maximum(starts_ms, span.start_ms)
        if (overlaps_ms[speakers == span.speaker] > 0).any():
            overlaps_ms[speakers != span.speaker] = 0
        if overlaps_ms.max() > 0:
            words[int(overlaps_ms.argmax())].append(text)
        else:
            dropped["subtitles at times when nobody speaks"] += 1
    return [turn._replace(text=" ".join(words[index])) for index, turn in enumerate(turns)]
