"""Ego4D's baseline: a bidirectional LSTM over the face, beside one embedding of the sound."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch, Stream
from egocache.heads.head import Head, HeadSettings, Input, LearningRate
from egocache.heads.layers import Standardise, masked_mean

_LAYERS = 2
_BOTTLENECK = 128


class BiLstmSettings(HeadSettings):
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {"paper": {"unknown_speakers": True}}

    face: Annotated[str | None, Input(alternatives=("magface", "clip"))] = "clip-face"
    audio: Annotated[str | None, Input()] = "whisper"
    width: int = Field(256, ge=1, description="Width of each direction of the LSTM. The sound gets twice this")
    learning_rate: LearningRate = 5e-4


class FaceBranch(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(Standardise("face", inputs), nn.Linear(inputs, width))
        self.lstm = nn.LSTM(width, width, _LAYERS, batch_first=True, bidirectional=True)

    def forward(self, face: Stream) -> Tensor:
        """The top layer's last state in each direction: [batch, 2 * width]."""
        steps = self.project(face.values) * face.present[..., None]
        lengths = face.valid.sum(dim=1).clamp(min=1).cpu()
        _, (states, _) = self.lstm(nn.utils.rnn.pack_padded_sequence(steps, lengths, True, enforce_sorted=False))
        return torch.cat([states[-2], states[-1]], dim=1)


class AudioBranch(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(Standardise("audio", inputs), nn.Linear(inputs, 2 * width), nn.ReLU())

    def forward(self, audio: Stream) -> Tensor:
        return masked_mean(self.project(audio.values), audio.present)


class BiLstm(Head):
    Settings = BiLstmSettings

    def __init__(self, settings: BiLstmSettings, widths: Mapping[str, int]) -> None:
        super().__init__(settings, widths)
        kinds = {"face": FaceBranch, "audio": AudioBranch}
        self.branches = nn.ModuleDict({r: kind(widths[r], settings.width) for r, kind in kinds.items() if r in widths})
        joined = 2 * settings.width * len(self.branches)
        self.classifier = nn.Sequential(nn.Linear(joined, _BOTTLENECK), nn.Linear(_BOTTLENECK, 1))  # no activation

    def forward(self, batch: Batch) -> Tensor:
        embeddings = [branch(batch[role]) for role, branch in self.branches.items()]
        return self.classifier(torch.cat(embeddings, dim=1)).squeeze(-1)
