"""Turns a dialogue into RoBERTa's tokens. Marks are placed by id, so no spoken text can pass for one."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from egocache.pipeline.backbones.model_config import loading
from egocache.pipeline.backbones.roberta.dialogue import TURN_TYPES, ContextSettings, DialogueTurn, Role

# Each mark's embedding starts as the mean of this text's.
MARKS = {"[H]": " Earlier:", "[C]": " Now:", "[EA]": " Me:", "[NEA]": " Them:"}
_OPENINGS = {Role.CURRENT: ["[C]", "[NEA]"], Role.WEARER: ["[EA]"]}  # anyone else's turn opens with [NEA]


class Context(NamedTuple):
    ids: tuple[int, ...]
    types: tuple[int, ...]  # each token's index in TURN_TYPES; all 0 unless the model has learned them
    text: str


class _Word(NamedTuple):
    text: str
    ids: list[int]
    turn_type: int


class ContextTokenizer:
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
