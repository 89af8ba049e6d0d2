"""The utterances of one recording, from the files that annotation, diarisation and subtitle tools save.

A recording may have one file of turns (ELAN, Praat or RTTM) and one of subtitles, which gives the turns their words.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, Utterance
from egocache.cache_schema.leaks import folded
from egocache.cache_schema.timing import LONGEST_CLIP_S
from egocache.pipeline.sources.annotation_files import elan, text_formats
from egocache.pipeline.sources.annotation_files.tiers import utterances_in
from egocache.pipeline.sources.base import WEARER, SourceClip
from egocache.pipeline.sources.checks import with_speech
from egocache.support.errors import InputError

SUBTITLE_SUFFIXES = (".srt", ".vtt")
EXPORT_SUFFIXES = (".txt", ".tsv")  # ELAN's, among much else
SUFFIXES = (".eaf", ".textgrid", ".rttm", *SUBTITLE_SUFFIXES, *EXPORT_SUFFIXES)
_LANGUAGE = re.compile(r"\.[a-z]{2,3}(-\w+)?$")  # as in talk.en.srt
# The subtitles in which `predict` shows its scores, and those in which cameras log their readings.
_SCORES = rb"(?m)-->.*\s+(The wearer\s*(:|$)|.* to the wearer \(\d\.\d+\))"
_NOT_SPEECH = re.compile(_SCORES + rb"|(Frame|Srt)Cnt ?:|\[iso ?:|-->.*\s+.*GPS ?\(")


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


def beside(recordings: Sequence[Path]) -> dict[Path, list[Path]]:
    """Each recording's annotation files. For talk.mp4, such as talk.eaf, talk.mp4.eaf and talk.en.srt, in any case."""
    by_stem = defaultdict(set)
    for folder in {recording.parent for recording in recordings}:
        files = list(folder.glob("*"))
        taken = {folded(name) for f in files if f.suffix.lower() not in SUFFIXES for name in (f.stem, f.name)}
        for file in files:
            stem = folded(file.stem)
            has_language = file.suffix.lower() in SUBTITLE_SUFFIXES and stem not in taken
            by_stem[folder, _LANGUAGE.sub("", stem) if has_language else stem].add(file)
    named = {r: by_stem[r.parent, folded(r.stem)] | by_stem[r.parent, folded(r.name)] for r in recordings}
    return {recording: sorted(filter(is_annotation_file, files)) for recording, files in named.items()}


def expected_beside(recording: Path) -> list[Path]:
    """The files that would be read if they appeared. Not .vtt or .txt, which are often no annotations."""
    stems = recording.stem, recording.name
    return [recording.parent / (stem + end) for stem in stems for end in (".eaf", ".textgrid", ".rttm", ".srt")]


def annotated(clip: SourceClip, files: list[Path], recording: Path, tiers: str, dropped: Counter[str]) -> SourceClip:
    """The clip with the utterances of these files. `tiers` is the user's choice among a file's tiers, or empty.

    With no utterances, or only subtitles that name nobody, who speaks is left to detection.
    """
    by_file = {file: _checked(file, _read_file(file, clip.id, recording, tiers, dropped), dropped) for file in files}
    dropped["annotation files that hold no speech"] += sum(not found for found in by_file.values())
    turns = _agreed({f: found for f, found in by_file.items() if found and f.suffix.lower() not in SUBTITLE_SUFFIXES})
    cues = _agreed({f: found for f, found in by_file.items() if found and f.suffix.lower() in SUBTITLE_SUFFIXES})
    if any(turn.text for turn in turns):
        dropped["subtitles of turns that have words of their own"] += len(cues)
    elif turns and cues:
        turns = _with_words(turns, cues, dropped)
    clip = with_speech(clip, turns or cues, " and ".join(map(str, files)), dropped)
    unnamed = sum(utterance.span.speaker == UNKNOWN_SPEAKER for utterance in clip.utterances)
    if clip.media and not turns and unnamed == len(cues):
        dropped["subtitles that name nobody, whose speakers `egocache extract` detects"] += unnamed
        return replace(clip, wearer=clip.wearer or WEARER, detectable=("spans",))
    dropped["utterances that name no speaker, so are context only (`egocache export` lets you name them)"] += unnamed
    return clip


def _read_file(file: Path, clip: str, recording: Path, choice: str, dropped: Counter[str]) -> list[Utterance]:
    if not (file.is_file() and os.access(file, os.R_OK)):
        raise InputError(f"{file} is absent or cannot be read. Check its name and permissions.")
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


def _agreed(by_file: dict[Path, list[Utterance]]) -> list[Utterance]:
    """What all of these files say. Tools often save one transcript in several formats."""
    if len(set(map(tuple, by_file.values()))) > 1:
        fix = "Keep one beside the recording, or name one in clips.csv, with the columns clip, media and annotations."
        raise InputError(f"{' and '.join(map(str, by_file))} differ, so it is ambiguous which to read. {fix}")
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
