"""Our own head: turn-taking decides who could be meant, and whatever streams a dataset has add their evidence.

An utterance is for everyone, for one person, or for nobody. The wearer is addressed in the first case, and in the
second if chosen over the others, who are all scored by the same network. docs/social.md has the measurements.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch, Stream
from egocache.cache_schema.timing import GRID_HZ
from egocache.cache_schema.views import TURNS, WEARER, View
from egocache.heads.conversation import CUE_COUNT, MEASURES, WORDS, TurnTaking
from egocache.heads.head import BatchSize, FinalEpochs, Head, HeadSettings, Input, LearningRate, Patience, WeightDecay
from egocache.heads.layers import Standardise, masked_mean
from egocache.support.markers import Earlier

_EMBEDDINGS = "text", "audio", "lips"  # wide, and averaged over the utterance
_SIGNALS = "pose", "gaze"  # a few numbers for each frame, whose course matters
_SIGNAL_MEMORIES_S = 1.0, 5.0
_SIGNAL_WINDOW_S = 15
_SUMMARIES = 5 + len(_SIGNAL_MEMORIES_S)  # of each of a signal's numbers


class SocialSettings(HeadSettings):
    text: Annotated[str | None, Input(optional=True)] = "roberta"
    audio: Annotated[str | None, Input(optional=True)] = "whisper"
    lips: Annotated[str | None, Input(optional=True)] = "clip"
    pose: Annotated[str | None, Input(optional=True, alternatives=("sixdrepnet",))] = "landmark-pose"
    gaze: Annotated[str | None, Input(optional=True, alternatives=("gaze",))] = None
    turns: int = Field(96, ge=1, le=1024, description="Utterances of history to read. 1 is the utterance alone")
    words: Annotated[bool, Earlier(False)] = Field(True, description="Read a few cues from the dataset's own text")
    width: int = Field(32, ge=1, description="Width of the hidden layers")
    members: int = Field(5, ge=1, le=64, description="Networks that train side by side, and are averaged")
    dropout: float = Field(0.2, ge=0, lt=1, description="Dropout in the hidden layers")
    embedding_dropout: float = Field(0.5, ge=0, lt=1, description="Dropout on the features of audio and lips")
    text_dropout: float = Field(0.9, ge=0, lt=1, description="Dropout on the features of the text")
    text_scale: float = Field(0.25, gt=0, description="Factor on the text's features. A large one memorises topics")
    modality_dropout: float = Field(0.5, ge=0, lt=1, description="How often a stream is withheld in training")
    context_dropout: float = Field(0.05, ge=0, lt=1, description="How often the history is withheld in training")
    batch_size: BatchSize = 64
    learning_rate: LearningRate = 1e-3
    weight_decay: WeightDecay = 1.0
    final_epochs: FinalEpochs = 3
    patience: Patience = 5

    def view(self, role: str) -> View:
        return View(pool="mean") if role in _EMBEDDINGS else View(window_s=_SIGNAL_WINDOW_S)

    def turn_count(self) -> int:
        return self.turns

    def reads_word_cues(self) -> bool:
        return self.words


class Members(nn.Module):
    """A linear layer for each member of an ensemble: [member or 1, ..., inputs] to [member, ..., outputs]."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-1, 1) * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs.flatten(1, -2) @ self.weight + self.bias).unflatten(1, inputs.shape[1:-1])


