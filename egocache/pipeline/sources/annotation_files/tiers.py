"""Tiers, as ELAN and Praat have them, and how to tell which hold speech and which hold labels."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, Utterance
from egocache.pipeline.sources.spreadsheet import plain_label
from egocache.support.errors import InputError

# The types of the tiers that `export` writes.
UTTERANCE_TYPE, LABEL_TYPE = "egocache-utterance", "egocache-label"

# Words in a tier's name that tell what it holds, and not who speaks.
_LABELS = re.compile("labels?")
_SPEECH = re.compile("default|speech|utterances?|transcripts?|transcriptions?|text|sentences?|turns?|phrases?")
_NOT_SPEECH = re.compile(
    "(word|phone|phoneme|syllable|silence|ref|gloss|translation|gaze|gesture|hand|head|nod|action|event|noise|"
    "laugh|laughter|note|comment|topic|task|phase|addressee|total|sum)s?"
)


class Interval(NamedTuple):
    start_ms: int
    end_ms: int
    value: str


class Tier(NamedTuple):
    name: str
    intervals: list[Interval]
    participant: str = ""
    type: str = ""
    parent: str = ""  # the tier that this one depends on

    def is_named(self, pattern: re.Pattern[str]) -> bool:
        is_exported = self.type == UTTERANCE_TYPE and self.participant  # its name is an id, and means nothing else
        return not is_exported and any(map(pattern.fullmatch, _words(self.name)))


def utterances_in(path: Path, tiers: Sequence[Tier], choice: str, dropped: Counter[str]) -> list[Utterance]:
    """The speech of a file's tiers, with its labels. `choice` is the `tiers` cell of clips.csv, if there is one."""
    speakers = _chosen_speakers(path, tiers, choice) if choice else _evident_speakers(path, tiers)
    utterances = []
    for tier in (tier for tier in tiers if tier.name in speakers):
        values_are_names = speakers[tier.name].lower() in ("speaker", "speakers") and tier.type != UTTERANCE_TYPE
        for start_ms, end_ms, value in tier.intervals:
            speaker, text = (value, "") if value and values_are_names else (speakers[tier.name], value)
            utterances.append(Utterance(Span(speaker, start_ms, end_ms), text))
    spans = {utterance.span for utterance in utterances}
    labels: dict[Span, int] = {}
    for tier in (tier for tier in tiers if tier.name not in speakers):
        if tier.is_named(_LABELS) and (not tier.parent or tier.parent in speakers):
            _add_labels(path, tier, speakers, spans, labels)
        else:
            dropped[f"annotations on the tier {tier.name!r}, which is not read"] += len(tier.intervals)
    return [utterance._replace(label=labels.get(utterance.span)) for utterance in utterances]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _speaker(path: Path, tier: Tier) -> str:
    if tier.type == UTTERANCE_TYPE and tier.participant not in ("", tier.name, tier.name.rpartition(" (")[0]):
        fix = "To rename a speaker, give both the new name, under Tier > Change Tier Attributes."
        raise InputError(f"{path}: the tier {tier.name!r} has the participant {tier.participant!r}. {fix}")
    if not tier.participant and tier.is_named(_SPEECH) and all(map(_SPEECH.fullmatch, _words(tier.name))):
        return UNKNOWN_SPEAKER
    return tier.participant or tier.name


def _chosen_speakers(path: Path, tiers: Sequence[Tier], choice: str) -> dict[str, str]:
    """The speaker of each tier that is named in a choice such as `ana; B-speech=bo`."""
    by_name, speakers = {tier.name: tier for tier in tiers}, {}
    for item in filter(str.strip, choice.split(";")):
        name, _, speaker = map(str.strip, item.partition("="))
        if name not in by_name:
            raise InputError(f"{path} has no tier {name!r}. In `tiers`, choose among: {'; '.join(by_name)}")
        speakers[name] = speaker or _speaker(path, by_name[name])
    return speakers


def _evident_speakers(path: Path, tiers: Sequence[Tier]) -> dict[str, str]:
    """The speaker of each independent tier, provided that they all look like one person's speech."""
    independent = [tier for tier in tiers if tier.intervals and not tier.parent and not tier.is_named(_LABELS)]
    speakers = {tier.name: _speaker(path, tier) for tier in independent}
    starts = [{interval.start_ms for interval in tier.intervals} for tier in independent]
    if any(tier.is_named(_NOT_SPEECH) for tier in independent):
        cause = "not all are named like speakers"
    elif all(tier.type == UTTERANCE_TYPE for tier in independent):
        return speakers
    elif len({(tier.type, bool(tier.participant), tier.is_named(_SPEECH)) for tier in independent}) > 1:
        cause = "they are of different kinds"
    elif len(set(speakers.values())) < len(independent):
        cause = "one speaker has several"
    elif any(one <= other for one in starts for other in starts if one is not other and len(one) > 1):
        cause = "two of them mark the same times"
    else:
        return speakers
    names = "; ".join(tier.name for tier in tiers if tier.intervals)
    fix = "List them in clips.csv, with the columns clip, media and tiers, as `TIER; TIER` or `TIER=SPEAKER`."
    raise InputError(f"{path}: it is ambiguous which tiers hold speech, as {cause}. It has: {names}. {fix}")


def _add_labels(path: Path, tier: Tier, speakers: dict[str, str], spans: set[Span], labels: dict[Span, int]) -> None:
    """Gives each label to the utterance of the tier's speaker that has its times, or else holds its middle."""
    rest_of_name = [word for word in _words(tier.name) if not _LABELS.fullmatch(word)]
    named = [speaker for name, speaker in speakers.items() if rest_of_name in (_words(name), _words(speaker))]
    everyone = {span.speaker for span in spans}
    owners = {speakers[tier.parent]} if tier.parent else ({tier.participant} & everyone or set(named) or everyone)
    for start_ms, end_ms, value in tier.intervals:
        if not (label := plain_label(value)):
            continue
        place = f"{path}, tier {tier.name!r} at {start_ms / 1000} s"
        if label not in ("1", "0"):
            raise InputError(f"{place}: the label is {value!r}. Write 1 or 0, or rename a tier that holds other codes.")
        middle_ms = (start_ms + end_ms) / 2
        exact = spans & {Span(owner, start_ms, end_ms) for owner in owners}
        matches = exact or {s for s in spans if s.speaker in owners and s.start_ms <= middle_ms < s.end_ms}
        if len(matches) != 1:
            raise InputError(f"{place}: the label lies on {len(matches)} utterances. Put it on one speaker's.")
        if labels.setdefault(matches.pop(), int(label)) != int(label):
            raise InputError(f"{place}: the utterance is labelled both 1 and 0. Remove one label.")
