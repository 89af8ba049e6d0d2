"""What a head is. Subclass `Head` in a file named after the head, and write `forward`.

Training does the rest: batching, masks, early stopping, calibration, resuming and scoring.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pydantic
from pydantic import Field
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch, UtteranceDataset
from egocache.heads.layers import Standardise, masked_mean
from egocache.support.registry import Registry
from egocache.support.settings import Settings, suggest

_OFF = ("none", "false", "off", "")


@dataclass(frozen=True)
class Input:
    """Marks a setting as naming a stage: `audio: Annotated[str | None, Input()] = "whisper"`.

    The setting's name is the input's role, by which a batch is indexed. `none` switches it off.
    """

    alternatives: tuple[str, ...] = ()  # suggested when the cache lacks the default; never substituted
    training_only: bool = False  # given to `loss`, and not needed for scoring
    follows: str = ""  # a role whose backbone this one must share


class HeadSettings(Settings):
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {}

    preset: str = Field("default", description="A named set of values, which other settings override")
    epochs: int = Field(40, ge=1)
    patience: int = Field(10, ge=1, description="Stop after this many epochs with no gain on the tuning split")
    batch_size: int = Field(16, ge=1)
    learning_rate: float = Field(3e-4, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    max_gradient_norm: float = Field(1.0, gt=0)
    calibrate: bool = Field(True, description="Fit scores to probabilities on the tuning split")
    unknown_speakers: bool = Field(False, description='Also train on speaker "-1"')

    @classmethod
    def roles(cls) -> dict[str, Input]:
        fields = cls.model_fields.items()
        return {name: mark for name, field in fields for mark in field.metadata if isinstance(mark, Input)}

    def inputs(self) -> dict[str, str]:
        """The stage for each role that is in use."""
        return {role: stage for role in self.roles() if (stage := getattr(self, role))}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        preset = str(values.get("preset", "default"))
        if preset != "default" and preset not in cls.presets:
            raise ValueError(f"there is no preset '{preset}'. {suggest(preset, ['default', *cls.presets])}".rstrip("."))
        return {**cls.presets.get(preset, {}), **values}

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _switch_off(cls, value: object, info: pydantic.ValidationInfo) -> object:
        return None if info.field_name in cls.roles() and str(value).lower() in _OFF else value

    @pydantic.model_validator(mode="after")
    def _require_an_input(self) -> "HeadSettings":
        if self.roles() and not self.inputs():
            raise ValueError("every input is switched off")
        return self


class Head(nn.Module, ABC):
    Settings: ClassVar[type[HeadSettings]] = HeadSettings

    def __init__(self, settings: Any, widths: Mapping[str, int]) -> None:
        """`widths` has the feature size of each role in use."""
        super().__init__()
        self.settings = settings

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Logits of talking to the wearer: [batch] for utterances, or [batch, frames] for their frames."""

    def fit(self, data: UtteranceDataset) -> None:
        """Take statistics from the training utterances before the first step. Keep them in buffers."""
        for layer in self.modules():
            if isinstance(layer, Standardise):
                layer.fit(data)

    def loss(self, batch: Batch) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(per_utterance(self(batch), batch), batch.labels)


def per_utterance(logits: Tensor, batch: Batch) -> Tensor:
    """The mean of the frames' logits, as Ego4D's baseline takes over its chunks."""
    return logits if logits.ndim == 1 else masked_mean(logits, batch.frames)


HEADS = Registry("head", "egocache.heads.builtin", Head)  # type: ignore[type-abstract]
