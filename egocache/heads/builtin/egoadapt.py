"""EgoAdapt: head pose, lips and audio, fused by cross-attention and told which faces are missing.

Equation and table numbers are the paper's. docs/egoadapt.md lists the departures from it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch, UtteranceDataset
from egocache.heads import layers
from egocache.heads.head import AS_IN_PAPERS, Head, HeadSettings, Input, MixedPrecision, PoolBatches
from egocache.heads.layers import WINDOW_FRAMES, Attention, SelfAttentionBlock, Standardise, Windows, masked_mean

_HEADS = 8
_AUDIO_STEPS = 1500  # in a window of 30 s (Table 2)
_PAIRS = ("pose", "lips"), ("lips", "audio"), ("audio", "pose")  # (queries, keys and values), section 3.5
_PAPER = {"pose": "sixdrepnet", "batch_size": 1, "mixed_precision": False, "learning_rate": 1e-5, "patience": 100}


class EgoAdaptSettings(HeadSettings):
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {"paper": AS_IN_PAPERS | _PAPER}

    pool_batches: PoolBatches = 128  # attention's cost is the square of the padded length
    mixed_precision: MixedPrecision = True

    audio: Annotated[str | None, Input(rate_hz=50)] = "whisper"
    noisy_audio: Annotated[str | None, Input(training_only=True, follows="audio", axes=2)] = "whisper-noisy"
    lips: Annotated[str | None, Input()] = "clip"
    pose: Annotated[str | None, Input(alternatives=("landmark-pose",), fallback="landmark-pose")] = "sixdrepnet"
    visual: bool = Field(True, description="False switches off both lips and pose")
    vstr: bool = Field(True, description="False switches off head pose, which leaves the paper's baseline")
    psa: bool = Field(True, description="False switches off noisy audio and its loss")
    psa_probability: float = Field(0.5, ge=0, le=1, description="How often an utterance is heard with noise")
    psa_weight: float = Field(0.1, ge=0, description="Weight of the distance between noisy and clean audio (Eq. 13)")
    width: int = Field(128, ge=_HEADS, multiple_of=_HEADS, description="Width of each stream's projection")
    cross_layers: int = Field(6, ge=1, description="Layers in each cross-attention")
    audio_dropout: float = Field(0.25, ge=0, lt=1, description="Dropout in the audio module")
    vmma: Literal["none", "fine", "coarse"] = Field("coarse", description="Flag missing faces by frame or utterance")
    vmma_threshold: Literal["adaptive"] | Annotated[float, Field(ge=0, le=1)] = Field(
        0.2, description="The share of missing faces that counts as severe, or adaptive for Eq. 16"
    )
    vmma_k: float = Field(0.0, description="Standard deviations above the mean share, for the adaptive threshold")
    focal_alpha: float = Field(0.25, gt=0, lt=1, description="Weight of the positives in the focal loss")
    focal_gamma: float = Field(2.0, ge=0, description="How strongly the focal loss discounts easy frames")

    def inputs(self) -> dict[str, str]:
        is_on = {"lips": self.visual, "pose": self.visual and self.vstr, "noisy_audio": self.psa and self.audio}
        return {role: stage for role, stage in super().inputs().items() if is_on.get(role, True)}


class TemporalModule(nn.Module):
    """Table 2: a projection, learned positions, perhaps a class token, and one layer of self-attention."""

    def __init__(self, role: str, inputs: int, settings: EgoAdaptSettings) -> None:
        super().__init__()
        is_audio = role == "audio"
        width, dropout = settings.width, settings.audio_dropout if is_audio else 0
        self.project = nn.Sequential(Standardise(role, inputs), nn.Dropout(dropout), nn.Linear(inputs, width))
        self.positions = nn.Parameter(0.02 * torch.randn(_AUDIO_STEPS if is_audio else WINDOW_FRAMES, width))
        self.class_token = None if is_audio else nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.block = SelfAttentionBlock(width, _HEADS, dropout)

    def forward(self, values: Tensor, present: Tensor, valid: Tensor) -> Tensor:
        length = values.shape[1]
        steps = self.project(values) * present[..., None] + self.positions[:length]
        if self.class_token is not None:
            steps = torch.cat([self.class_token.expand(len(steps), -1, -1), steps], dim=1)
            valid = nn.functional.pad(valid, (1, 0), value=True)
        return self.block(steps, valid)[:, -length:]


class EgoAdapt(Head):
    Settings = EgoAdaptSettings
    settings: EgoAdaptSettings
    threshold: Tensor

    def __init__(self, settings: EgoAdaptSettings, widths: Mapping[str, int]) -> None:
        super().__init__(settings, widths)
        width = settings.width
        roles = [role for role in ("audio", "lips", "pose") if role in widths]
        self.temporal = nn.ModuleDict({role: TemporalModule(role, widths[role], settings) for role in roles})
        self.pairs = [pair for pair in _PAIRS if set(pair) <= set(widths)]
        self.cross = nn.ModuleList(
            nn.ModuleList(Attention(width, _HEADS) for _ in range(settings.cross_layers)) for _ in self.pairs
        )
        # Lips first: they are present wherever there is a head crop, while a pose can fail on one.
        self.face_role = next((role for role in ("lips", "pose") if role in widths), None)
        self.has_prompt = settings.vmma != "none" and self.face_role is not None
        fused_width = 2 * width if self.has_prompt else width
        self.fusion = SelfAttentionBlock(fused_width, _HEADS)
        self.classifier = nn.Linear(fused_width, 1)
        fixed = settings.vmma_threshold
        self.register_buffer("threshold", torch.tensor(0.0 if fixed == "adaptive" else fixed))

    def fit(self, data: UtteranceDataset) -> None:
        super().fit(data)
        if self.settings.vmma_threshold == "adaptive" and self.face_role:
            shares = data.missing_shares(self.face_role)
            self.threshold.fill_(shares.mean() + self.settings.vmma_k * shares.std())  # Eq. 16

    def forward(self, batch: Batch) -> Tensor:
        """Logits, [batch, frames]."""
        return self.fuse({role: self.encode(role, batch) for role in self.temporal}, batch)

    def encode(self, role: str, batch: Batch) -> Tensor:
        """A role's temporal module, with its output on the frame grid: [batch, frames, width]."""
        windows, module, frames = Windows(batch.frames), self.temporal[role], batch.frames
        if role != "audio":
            face = layers.hold_on_frames(batch[role], frames.shape[1])
            return windows.join(module(windows.split(face.values), windows.split(face.present), windows.keys(frames)))
        audio = batch[role]
        values, present, frame = (windows.split(x, _AUDIO_STEPS) for x in (audio.values, audio.present, audio.frame))
        valid = windows.keys(audio.valid, _AUDIO_STEPS)
        z = module(values, present, valid)
        frame = frame - windows.first_frames(frame.device)
        return windows.join(layers.pool_on_frames(z, frame, valid, min(frames.shape[1], WINDOW_FRAMES)))

    def fuse(self, z: dict[str, Tensor], batch: Batch) -> Tensor:
        """From each role's encoding to logits, [batch, frames]."""
        windows = Windows(batch.frames)
        frames = windows.keys(batch.frames)
        z = {role: windows.split(steps) for role, steps in z.items()}
        attended = []
        for (query, context), cross in zip(self.pairs, self.cross, strict=True):
            steps = z[query]
            for layer in cross.children():
                steps = layer(steps, z[context], frames)  # Eq. 17
            attended.append(steps)
        fused = torch.stack(attended or list(z.values())).sum(dim=0)  # Eq. 18
        if self.face_role and self.has_prompt:
            has_face = layers.hold_on_frames(batch[self.face_role], batch.frames.shape[1]).present
            fused = torch.cat([fused, self.prompt(windows.split(has_face), frames)], dim=-1)
        return windows.join(self.classifier(self.fusion(fused, frames)).squeeze(-1).float())

    def prompt(self, has_face: Tensor, frames: Tensor) -> Tensor:
        """VMMA's prompt, [batch, frames, width], from two masks [batch, frames]."""
        width, missing = self.settings.width, (~has_face).float()
        if self.settings.vmma == "fine":
            return missing[..., None].expand(-1, -1, width)
        is_severe = masked_mean(missing, frames) >= self.threshold  # Eq. 14
        is_second_half = torch.arange(width, device=frames.device) >= width // 2
        return (is_severe[:, None] == is_second_half).float()[:, None].expand(-1, frames.shape[1], -1)  # Eq. 15

    def loss(self, batch: Batch) -> Tensor:
        """Focal loss on every frame and, with PSA, the distance between noisy and clean audio."""
        heard, is_noisy = self.add_noise(batch) if "noisy_audio" in batch.streams else (batch, None)
        z = {role: self.encode(role, heard) for role in self.temporal}
        alpha, gamma = self.settings.focal_alpha, self.settings.focal_gamma
        losses = layers.focal_loss(self.fuse(z, batch), batch.labels[:, None], alpha, gamma)
        if is_noisy is not None:
            distance = consistency(z["audio"], self._clean_target(batch))
            losses = losses + self.settings.psa_weight * is_noisy[:, None] * distance
        return masked_mean(losses, batch.frames).mean()

    def add_noise(self, batch: Batch) -> tuple[Batch, Tensor]:
        """The batch with a random noisy variant in place of some utterances' audio, and which those are."""
        clean, variants = batch["audio"], batch["noisy_audio"].values
        rows = torch.arange(len(variants), device=variants.device)
        noisy = variants[rows, :, torch.randint_like(rows, variants.shape[2])]
        is_noisy = torch.rand(len(rows), device=rows.device) < self.settings.psa_probability
        values = noisy.where(is_noisy[:, None, None], clean.values)
        return batch.replacing("audio", replace(clean, values=values)), is_noisy

    @torch.no_grad()
    def _clean_target(self, batch: Batch) -> Tensor:
        """Encodes the clean audio with no dropout and no gradient, so that it is never pulled towards the noisy."""
        module = self.temporal["audio"].eval()
        target = self.encode("audio", batch)
        module.train(self.training)
        return target


def consistency(noisy: Tensor, clean: Tensor) -> Tensor:
    """Eq. 13 for each frame, as a mean over features. It is normalised first, or shrinking both would satisfy it."""
    noisy, clean = (nn.functional.layer_norm(z, z.shape[-1:]) for z in (noisy, clean))
    return (noisy - clean).square().mean(dim=-1)
