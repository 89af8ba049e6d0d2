"""QuAVF (Lin et al., 2023): an audio and a face model, mixed by how well the face can be seen."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

import pydantic
import torch
from pydantic import Field
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch, Stream, UtteranceDataset
from egocache.cache_schema.timing import GRID_HZ
from egocache.cache_schema.views import View
from egocache.heads.head import AS_IN_PAPERS, Head, HeadSettings, Input, LearningRate
from egocache.heads.layers import WINDOW_FRAMES, Standardise, Windows, masked_mean

_HEADS = 8
_FACE_WINDOWS_AT_ONCE = 900  # bounds memory
_SLOTS, _SLOT_FRAMES = 15, 15  # a frame is judged from 15 faces, half a second apart and centred on it
_QUALITY_LEVELS = 20
_TRAINING_STRIDE = 8  # frames between the face windows that are trained on
_PAPER = {"batch_size": 32, "learning_rate": 1e-5}


class QuavfSettings(HeadSettings):
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {"paper": AS_IN_PAPERS | _PAPER}

    audio: Annotated[str | None, Input()] = "whisper"
    face: Annotated[str | None, Input(alternatives=("magface", "clip"))] = "clip-face"
    quality: Annotated[str | None, Input()] = Field("landmarks", description="A stage with a `confidence` column")
    audio_width: int = Field(768, ge=_HEADS, multiple_of=_HEADS, description="Width of the audio branch")
    face_width: int = Field(512, ge=_HEADS, multiple_of=_HEADS, description="Width of the face branch")
    audio_dropout: float = Field(0.25, ge=0, lt=1, description="Dropout before the audio branch's classifier")
    min_quality: float = Field(0.3, ge=0, le=1, description="Face windows of lower quality are not trained on")
    learning_rate: LearningRate = 1e-4

    def inputs(self) -> dict[str, str]:
        return {role: stage for role, stage in super().inputs().items() if role != "quality" or self.face}

    def view(self, role: str) -> View:
        return View(rate_hz=GRID_HZ, extras=("confidence",) if role == "quality" else ())

    @pydantic.model_validator(mode="after")
    def _require_quality(self) -> Self:
        if self.face and not self.quality:
            raise ValueError("the face is weighed by its quality, so switch off both or neither")
        return self


class TokenAttention(nn.Module):
    """Learned positions, a class token and one attention, with no residual, normalisation or feed-forward layer."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.attention = nn.MultiheadAttention(width, _HEADS, batch_first=True)

    def forward(self, steps: Tensor, present: Tensor | None, queries: slice) -> Tensor:
        """The outputs at `queries`, where the class token is number 0."""
        placed = steps + self.positions[: steps.shape[1]]
        tokens = torch.cat([self.class_token.expand(len(steps), -1, -1), placed], dim=1)
        ignored = None if present is None else nn.functional.pad(~present, (1, 0), value=False)
        return self.attention(tokens[:, queries], tokens, tokens, ignored, need_weights=False)[0]


class AudioBranch(nn.Module):
    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(Standardise("audio", inputs), nn.Linear(inputs, width), nn.ReLU())
        self.block = TokenAttention(WINDOW_FRAMES, width)
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, 1))

    def forward(self, audio: Stream) -> Tensor:
        """Logits, [batch, frames]."""
        steps = self.project(audio.values) * audio.present[..., None]
        windows = Windows(audio.present)
        attended = self.block(windows.split(steps), windows.split(audio.present), queries=slice(1, None))
        return self.classifier(windows.join(attended)).squeeze(-1)


