"""RoBERTa with a classification head, its settings, and the plain transformers folder that it is saved as."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
import pydantic
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import one_hot

from egocache.pipeline.backbones.roberta import dialogue
from egocache.pipeline.backbones.roberta.dialogue import TURN_TYPES, Context, ContextSettings, ContextTokenizer
from egocache.pipeline.backbones.roberta.encoder import RobertaEncoder
from egocache.pipeline.builtin.roberta import CONFIG_KEY, ROBERTA, FineTuning, Roberta
from egocache.support.files import write_atomically, write_json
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
    def with_types(self) -> bool:
        """Whether tokens carry who spoke them. Switching the four special tokens off hides that too."""
        return self.speakers and self.tokens


class Classifier(nn.Module):
    def __init__(self, start: Roberta, settings: FineTuneSettings, tokenizer: ContextTokenizer) -> None:
        super().__init__()
        self._tokenizer, self._word_dropout = tokenizer, settings.word_dropout
        self.encoder = RobertaEncoder(
            start.files()["weights"],
            tokenizer,
            num_hidden_layers=min(settings.layers, start.config["num_hidden_layers"]),
            hidden_dropout_prob=settings.dropout,
            attention_probs_dropout_prob=settings.dropout,
        )
        config, embeddings = self.encoder.model.config, self.encoder.model.embeddings
        words, marks = embeddings.word_embeddings.weight, torch.tensor([*tokenizer.mark_ids.values()])
        embeddings.word_embeddings = _Shifted(words, torch.arange(len(words))[:, None] == marks)

        # RoBERTa has one token type. A copy for each turn type leaves its output as it was until training begins.
        config.type_vocab_size = len(TURN_TYPES) if settings.with_types else 1
        types, old_types = torch.arange(config.type_vocab_size), embeddings.token_type_embeddings.weight
        roles, ages = torch.tensor(TURN_TYPES)[types].T
        traits = torch.cat([one_hot(roles, len(dialogue.Role)), one_hot(ages, len(dialogue.Age)), one_hot(types)], 1)
        embeddings.token_type_embeddings = _Shifted(old_types[types % len(old_types)], traits)

        self.output = nn.Linear(config.hidden_size, 1)
        nn.init.zeros_(self.output.weight)

    def forward(self, contexts: Sequence[Context]) -> Tensor:
        """Logits [context]."""
        features = self.encoder([self._with_words_hidden(c) for c in contexts] if self.training else contexts)
        with torch.autocast(features.device.type, enabled=False):
            return self.output(features)[:, 0]

    def _with_words_hidden(self, context: Context) -> Context:
        """Masks random words. Otherwise the model memorises the sentences, and does not learn from who spoke them."""
        first, *inner, last = context.ids
        mask_id, marks = self._tokenizer.mask_id, self._tokenizer.mark_ids.values()
        draws = zip(inner, (torch.rand(len(inner)) < self._word_dropout).tolist(), strict=True)
        inner = [mask_id if is_hidden and token not in marks else token for token, is_hidden in draws]
        return context._replace(ids=(first, *inner, last))

    def new_parameters(self) -> set[Tensor]:
        return {*(each.shifts for each in self.modules() if isinstance(each, _Shifted)), *self.output.parameters()}

    def save(self, folder: Path, record: FineTuning) -> None:
        """Writes the encoder without the head. config.json comes last, so that no stage uses a partial folder."""
        model = self.encoder.model
        tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items() if not name.endswith(".shifts")}
        for name, each in model.named_modules():
            if isinstance(each, _Shifted):
                tensors[f"{name}.weight"] = (each.table + each.traits @ each.shifts.detach()).cpu()
        write_atomically(folder / "model.safetensors", safetensors.torch.save(tensors, {"format": "pt"}))
        write_atomically(folder / "tokenizer.json", self._tokenizer.tokenizer.to_str().encode())
        config = model.config.to_diff_dict() | {"architectures": ["RobertaModel"]}
        write_json(folder / "config.json", config | {CONFIG_KEY: msgspec.to_builtins(record)})


class _Shifted(nn.Module):
    """A frozen embedding table, with a learned shift for each trait that its rows can have.

    Rows that share a trait learn together, and the optimiser is spared the 39 million weights of the words.
    """

    table: Tensor  # [row, width]
    traits: Tensor  # [row, trait], 0 or 1

    def __init__(self, table: Tensor, traits: Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table.detach(), persistent=False)
        self.register_buffer("traits", traits.float(), persistent=False)
        self.shifts = nn.Parameter(torch.zeros(traits.shape[1], table.shape[1]))

    def forward(self, ids: Tensor) -> Tensor:
        with torch.autocast(ids.device.type, enabled=False):
            return self.table[ids] + self.traits[ids] @ self.shifts
