"""SICNet's conversational context (section 2.1): what was said in the window that ends with an utterance."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from pydantic import Field

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.timing import LONGEST_CLIP_S, to_ms
from egocache.support.settings import Settings


class ContextSettings(Settings):
    context_s: float = Field(10, ge=0, le=LONGEST_CLIP_S, description="The window's length; 0 is the utterance alone")
    tokens: bool = Field(True, description="Mark the context with [H], [C], [EA] and [NEA]")
    max_tokens: int = Field(512, ge=8, description="Longer context loses its oldest words")


class Role(IntEnum):
    """Whose turn it is, as seen from the current utterance."""

    CURRENT = 0
    SAME_SPEAKER = 1
    WEARER = 2
    THIRD_PERSON = 3


class Age(IntEnum):
    """When a turn ended, as seen from the current utterance."""

    NOT_YET = 0
    DURING = 1
    WITHIN_1_S = 2  # before its start
    WITHIN_4_S = 3
    EARLIER = 4


class DialogueTurn(NamedTuple):
    role: Role
    text: str
    age: Age = Age.DURING


# The token types of weights that were fine-tuned with `speakers`. Stored weights depend on this order.
TURN_TYPES = [(Role.CURRENT, Age.DURING), *((role, age) for role in Role if role != Role.CURRENT for age in Age)]


class Dialogue:
    """One clip's utterances with their words, and without their labels."""

    def __init__(self, texts: Mapping[Span, str], wearer: str) -> None:
        self._texts, self._wearer = texts, wearer
        self._spans = sorted(texts, key=lambda span: span.start_ms)
        self._starts_ms = np.array([span.start_ms for span in self._spans])
        self._ends_ms = np.array([span.end_ms for span in self._spans])
        self._latest_ends_ms = np.maximum.accumulate(self._ends_ms)

    @classmethod
    def of(cls, transcript: Entry, wearer: str) -> "Dialogue":
        steps = transcript.read(transcript.rows_in_order, ["values"])
        spans = [transcript.tracks[track] for track in steps.track]
        return cls(dict(zip(spans, steps.columns["values"].tolist(), strict=True)), wearer)

    def turns(self, current: Span, context_s: float) -> list[DialogueTurn]:
        """Every other utterance that reaches into the window, in order of their starts, and then the current one.

        Words have no times. So an utterance that began before the window keeps all of its words, and one that
        goes on past the window's end keeps none.
        """
        opens_ms, closes_ms = current.end_ms - to_ms(context_s), current.end_ms
        first = self._latest_ends_ms.searchsorted(opens_ms, "right")
        stop = self._starts_ms.searchsorted(closes_ms) if opens_ms < closes_ms else first
        inside = [self._spans[first + index] for index in np.flatnonzero(self._ends_ms[first:stop] > opens_ms)]
        inside.sort(key=lambda span: (span.start_ms, min(span.end_ms, closes_ms + 1), span.speaker))
        history = [
            DialogueTurn(
                self._role(span, current), self._texts[span] if span.end_ms <= closes_ms else "", _age(span, current)
            )
            for span in inside
            if span != current
        ]
        return [*history, DialogueTurn(Role.CURRENT, self._texts[current])]

    def _role(self, span: Span, current: Span) -> Role:
        if span.speaker == self._wearer:
            return Role.WEARER
        return Role.SAME_SPEAKER if span.speaker == current.speaker != UNKNOWN_SPEAKER else Role.THIRD_PERSON


def _age(span: Span, current: Span) -> Age:
    if span.end_ms > current.end_ms:
        return Age.NOT_YET
    gap_ms = current.start_ms - span.end_ms
    return Age(Age.DURING + sum(gap_ms >= limit_ms for limit_ms in (0, 1000, 4000)))
