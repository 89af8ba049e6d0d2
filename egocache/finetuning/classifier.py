"""RoBERTa with a classification head, and the plain transformers folder that it is saved as."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from egocache.finetuning.settings import FineTuneSettings
from egocache.pipeline.backbones.roberta.context_tokens import Context, ContextTokenizer
from egocache.pipeline.backbones.roberta.dialogue import TURN_TYPES, Age, Role
from egocache.pipeline.backbones.roberta.encoder import RobertaEncoder
from egocache.pipeline.backbones.roberta.finetuned import CONFIG_KEY, FineTuning
from egocache.pipeline.builtin.roberta import Roberta
from egocache.support.files import write_atomically, write_json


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
        traits = torch.cat([one_hot(roles, len(Role)), one_hot(ages, len(Age)), one_hot(types)], dim=1)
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