class Social(Head):
    Settings = SocialSettings
    settings: SocialSettings

    def __init__(self, settings: SocialSettings, widths: Mapping[str, int]) -> None:
        super().__init__(settings, widths)
        count, width = settings.members, settings.width

        def network(inputs: int, outputs: int) -> nn.Sequential:
            hidden = Members(count, inputs, width), nn.GELU(), nn.Dropout(settings.dropout)
            return nn.Sequential(*hidden, Members(count, width, outputs))

        sizes = {role: size if role in _EMBEDDINGS else _SUMMARIES * size + 1 for role, size in widths.items()}
        self.standardise = nn.ModuleDict({role: Standardise(role, size) for role, size in widths.items()})
        self.streams = nn.ModuleDict({role: Members(count, size, width) for role, size in sizes.items()})
        self.utterance = Members(count, 4 + MEASURES + (CUE_COUNT + 1 if settings.words else 0), width)
        # The words' weights start at zero, so a head that trained without any text ignores text when it meets some.
        nn.init.zeros_(self.utterance.weight[:, 4 + MEASURES :])
        self.person = network(MEASURES, width)
        self.choice = network(2 * width, 1)
        self.kind = network(2 * width, 3)  # everyone, nobody, and what the streams say of the wearer alone

    def forward(self, batch: Batch) -> Tensor:
        return self._logits(batch).mean(dim=0)

    def loss(self, batch: Batch) -> Tensor:
        turns = batch[TURNS]
        keeps_history = torch.rand_like(batch.labels)[:, None] >= self.settings.context_dropout
        is_own = torch.arange(turns.present.shape[1], device=keeps_history.device) == 0
        logits = self._logits(batch.replacing(TURNS, turns.masked(keeps_history | is_own)))
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.labels.expand_as(logits))

    def _logits(self, batch: Batch) -> Tensor:
        """[member, batch]."""
        taking = TurnTaking.of(batch[TURNS])
        words = [self._words(batch[WORDS])] if self.settings.words else []
        state = self.utterance(torch.cat([taking.utterance, taking.people[:, 0], *words], dim=1)[None])
        for role in self.streams:
            if role in batch:
                state = state + self._evidence(role, batch[role])
        state = nn.functional.gelu(state)

        is_there = taking.is_there[:, WEARER:]
        people = self.person(taking.people[None, :, WEARER:])  # [member, batch, person, width], the wearer first
        choices = self.choice(torch.cat([people, state[:, :, None].expand_as(people)], dim=3))[..., 0]
        company = (people * is_there[..., None]).sum(dim=2) / is_there.sum(dim=1, keepdim=True)
        everyone, nobody, wearer = self.kind(torch.cat([state, company], dim=2)).unbind(dim=2)
        others = torch.cat([nobody[..., None], choices.where(is_there, -torch.inf)[..., 1:]], dim=2)
        return torch.logaddexp(everyone, choices[..., 0] + wearer) - others.logsumexp(dim=2)

    def _words(self, words: Stream) -> Tensor:
        """The cues, and whether there is any text: [batch, cues + 1]. Training withholds them as it does a stream."""
        is_given = words.present
        if self.training:
            is_given = is_given & (torch.rand_like(words.values[..., 0]) >= self.settings.modality_dropout)
        return nn.functional.pad(words.values[:, 0], (0, 1), value=1) * is_given

    def _evidence(self, role: str, stream: Stream) -> Tensor:
        """[member, batch, width]; zero where the stream is missing, or is withheld in training."""
        settings = self.settings
        values = self.standardise[role](stream.values)
        if role in _EMBEDDINGS:
            dropout = settings.text_dropout if role == "text" else settings.embedding_dropout
            scale = settings.text_scale if role == "text" else 1
            values = nn.functional.dropout(values[:, 0], dropout, self.training)
            evidence = self.streams[role](values[None] * scale * min(settings.width / values.shape[1], 1) ** 0.5)
        else:
            evidence = self.streams[role](_summarise(replace(stream, values=values))[None])
        is_given = stream.present.any(dim=1)[:, None]
        if self.training:
            is_given = is_given & (torch.rand_like(evidence[..., :1]) >= settings.modality_dropout)
        return evidence * is_given


def _summarise(stream: Stream) -> Tensor:
    """A signal's mean, spread and extremes in the utterance, and its recent means in the speaker's earlier speech."""
    is_now, is_earlier = stream.present & (stream.frame >= 0), stream.present & (stream.frame < 0)
    size = stream.values.abs()  # for pose, the least of it is the moment of looking most directly
    parts = [masked_mean(each, is_now) for each in (stream.values, size)]
    for extreme in stream.values, -stream.values, -size:
        parts.append(extreme.where(is_now[..., None], -torch.inf).amax(dim=1).nan_to_num(neginf=0))
    for memory_s in _SIGNAL_MEMORIES_S:
        weights = (stream.frame.clamp(max=0) / (GRID_HZ * memory_s)).exp() * is_earlier
        parts.append((weights[:, None] @ stream.values)[:, 0] / (weights.sum(dim=1, keepdim=True) + 1))
    in_view = is_now.sum(dim=1) / (stream.valid & (stream.frame >= 0)).sum(dim=1).clamp(min=1)
    return torch.cat([*parts, in_view[:, None]], dim=1)
