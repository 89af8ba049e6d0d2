"""What the catalog alone tells of a conversation, with no backbone: who has been talking, and cues from words."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.dataset import Item, Stream, UtteranceDataset
from egocache.cache_schema.views import WEARER, Features
from egocache.support.hardware import upload

PEOPLE = 6  # the speaker, the wearer, and the four others who spoke last
_MEMORIES_S = (1.0, 3.0, 10.0, 30.0, 120.0)
_SUBSTANTIAL_S = 1.0  # shorter utterances are mostly backchannels, which do not take the floor
_LONG_AGO_S = 300.0
MEASURES = 4 * len(_MEMORIES_S) + 12

WORDS = "words"  # the stream's name in a batch
_PATTERNS = "?", "you", "we "  # in English: a question, the second person, and the first person plural
CUE_COUNT = 1 + len(_PATTERNS)  # the log of the number of words, and whether each pattern occurs


class WithWordCues(UtteranceDataset):
    """Adds a stream of one step with each utterance's cues. The step is masked where there is no text."""

    @cached_property
    def _texts(self) -> dict[str, dict[Span, str]]:
        return {clip: {each.span: each.text for each in rows} for clip, rows in self.cache.catalog.utterances.items()}

    def __getitem__(self, index: int) -> Item:
        item = super().__getitem__(index)
        clip, span, _ = item.example
        text = self._texts[clip][span].strip()
        cues = [math.log1p(len(text.split())), *(pattern in text.lower() for pattern in _PATTERNS)]
        values = np.array([cues], dtype=np.float32)
        item.features[WORDS] = Features(values, np.array([span.start_ms / 1000]), np.array([bool(text)]), {})
        return item


class TurnTaking(NamedTuple):
    """How the speaker and each possible addressee have been talking, measured on the `turns` stream."""

    people: Tensor  # [batch, PEOPLE, MEASURES]; the speaker first, then the wearer
    is_there: Tensor  # [batch, PEOPLE]; the speaker and the wearer always are
    utterance: Tensor  # [batch, 4]

    @classmethod
    def of(cls, turns: Stream) -> "TurnTaking":
        start_s, end_s, who = turns.values.unbind(dim=-1)  # [batch, turn], and the utterance itself is turn 0
        onset_s = start_s[:, :1]
        is_context = turns.present & (torch.arange(who.shape[1], device=who.device) > 0)
        person = torch.arange(PEOPLE, device=who.device)
        by = (who[:, None] == person[:, None]) & is_context[:, None]  # [batch, person, turn]
        length_s = end_s - start_s
        is_earlier, is_substantial = start_s < onset_s, length_s >= _SUBSTANTIAL_S

        # The speaker's present stretch began with their first utterance since another person last had the floor.
        floor_s = _latest(start_s, (~by[:, 0] & is_context & is_earlier & is_substantial)[:, None])
        stretch_s = start_s.where(by[:, 0] & (start_s >= floor_s), onset_s).amin(dim=1, keepdim=True).minimum(onset_s)

        # Turns come latest first, so each answers the next in the list.
        answers = by & by[:, :1].roll(-1, dims=2) | by.roll(-1, dims=2) & by[:, :1]
        memories_s = upload(torch.tensor(_MEMORIES_S), who.device)
        recency = ((start_s - onset_s).clamp(max=0)[..., None] / memories_s).exp()  # [batch, turn, memory]
        talk_before = [by.float() @ _remembered(start_s, end_s, now_s, memories_s) for now_s in (onset_s, stretch_s)]
        counts = [(mask.float() @ recency).log1p() for mask in (by, answers)]

        overlap_s = (end_s - start_s.maximum(onset_s)).clamp(min=0)
        last_start_s = _latest(start_s, by & is_earlier[:, None])
        last_end_s = _latest(end_s, by & is_earlier[:, None])
        floor_end_s = _latest(end_s, by & (is_earlier & is_substantial)[:, None])
        stretch_end_s = _latest(end_s, by & ((start_s < stretch_s) & is_substantial)[:, None])
        gaps_s = [onset_s - last_end_s, onset_s - floor_end_s, stretch_s - stretch_end_s]
        singles = [
            *(gap_s.asinh() / 3 for gap_s in gaps_s),
            *((gap_s == gap_s[:, WEARER:].amin(dim=1, keepdim=True)).float() for gap_s in gaps_s),
            (last_end_s - last_start_s).log1p(),
            (onset_s - last_start_s).clamp(min=0).log1p() / 3,
            (by * overlap_s[:, None]).sum(dim=2) / -onset_s,
            (by & ~is_earlier[:, None]).sum(dim=2).log1p(),
            (by & (is_earlier & (end_s > onset_s))[:, None]).any(dim=2).float(),
            (by & (end_s >= 0)[:, None]).any(dim=2).float(),
        ]
        people = torch.cat([*(talk.sqrt() for talk in talk_before), *counts, torch.stack(singles, dim=2)], dim=2)
        is_there = by.any(dim=2) | (person <= WEARER)
        has_context = is_context.any(dim=1, keepdim=True)
        own = [(-onset_s).log(), (onset_s > -0.6).float(), (onset_s - stretch_s).log1p(), has_context.float()]
        return cls(people * is_there[..., None], is_there, torch.cat(own, dim=1))


def _latest(times_s: Tensor, mask: Tensor) -> Tensor:
    """For each person in `mask` [batch, person, turn], the greatest of `times_s` [batch, turn]."""
    return times_s[:, None].where(mask, -_LONG_AGO_S).amax(dim=2).clamp(min=-_LONG_AGO_S)


def _remembered(start_s: Tensor, end_s: Tensor, now_s: Tensor, memories_s: Tensor) -> Tensor:
    """Each turn's share of the time before `now_s`, weighted by exponential forgetting: [batch, turn, memory]."""
    start, end = (((times_s - now_s).clamp(max=0)[..., None] / memories_s).exp() for times_s in (start_s, end_s))
    return end - start
