"""TalkNet (Tao et al., 2021): lips and sound attend to each other, and then to the whole utterance."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch
from egocache.cache_schema.timing import GRID_HZ
from egocache.cache_schema.views import View
from egocache.heads.head import Head, HeadSettings, Input, LearningRate
from egocache.heads.layers import Attention, SelfAttentionBlock, Standardise, Windows, masked_mean

_HEADS = 8
_CONVOLUTIONS = 5


class TalkNetSettings(HeadSettings):
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {"paper": {"unknown_speakers": True}}

    lips: Annotated[str, Input(alternatives=("clip-face",))] = "clip"
    audio: Annotated[str, Input()] = "whisper"
    width: int = Field(128, ge=_HEADS, multiple_of=_HEADS, description="Width of each stream's projection")
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout in the attention layers")
    stream_weight: float = Field(0.4, ge=0, description="Weight of each stream's own loss, beside the joint one")
    learning_rate: LearningRate = 1e-4

    def view(self, role: str) -> View:
        return View(rate_hz=GRID_HZ)


class SeparableConvolution(nn.Module):
    """A residual block of the visual temporal network: three frames at a time, then across features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.ReLU(), nn.LayerNorm(width))
        self.over_time = nn.Conv1d(width, width, 3, padding=1, groups=width, bias=False)
        self.after = nn.Sequential(nn.PReLU(), nn.LayerNorm(width), nn.Linear(width, width, bias=False))

    def forward(self, steps: Tensor, frames: Tensor) -> Tensor:
        cleared = self.before(steps) * frames[..., None]  # padding must look like the zeros past a sequence's end
        return steps + self.after(self.over_time(cleared.mT).mT)


class TalkNet(Head):
    Settings = TalkNetSettings

    def __init__(self, settings: TalkNetSettings, widths: Mapping[str, int]) -> None:
        super().__init__(settings, widths)
        width, roles = settings.width, ("audio", "lips")
        layers = {role: (Standardise(role, widths[role]), nn.Linear(widths[role], width)) for role in roles}
        self.project = nn.ModuleDict({role: nn.Sequential(*layers[role]) for role in roles})
        self.convolutions = nn.ModuleList(SeparableConvolution(width) for _ in range(_CONVOLUTIONS))
        self.cross = nn.ModuleDict({role: Attention(width, _HEADS, settings.dropout) for role in roles})
        self.joint = SelfAttentionBlock(2 * width, _HEADS, settings.dropout)
        self.classifiers = nn.ModuleList(nn.Linear(size, 1) for size in (2 * width, width, width))

    def forward(self, batch: Batch) -> Tensor:
        return self._logits(batch)[..., 0]

    def loss(self, batch: Batch) -> Tensor:
        logits = self._logits(batch)
        labels = batch.labels[:, None, None].expand_as(logits)
        losses = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        joint, audio, lips = masked_mean(losses, batch.frames).mean(dim=0)
        return joint + self.settings.stream_weight * (audio + lips)

    def _logits(self, batch: Batch) -> Tensor:
        """[batch, frames, 3]: from both streams, from the sound's and from the lips'."""
        audio, lips = (layer(batch[r].values) * batch[r].present[..., None] for r, layer in self.project.items())
        for convolution in self.convolutions:
            lips = convolution(lips, batch.frames)
        windows = Windows(batch.frames)
        audio, lips, keys = windows.split(audio), windows.split(lips), windows.keys(batch.frames)
        audio, lips = self.cross["audio"](audio, lips, keys), self.cross["lips"](lips, audio, keys)
        joint = self.joint(torch.cat([audio, lips], dim=-1), keys)
        logits = [classifier(z) for classifier, z in zip(self.classifiers, (joint, audio, lips), strict=True)]
        return windows.join(torch.cat(logits, dim=-1))
