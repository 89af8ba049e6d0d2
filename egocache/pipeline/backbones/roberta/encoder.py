"""RoBERTa's last hidden state at the first token, which is what its classification head reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from egocache.pipeline.backbones.model_config import load_pretrained
from egocache.pipeline.backbones.roberta.dialogue import Context, ContextTokenizer
from egocache.support.errors import InputError
from egocache.support.hardware import upload


class RobertaEncoder(nn.Module):
    def __init__(self, weights: Path, tokenizer: ContextTokenizer, **config: Any) -> None:
        """Load the model, and add an embedding for each mark that it lacks. `config` overrides its config.json."""
        super().__init__()
        self.model = load_pretrained(transformers.RobertaModel, weights, add_pooling_layer=False, **config)
        known_count = tokenizer.tokenizer.get_vocab_size() - len(tokenizer.new_marks)
        table = self.model.embeddings.word_embeddings.weight.detach()[:known_count]
        if len(table) < known_count:
            raise InputError(f"{weights} has fewer words than the tokenizer.json beside it. Name a whole model.")
        table = torch.cat(
            [table, *(table[ids].mean(0, keepdim=True) for _, ids in sorted(tokenizer.new_marks.items()))]
        )
        self.model.embeddings.word_embeddings = nn.Embedding.from_pretrained(table)
        self.model.config.vocab_size = len(table)

    def forward(self, contexts: Sequence[Context]) -> Tensor:
        """The first token's state for each context, as [context, width]."""
        ids, types = (
            upload(pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-1), self.model.device)
            for rows in ([context.ids for context in contexts], [context.types for context in contexts])
        )
        is_token = ids >= 0
        hidden = self.model.embeddings(ids.where(is_token, self.model.config.pad_token_id), types.clamp(min=0))
        *layers, last = self.model.encoder.layer
        for layer in layers:
            hidden = _apply(layer, hidden, hidden, is_token)
        return _apply(last, hidden[:, :1], hidden, is_token)[:, 0]


def _apply(layer: Any, queries: Tensor, hidden: Tensor, is_token: Tensor) -> Tensor:
    """One encoder layer, for the tokens in `queries` only."""
    attention = layer.attention.self
    query, key, value = (
        projected.unflatten(-1, (attention.num_attention_heads, -1)).transpose(1, 2)
        for projected in (attention.query(queries), attention.key(hidden), attention.value(hidden))
    )
    dropout = attention.dropout.p * layer.training
    attended = scaled_dot_product_attention(query, key, value, is_token[:, None, None], dropout)
    hidden = layer.attention.output(attended.transpose(1, 2).flatten(2), queries)
    return layer.output(layer.intermediate(hidden), hidden)
