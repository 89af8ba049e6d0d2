"""SICNet's conversational context (section 2.1): the turns that lead up to an utterance, and their tokens."""

import functools
from collections.abc import Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import Field
from tokenizers import Tokenizer

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.timing import LONGEST_CLIP_S, to_ms
from egocache.pipeline.backbones.model_config import loading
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
# Each mark's embedding starts as the mean of this text's.
MARKS = {"[H]": " Earlier:", "[C]": " Now:", "[EA]": " Me:", "[NEA]": " Them:"}
_OPENINGS = {Role.CURRENT: ["[C]", "[NEA]"], Role.WEARER: ["[EA]"]}  # anyone else's turn opens with [NEA]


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


class Context(NamedTuple):
    ids: tuple[int, ...]
    types: tuple[int, ...]  # each token's index in TURN_TYPES; all 0 unless the model has learned them
    text: str


class _Word(NamedTuple):
    text: str
    ids: list[int]
    turn_type: int


class ContextTokenizer:
    """Marks are placed by id, so no spoken text can pass for one."""

    def __init__(self, path: Path, settings: ContextSettings, with_types: bool) -> None:
        with loading(path):
            self.tokenizer = Tokenizer.from_file(str(path))
            self._first_id, self._last_id = self.tokenizer.encode("").ids
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        known = self.tokenizer.get_added_tokens_decoder()
        self.tokenizer.add_special_tokens(list(MARKS))
        self.mark_ids = {mark: self._ids_of(mark)[0] for mark in MARKS}
        self.mask_id = self._ids_of("<mask>")[0]
        # For the id of each mark that the model lacks, the pretrained tokens that its embedding is made from.
        self.new_marks = {id_: self._ids_of(MARKS[mark]) for mark, id_ in self.mark_ids.items() if id_ not in known}
        self.tokenizer.encode_special_tokens = True  # "[EA]" or "</s>" in someone's text is spelled out
        self._settings, self._with_types = settings, with_types
        self._spell = functools.lru_cache(maxsize=1 << 16)(self._ids_of)

    def __call__(self, turns: Sequence[DialogueTurn]) -> Context:
        """The tokens of the newest words that fit in `max_tokens`. A turn that is cut keeps its mark."""
        opening = self._marks(0, "[H]")
        room = self._settings.max_tokens - 2 - len(opening)
        newest_first: list[_Word] = []
        for turn in reversed(turns):
            turn_type = TURN_TYPES.index((turn.role, turn.age)) if self._with_types else 0
            marks = self._marks(turn_type, *_OPENINGS.get(turn.role, ["[NEA]"]))
            words, is_whole = self._newest_words(turn, turn_type, room - len(marks))
            if words or is_whole or turn.role == Role.CURRENT:
                newest_first += words + marks[::-1]
                room -= sum(len(word.ids) for word in words + marks)
            if not is_whole:
                break
        words = opening + newest_first[::-1]
        return Context(
            ids=(self._first_id, *(token for word in words for token in word.ids), self._last_id),
            types=(0, *(word.turn_type for word in words for _ in word.ids), 0),
            text=" ".join(word.text for word in words),
        )

    def _newest_words(self, turn: DialogueTurn, turn_type: int, room: int) -> tuple[list[_Word], bool]:
        """The turn's last words that fit in `room` tokens, newest first, and whether all of them do."""
        words: list[_Word] = []
        for text in reversed(turn.text.split()):
            ids = self._spell(f" {text}")
            if len(ids) > room:
                if not words and turn.role == Role.CURRENT:  # a script without spaces: keep the word's end
                    words.append(_Word(self.tokenizer.decode(ids[-room:]), ids[-room:], turn_type))
                return words, False
            words.append(_Word(text, ids, turn_type))
            room -= len(ids)
        return words, room >= 0

    def _marks(self, turn_type: int, *marks: str) -> list[_Word]:
        return [_Word(mark, [self.mark_ids[mark]], turn_type) for mark in marks if self._settings.tokens]

    def _ids_of(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids
