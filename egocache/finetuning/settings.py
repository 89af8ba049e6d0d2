"""The settings of `finetune roberta`."""

import math
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from egocache.pipeline.backbones.roberta.dialogue import ContextSettings
from egocache.pipeline.builtin.roberta import ROBERTA
from egocache.support.markers import Earlier, Precision

# Section 3.1.2 gives the epochs alone; the rate and the dropout are usual ones for RoBERTa.
_PAPER = {
    "layers": 12,
    "speakers": False,
    "epochs": 5,
    "learning_rate": 2e-5,
    "dropout": 0.1,
    "word_dropout": 0,
    "unknown_speakers": True,
}
_ENOUGH_BATCHES = 250
_MOST_EPOCHS = 8


class FineTuneSettings(ContextSettings):
    preset: Literal["default", "paper"] = Field("default", description="Values that other settings override")
    model: str = Field(ROBERTA, description="The weights to start from")
    layers: int = Field(4, ge=1, description="Keep at most this many of the lowest layers")
    speakers: bool = Field(True, description="Learn an embedding of who spoke each token, and how long ago")
    epochs: int = Field(0, ge=0, description="0 chooses: one epoch, or up to 8 if one would be under 250 batches")
    batch_size: int = Field(32, ge=1, description="Utterances in a batch")
    learning_rate: float = Field(1e-5, gt=0, description="Peak learning rate of the pretrained weights")
    new_learning_rate: float = Field(4e-3, gt=0, description="Peak learning rate of the new tokens and layers")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's weight decay")
    dropout: float = Field(0, ge=0, lt=1, description="RoBERTa's own dropout")
    word_dropout: float = Field(0.15, ge=0, lt=1, description="The share of spoken tokens hidden in training")
    unknown_speakers: Annotated[bool, Earlier(False)] = Field(False, description='Also train on speaker "-1"')
    precision: Precision = "auto"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _PAPER | values if values.get("preset") == "paper" else values

    def for_size(self, utterance_count: int) -> Self:
        """These settings, with the number of epochs chosen for this many utterances."""
        enough = math.ceil(_ENOUGH_BATCHES * self.batch_size / utterance_count)
        return self.model_copy(update={"epochs": self.epochs or min(enough, _MOST_EPOCHS)})

    @property
    def context(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(ContextSettings.model_fields))

    @property
    def with_types(self) -> bool:
        """Whether tokens carry who spoke them. Switching the four special tokens off hides that too."""
        return self.speakers and self.tokens
