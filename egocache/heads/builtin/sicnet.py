"""SICNet: the last seconds of dialogue, fused by self-attention with the faces, bodies and places of all in view.

Section and table numbers are the paper's. docs/sicnet.md lists the departures from it.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch
from egocache.cache_schema.views import View
from egocache.heads.head import AS_IN_PAPERS, BatchSize, Head, HeadSettings, Input
from egocache.heads.layers import SelfAttentionBlock, Standardise, masked_mean

_HEADS = 8
_PROJECTION_WIDTH = 128  # of the location and body embeddings, section 2.2
_VISUAL_EXTRAS = {"face": ("quality",), "location": ("box",), "body": ()}
_PAPER = {"face": "magface", "epochs": 50, "patience": 50, "learning_rate": 5e-5, "width": 768, "dropout": 0}


class SICNetSettings(HeadSettings):
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {"paper": AS_IN_PAPERS | _PAPER}

    text: Annotated[str | None, Input(marks_wearer=True)] = "roberta"
    face: Annotated[str | None, Input(alternatives=("clip-face",), fallback="clip-face")] = "magface"
    location: Annotated[str | None, Input()] = "body"
    body: Annotated[str | None, Input()] = "body"
    visual: bool = Field(True, description="False switches off face, location and body")
    visual_context_s: float = Field(10, ge=1, le=600, description="Seconds of video to read, up to the utterance's end")
    visual_rate_hz: float = Field(2, ge=0.1, le=30, description="Steps a second at which the video is read")
    width: int = Field(128, ge=_HEADS, multiple_of=_HEADS, description="Width at which the branches are fused")
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout before and in the fusion")
    batch_size: BatchSize = 64

    def inputs(self) -> dict[str, str]:
        return {role: stage for role, stage in super().inputs().items() if self.visual or role == "text"}

    def view(self, role: str) -> View:
        if role == "text":
            return View(pool="mean")
        return View(self.visual_context_s, "all", self.visual_rate_hz, extras=_VISUAL_EXTRAS[role])


class VisualContext(nn.Module):
    """Section 2.2. The projections are linear, so people are averaged before them, which costs less."""

    def __init__(self, settings: SICNetSettings, widths: Mapping[str, int]) -> None:
        super().__init__()
        steps = settings.view("body").step_count()
        embeddings = [role for role in ("face", "body") if role in widths]
        self.standardise = nn.ModuleDict({role: Standardise(role, widths[role]) for role in embeddings})
        sizes = {role: 4 if role == "location" else widths[role] for role in ("location", "body") if role in widths}
        self.project = nn.ModuleDict({role: nn.Linear(steps * size, _PROJECTION_WIDTH) for role, size in sizes.items()})
        self.width = widths.get("face", 0) + _PROJECTION_WIDTH * len(self.project)

    def forward(self, batch: Batch) -> Tensor:
        """[batch, width]. With nobody in view, it is the projections' biases beside a face of zeros."""
        parts = []
        if "face" in self.standardise:
            faces = batch["face"]
            step = faces.extras["quality"].where(faces.present, -torch.inf).argmax(dim=2)  # each person's best face
            best = faces.values.take_along_dim(step[..., None, None], dim=2).squeeze(2)
            parts.append(masked_mean(self.standardise["face"](best), faces.present.any(dim=2)))
        for role, project in self.project.items():
            stream = batch[role]
            steps = stream.extras["box"] if role == "location" else self.standardise[role](stream.values)
            sequences = steps.where(stream.present[..., None], 0).flatten(2)  # zeros for a missing box, as in the paper
            parts.append(project(masked_mean(sequences, stream.present.any(dim=2))))
        return torch.cat(parts, dim=1)


class SICNet(Head):
    Settings = SICNetSettings
    needs_context = True

    def __init__(self, settings: SICNetSettings, widths: Mapping[str, int]) -> None:
        super().__init__(settings, widths)
        self.text = Standardise("text", widths["text"]) if "text" in widths else None
        self.visual = VisualContext(settings, widths) if widths.keys() - {"text"} else None
        sizes = {"text": widths.get("text"), "visual": self.visual.width if self.visual else None}
        self.embed = nn.ModuleDict()
        for branch, size in sizes.items():
            if size:
                self.embed[branch] = nn.Sequential(nn.Dropout(settings.dropout), nn.Linear(size, settings.width))
        # A single token gives attention nothing to weigh. With this one, a branch alone meets the same network.
        self.class_token = nn.Parameter(0.02 * torch.randn(settings.width))
        self.fusion = SelfAttentionBlock(settings.width, _HEADS, settings.dropout)
        self.classifier = nn.Linear(settings.width, 1)  # its sigmoid is the softmax of two classes

    def forward(self, batch: Batch) -> Tensor:
        tokens = [self.class_token.expand(len(batch.ids), -1)]
        if self.text:
            text = batch["text"]
            tokens.append(self.embed["text"](masked_mean(self.text(text.values), text.present)))
        if self.visual:
            tokens.append(self.embed["visual"](self.visual(batch)))
        stacked = torch.stack(tokens, dim=1)
        fused = self.fusion(stacked, stacked.new_ones(stacked.shape[:2], dtype=torch.bool))  # section 2.3
        return self.classifier(fused.mean(dim=1)).squeeze(-1)
