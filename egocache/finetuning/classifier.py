"""RoBERTa with a classification head, and the plain transformers folder that it is saved as."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

from egocache.finetuning.settings import FineTuneSettings
from egocache.pipeline.backbones.context_tokens import Context, ContextTokenizer
from egocache.pipeline.backbones.roberta import RobertaEncoder
from egocache.pipeline.dialogue import Role
from egocache.pipeline.finetuned import CONFIG_KEY, FineTuning
from egocache.pipeline.stages.roberta import Roberta
from egocache.support.files import write_atomically, write_json


class Classifier(nn.Module):
    def __init__(self, start: Roberta, settings: FineTuneSettings, tokenizer: ContextTokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self.encoder = RobertaEncoder(
            start.files()["weights"],
            tokenizer,
            num_hidden_layers=min(settings.layers, start.config["num_hidden_layers"]),
            hidden_dropout_prob=settings.dropout,
            attention_probs_dropout_prob=settings.dropout,
        )
        config, embeddings = self.encoder.model.config, self.encoder.model.embeddings
        self._words = embeddings.word_embeddings = _LearnedMarks(
            embeddings.word_embeddings, [*tokenizer.mark_ids.values()]
        )
        # RoBERTa has one token type. A copy for each role leaves its output as it was until training begins.
        config.type_vocab_size = len(Role) if settings.with_roles else 1
        types = embeddings.token_type_embeddings.weight.detach()
        types = types[torch.arange(config.type_vocab_size) % len(types)]
        self._roles = embeddings.token_type_embeddings = nn.Embedding.from_pretrained(types, freeze=False)
        self.output = nn.Linear(config.hidden_size, 1)
        nn.init.zeros_(self.output.weight)

    def forward(self, contexts: Sequence[Context]) -> Tensor:
        """Logits [context]."""
        features = self.encoder(contexts)
        with torch.autocast(features.device.type, enabled=False):
            return self.output(features)[:, 0]

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def new_parameters(self) -> set[Tensor]:
        return {self._words.shift.weight, self._roles.weight, *self.output.parameters()}

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Set every trained parameter."""
        with torch.no_grad():
            for name, parameter in self.trained().items():
                parameter.copy_(tensors[name])

    def save(self, folder: Path, record: FineTuning) -> None:
        """Without the head. config.json is written last, so no stage can use a part of the folder."""
        model = self.encoder.model
        tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items() if "word_embeddings" not in name}
        tensors["embeddings.word_embeddings.weight"] = self._words.merged().cpu()
        write_atomically(folder / "model.safetensors", safetensors.torch.save(tensors, {"format": "pt"}))
        write_atomically(folder / "tokenizer.json", self._tokenizer.tokenizer.to_str().encode())
        config = model.config.to_diff_dict() | {"architectures": ["RobertaModel"]}
        write_json(folder / "config.json", config | {CONFIG_KEY: msgspec.to_builtins(record)})


class _LearnedMarks(nn.Module):
    """A word table in which the marks alone are trained. The whole one would be most of the optimiser's work."""

    slot: Tensor

    def __init__(self, table: nn.Embedding, mark_ids: list[int]) -> None:
        super().__init__()
        self.table = table.requires_grad_(False)
        self.shift = nn.Embedding(1 + len(mark_ids), table.embedding_dim, padding_idx=0)
        nn.init.zeros_(self.shift.weight)
        self.register_buffer("slot", torch.zeros(table.num_embeddings, dtype=torch.long))
        self.slot[mark_ids] = 1 + torch.arange(len(mark_ids))

    def forward(self, ids: Tensor) -> Tensor:
        return self.table(ids) + self.shift(self.slot[ids])

    @torch.no_grad()
    def merged(self) -> Tensor:
        return self(torch.arange(len(self.slot), device=self.slot.device))
