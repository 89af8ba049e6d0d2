"""The utterances of one recording, from the files that annotation, diarisation and subtitle tools save.

A recording may have one file of turns (ELAN, Praat or RTTM) and one of subtitles, which gives the turns their words.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, Utterance
from egocache.cache_schema.leaks import folded
from egocache.cache_schema.timing import LONGEST_CLIP_S
from egocache.pipeline.sources.annotation_files import elan, text_formats
from egocache.pipeline.sources.annotation_files.tiers import utterances_in
from egocache.pipeline.sources.base import SourceClip
from egocache.pipeline.sources.checks import with_speech
from egocache.support.errors import InputError

SUBTITLE_SUFFIXES = (".srt", ".vtt")
EXPORT_SUFFIXES = (".txt", ".tsv")  # ELAN's, among much else
SUFFIXES = (".eaf", ".textgrid", ".rttm", *SUBTITLE_SUFFIXES, *EXPORT_SUFFIXES)
_LANGUAGE = re.compile(r"\.[a-z]{2,3}(-\w+)?$")  # as in talk.en.srt
# The subtitles in which `predict` shows its scores, and those in which cameras log their readings.
_NOT_SPEECH = re.compile(
    rb"(?m)-->.*\s+(The wearer\s*(:|$)|.* to the wearer \(\d\.\d+\))|(Frame|Srt)Cnt ?:|\[iso ?:|-->.*\s+.*GPS ?\("
)


def first_bytes(path: Path) -> bytes:
    """Enough to tell what a file is, without UTF-16's zeros. Nothing if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4096).replace(b"\0", b"")
    return b""


def is_annotation_file(path: Path) -> bool:
    """Notes and plain transcripts are not, and nor are subtitles that show no speech."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES or not path.is_file():
        return False
    top = first_bytes(path)
    return bool(elan.EXPORTED_ROW.search(top) if suffix in EXPORT_SUFFIXES else not _NOT_SPEECH.search(top))


class Sidecars:
    """Finds the annotation files that are named after a recording. Each folder is listed once."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, dict[str, list[Path]]] = {}

    def of(self, recording: Path) -> list[Path]:
        """For talk.mp4, such files as talk.eaf, talk.mp4.eaf and talk.en.srt, in any letter case."""
        if recording.parent not in self._by_folder:
            self._by_folder[recording.parent] = self._by_stem(recording.parent)
        by_stem = self._by_folder[recording.parent]
        named = {file for name in (recording.stem, recording.name) for file in by_stem.get(folded(name), [])}
        return sorted(filter(is_annotation_file, named))

    @staticmethod
    def _by_stem(folder: Path) -> dict[str, list[Path]]:
        files = list(folder.glob("*"))
        taken = {folded(name) for f in files if f.suffix.lower() not in SUFFIXES for name in (f.stem, f.name)}
        by_stem = defaultdict(list)
        for file in files:
            stem = folded(file.stem)
            has_language = file.suffix.lower() in SUBTITLE_SUFFIXES and stem not in taken
            by_stem[_LANGUAGE.sub("", stem) if has_language else stem].append(file)
        return by_stem

    @staticmethod
    def patterns(recording: Path) -> list[Path]:
        """The files that would be read if they appeared. Not .vtt or .txt, which are often no annotations."""
        stems = recording.stem, recording.name
        return [recording.parent / (s + end) for s in stems for end in (".eaf", ".textgrid", ".rttm", ".srt")]


def annotated(
    clip: SourceClip, files: Sequence[Path], recording: Path, tiers: str, dropped: Counter[str]
) -> SourceClip:
    """The clip with the utterances of these files."""
    utterances = read(files, clip.id, recording, tiers, dropped)
    return with_speech(clip, utterances, " and ".join(map(str, files)), dropped)


def read(files: Sequence[Path], clip: str, recording: Path, tiers: str, dropped: Counter[str]) -> list[Utterance]:
    """A clip's utterances, in order of time. `tiers` is the user's choice among a file's tiers, or empty."""
    turns: dict[Path, list[Utterance]] = {}
    cues: dict[Path, list[Utterance]] = {}
    for file in files:
        try:
            found = _checked(file, _read_file(file, clip, recording, tiers, dropped), dropped)
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.") from None
        if found:
            (cues if file.suffix.lower() in SUBTITLE_SUFFIXES else turns)[file] = found
        else:
            dropped["annotation files that hold no speech"] += 1
    spoken, written = _agreed(turns, recording), _agreed(cues, recording)
    if spoken and written and any(turn.text for turn in spoken):
        dropped["subtitles of turns that have words of their own"] += len(written)
    elif spoken and written:
        spoken = _with_words(spoken, written, dropped)
    unnamed = sum(utterance.span.speaker == UNKNOWN_SPEAKER for utterance in spoken or written)
    dropped["utterances that name no speaker, so are context only (`egocache export` lets you name them)"] += unnamed
    return spoken or written


def _read_file(file: Path, clip: str, recording: Path, choice: str, dropped: Counter[str]) -> list[Utterance]:
    match file.suffix.lower():
        case ".srt" | ".vtt":
            return text_formats.read_subtitles(file)
        case ".rttm":
            return text_formats.read_rttm(file, {clip, recording.stem, recording.name} - {""})
        case ".eaf":
            tiers = elan.read_document(file, recording.name)
        case ".textgrid":
            tiers = text_formats.read_textgrid(file)
        case ".txt" | ".tsv" | ".csv":
            tiers = elan.read_export(file)
        case _:
            raise InputError(f"{file} is not a kind of annotation file that can be read: {', '.join(SUFFIXES)}.")
    if repeated := [name for name, count in Counter(tier.name for tier in tiers).items() if count > 1 or not name]:
        raise InputError(f"{file}: the tier name {repeated[0]!r} is empty or used twice. Give each tier its own.")
    return utterances_in(file, tiers, choice, dropped)


def _checked(file: Path, utterances: list[Utterance], dropped: Counter[str]) -> list[Utterance]:
    by_span: dict[Span, Utterance] = {}
    for utterance in utterances:
        speaker, start_ms, end_ms = span = utterance.span
        place = f"{file}: the utterance of {speaker!r} from {start_ms / 1000} to {end_ms / 1000} s"
        if not 0 <= start_ms <= end_ms <= 1000 * LONGEST_CLIP_S:
            raise InputError(f"{place} has impossible times. Count seconds from the start of the recording.")
        if start_ms == end_ms:
            dropped["annotations that last no time"] += 1
        elif by_span.setdefault(span, utterance) != utterance:
            raise InputError(f"{place} is there twice, with different words. Join the two.")
    return sorted(by_span.values(), key=lambda utterance: (utterance.span[1:], utterance.span.speaker))


def _agreed(by_file: dict[Path, list[Utterance]], recording: Path) -> list[Utterance]:
    """What all of these files say. Tools often save one transcript in several formats."""
    if len(set(map(tuple, by_file.values()))) > 1:
        raise InputError(
            f"{' and '.join(map(str, by_file))} differ, so it is ambiguous which annotates {recording.name}. Keep one "
            "beside it, or name one in clips.csv, with the columns clip, media and annotations."
        )
    return next(iter(by_file.values()), [])


def _with_words(turns: Sequence[Utterance], cues: Sequence[Utterance], dropped: Counter[str]) -> list[Utterance]:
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