class FaceBranch(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(Standardise("face", inputs), nn.Linear(inputs, width))
        self.no_face = nn.Parameter(torch.zeros(width))  # stands for the backbone's output on a blank crop
        self.block = TokenAttention(_SLOTS, width)
        self.levels = nn.Embedding(_QUALITY_LEVELS + 1, width)
        self.classifier = nn.Linear(2 * width, 1)

    def forward(self, face: Stream, quality: Tensor, wanted: Tensor) -> Tensor:
        """Logits, [batch, frames], where `wanted` is true; 0 elsewhere."""
        steps = self.project(face.values)
        logits = []
        for rows, frames in (part.T for part in wanted.nonzero().split(_FACE_WINDOWS_AT_ONCE)):
            slots, is_inside = _slots(frames, steps.shape[1])
            has_face = face.present[rows[:, None], slots] & is_inside
            windows = steps[rows[:, None], slots].where(has_face[..., None], self.no_face)
            summary = self.block(windows, None, queries=slice(1))[:, 0]
            level = self.levels((quality[rows, frames] * _QUALITY_LEVELS).long())
            logits.append(self.classifier(torch.cat([summary, level], dim=1)).squeeze(-1))
        return torch.zeros_like(quality).masked_scatter(wanted, torch.cat(logits).float())


class Quavf(Head):
    Settings = QuavfSettings
    positive_share: Tensor

    def __init__(self, settings: QuavfSettings, widths: Mapping[str, int]) -> None:
        super().__init__(settings, widths)
        self.audio = (
            AudioBranch(widths["audio"], settings.audio_width, settings.audio_dropout) if settings.audio else None
        )
        self.face = FaceBranch(widths["face"], settings.face_width) if settings.face else None
        self.register_buffer("positive_share", torch.tensor(0.5))

    def fit(self, data: UtteranceDataset) -> None:
        super().fit(data)
        self.positive_share.fill_(sum(example.label == 1 for example in data.examples) / len(data))

    def forward(self, batch: Batch) -> Tensor:
        if self.face is None:
            assert self.audio is not None
            return self.audio(batch["audio"])
        quality = window_quality(batch)
        if self.audio is None:
            return self.face(batch["face"], quality, batch.frames)
        seen, heard = self.face(batch["face"], quality, batch.frames & (quality > 0)), self.audio(batch["audio"])
        return torch.logit(quality * seen.sigmoid() + (1 - quality) * heard.sigmoid(), eps=1e-6)

    def loss(self, batch: Batch) -> Tensor:
        """The branches share no weights and each has its own loss, so they train as if apart."""
        losses = []
        if self.audio is not None:
            losses.append(self._balanced_loss(self.audio(batch["audio"]), batch.labels, batch.frames))
        if self.face is not None:
            quality = window_quality(batch)
            is_due = torch.arange(quality.shape[1], device=quality.device) % _TRAINING_STRIDE == 0
            wanted = batch.frames & is_due & (quality >= self.settings.min_quality)
            losses.append(self._balanced_loss(self.face(batch["face"], quality, wanted), batch.labels, wanted))
        return torch.stack(losses).sum()

    def _balanced_loss(self, logits: Tensor, labels: Tensor, frames: Tensor) -> Tensor:
        """Cross-entropy, with each class weighted by the other's share of the training utterances."""
        targets = labels[:, None].expand_as(logits)
        weights = (targets - self.positive_share).abs()
        losses = nn.functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="none")
        return masked_mean(losses, frames).mean()


def window_quality(batch: Batch) -> Tensor:
    """[batch, frames]: the mean confidence of each frame's 15 slots, in which an empty one counts as 0."""
    confidence = batch["quality"].extras["confidence"].clamp(0, 1) * batch["face"].present
    frame_count = confidence.shape[1]
    slots, is_inside = _slots(torch.arange(frame_count, device=confidence.device), frame_count)
    return (confidence[:, slots] * is_inside).mean(dim=-1)


def _slots(frames: Tensor, frame_count: int) -> tuple[Tensor, Tensor]:
    """The frame in each of these frames' slots, [frame, 15], and whether the batch reaches that far."""
    slots = frames[:, None] + _SLOT_FRAMES * (torch.arange(_SLOTS, device=frames.device) - _SLOTS // 2)
    return slots.clamp(0, frame_count - 1), (slots >= 0) & (slots < frame_count)
