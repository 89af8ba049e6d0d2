"""Checks that a clip's annotations agree with each other and with its media. Each refuses a likely mistake by name.

Ego4D's readers do not use them: its oddities are known, and are cleaned instead.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Utterance
from egocache.cache_schema.clip import Media
from egocache.cache_schema.leaks import folded
from egocache.pipeline.sources.base import WEARER, SourceClip
from egocache.support.errors import InputError, MediaError
from egocache.support.recordings.survey import Survey, survey

# Speech and boxes may run on after a recording stops, and those steps are masked. A wrong unit goes much further.
_LATEST_START_S, _LATEST_END_S = 1, 30


def refuse_case_twins(ids: Iterable[str], what: str, place: object) -> None:
    """Spreadsheets capitalise what is typed, so ids that differ only in case may be one thing or two."""
    first_spelling: dict[str, str] = {}
    for name in sorted(set(ids)):
        if (other := first_spelling.setdefault(folded(name), name)) != name:
            fix = "Spell them alike if they are the same, or else tell them apart by more than case."
            raise InputError(f"{place}: the {what} {other!r} and {name!r} differ only in case. {fix}")


def check_people(clips: Iterable[SourceClip], place: object) -> None:
    """Each person of a group must have one id, as a speaker, as the wearer and in the boxes."""
    by_group: dict[str, set[str]] = {}
    for clip in clips:
        speakers = {utterance.span.speaker for utterance in clip.utterances}
        named = {clip.wearer, *clip.faces.people, *clip.bodies.people} - {""}
        refuse_case_twins(speakers | named, "people", where := f"{place}, clip {clip.id!r}")
        by_group.setdefault(clip.group, set()).update(speakers | named)
        unmatched = {_skeleton(speaker): speaker for speaker in sorted(speakers - named - {UNKNOWN_SPEAKER})}
        for silent in sorted(named - speakers):
            if speaker := unmatched.get(_skeleton(silent)):
                role = "the wearer" if silent == clip.wearer else "the person with boxes"
                fix = "Spell them alike if they are one person, or else make the ids differ more."
                raise InputError(f"{where}: {role} {silent!r} never speaks, but {speaker!r} does. {fix}")
    for group, people in by_group.items():
        refuse_case_twins(people, "people", f"{place}, group {group!r}")


def _skeleton(name: str) -> str:
    """What is left of an id without case, punctuation, or the zeros that spreadsheets add to and take from numbers."""
    return re.sub(r"[.,]0+$|(?<!\d)0+(?=\d)|[\W_]", "", folded(name)) or name


def surveyed(media: Media | None) -> Survey | None:
    """None where there is no file to check against. A file that cannot be read is reported when it is decoded."""
    try:
        return survey(Path(media.path)) if media and Path(media.path).is_file() else None
    except MediaError:
        return None


def with_speech(clip: SourceClip, utterances: list[Utterance], place: object, dropped: Counter[str]) -> SourceClip:
    """The clip with these utterances, which must lie within its recording. The wearer's own are context only."""
    spans = ((f"the utterance of {speaker!r}", start_ms, end_ms) for (speaker, start_ms, end_ms), _, _ in utterances)
    refuse_past_the_end(spans, clip.media, f"{place}, clip {clip.id!r}")
    wearer = clip.wearer or next((span.speaker for span, _, _ in utterances if span.speaker.lower() == WEARER), "")
    labelled = {u for u in utterances if u.span.speaker == wearer and u.label is not None}
    dropped["labels on the wearer's own speech, ignored"] += len(labelled)
    return replace(clip, wearer=wearer, utterances=[u._replace(label=None) if u in labelled else u for u in utterances])


def refuse_past_the_end(spans: Iterable[tuple[str, int, int]], media: Media | None, place: str) -> None:
    """Refuses any (what, start, end) that lies well after both the picture and the sound have ended."""
    parts = [(part.offset_s, surveyed(part)) for part in (media, media and media.sound) if part]
    ends_s = [((found and found.duration_s) or math.inf) - offset_s for offset_s, found in parts]
    length_s = max(ends_s, default=math.inf)  # infinite if it is not known
    for what, start_ms, end_ms in spans:
        if start_ms / 1000 > length_s + _LATEST_START_S or end_ms / 1000 > length_s + _LATEST_END_S:
            raise InputError(
                f"{place}: {what} at {end_ms / 1000} s lies past the end of {media and media.path} ({length_s:.1f} s). "
                "Give seconds from its start, not milliseconds, frames or another clock, or remove what is beyond it."
            )
