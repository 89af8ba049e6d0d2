"""Praat's TextGrid files, RTTM from diarisation tools, and subtitles (SRT and WebVTT)."""

import codecs
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import webvtt
from praatio.utilities.errors import PraatioException
from praatio.utilities.textgrid_io import parseTextgridStr

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, Utterance
from egocache.cache_schema.timing import to_ms
from egocache.pipeline.sources.annotation_files.tiers import Interval, Tier
from egocache.support.errors import InputError
from egocache.support.terminal import some

# A Praat tier has no gaps, so pauses are intervals too: empty, or with the marks of Praat and of aligners.
_PAUSES = {"", "silent", "sil", "sp", "<sil>", "<p:>", "#"}
# The number of tiers, and each tier's number of intervals, which follows its name, start and end.
_STATED_COUNT = re.compile(r'(?:<exists>|"(?:Interval|Text)Tier"(?:.*\n\s*+){4})\D*(\d{1,9})')

_SECONDS = r"-?\d{1,9}(?:[.,]\d*)?(?:e-\d+)?"
# RTTM's fields are type, file, channel, start, duration, two unused ones, speaker, and up to two more unused ones.
# Tools do not escape spaces in the file's or the speaker's name.
_TURN = re.compile(
    rf"SPEAKER (?P<file>.+?) \S+ (?P<start>{_SECONDS}) (?P<duration>{_SECONDS}) [^\d\s]\S* \S+ "
    r"(?P<speaker>.+?)(?: (?:<NA>|[01]|\d*\.\d+) <NA>| <NA>| [01]\.\d+)?",
    re.IGNORECASE,
)
_OTHER_RECORD = re.compile(r"[;#]|(SPKR-INFO|SEGMENT|LEXEME|NON-LEX|NON-SPEECH|NOSCORE|FILLER|EDIT|SU|IP|CB) ", re.I)

# "[SPEAKER_00]: words" or "Ana Lopez: words", as transcription services and meeting programs write them.
_NAME_FIRST = re.compile(r"(?:- ?)?(?:\[(?P<bracketed>[^\]]+)\]|(?P<bare>\w[\w.'-]*(?: [\w.'()-]+){0,3})):\s+")
_TIMES = re.compile(r"\d:\d\d\S* *[-\u2013\u2014]* *(&gt;|>|\u2192) *\d+:\d\d")


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 as Praat saves any text that is not ASCII. Every line ends in a line feed."""
    is_utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE))
    try:
        return unicodedata.normalize("NFC", path.read_text("utf-16" if is_utf16 else "utf-8-sig")) + "\n"
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_textgrid(path: Path) -> list[Tier]:
    """The interval tiers of the long or the short form. Point tiers cannot hold utterances."""
    text, tiers = read_text(path).lstrip(), []
    try:
        grid = parseTextgridStr(text, includeEmptyIntervals=True)
        for tier in grid["tiers"]:
            if tier["class"] == "IntervalTier":
                intervals = [Interval(to_ms(float(a)), to_ms(float(b)), value) for a, b, value in tier["entries"]]
                tiers.append(Tier(tier["name"].strip(), [i for i in intervals if i.value.lower() not in _PAUSES]))
    except (PraatioException, ValueError, LookupError, AttributeError, OverflowError):
        raise InputError(f"{path} is not a TextGrid. Open it in Praat, and choose Save as text file.") from None
    # praatio reads a file as far as it goes, and drops minus signs.
    if list(map(int, _STATED_COUNT.findall(text))) != [len(grid["tiers"]), *(len(t["entries"]) for t in grid["tiers"])]:
        raise InputError(f"{path} is cut off or damaged, as it lacks tiers or intervals that it states. Save it again.")
    if grid["xmin"] < 0:
        raise InputError(f"{path} starts at {grid['xmin']} s. In Praat, shift its times to start at 0.")
    return tiers


def read_rttm(path: Path, names: Collection[str]) -> list[Utterance]:
    """The file's turns. If it covers several recordings, those of the one that has any of these names."""
    by_file = defaultdict(list)
    for number, spaced in enumerate(read_text(path).split("\n"), 1):
        line = " ".join(spaced.split())
        if turn := _TURN.fullmatch(line):
            start_s, duration_s = (float(turn[field].replace(",", ".")) for field in ("start", "duration"))
            speaker = UNKNOWN_SPEAKER if turn["speaker"].upper() == "<NA>" else turn["speaker"]
            by_file[turn["file"]].append(Utterance(Span(speaker, to_ms(start_s), to_ms(start_s + duration_s))))
        elif line and not _OTHER_RECORD.match(line):
            form = "SPEAKER file 1 start duration <NA> <NA> speaker <NA> <NA>"
            raise InputError(f"{path}, line {number}: this is not a turn. Write it as {form}, with times in seconds.")
    own = [file for file in by_file if file.casefold() in map(str.casefold, names) or len(by_file) == 1]
    if by_file and not own:
        wanted = " or ".join(sorted(names))
        raise InputError(f"{path} has turns for {some(list(by_file))}, but none for {wanted}. Use the clip's id in it.")
    return [utterance for file in own for utterance in by_file[file]]


def read_subtitles(path: Path) -> list[Utterance]:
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
        fix = "Begin each with times such as 00:00:01.500 --> 00:00:02.750, after an empty line."
        raise InputError(f"{path}: {' '.join(faulty[:2])[:80]!r} is not a cue. {fix}")
    # A colon can occur in any sentence, so it marks a name only where most cues begin that way.
    begins_with_names = 2 * sum(bool(_NAME_FIRST.match(cue.text)) for cue in cues if not cue.voices) > len(cues)
    words = defaultdict[Span, list[str]](list)
    for cue in cues:
        speaker = UNKNOWN_SPEAKER
        for piece in re.split(r"\n|(?=<v[ .])", cue.raw_text):
            part = webvtt.Caption(text=[piece])
            speaker, line = part.voice or speaker, part.text
            if begins_with_names and (name := _NAME_FIRST.match(line)):
                speaker, line = name["bracketed"] or name["bare"], line[name.end() :]
            words[Span(speaker, cue.start_in_milliseconds, cue.end_in_milliseconds)] += line.split()
    return [Utterance(span, " ".join(said)) for span, said in words.items() if said]
