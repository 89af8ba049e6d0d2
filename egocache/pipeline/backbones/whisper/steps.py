"""Whisper's decoder, a few tokens at a time, on thinned windows. transformers' own loop cannot weigh their tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Decoding:
    """One batch in progress. It keeps each layer's keys and values, as [2, batch, heads, tokens, dim]."""

    def __init__(self, decoder: Any, windows: Tensor, weights: Tensor) -> None:
        """Attention counts each token of `windows` [batch, tokens, width] `weights` [batch, tokens] times."""
        self._decoder = decoder
        self._bias = weights.log().to(windows.dtype)[:, None, None]
        self._of_sound = [_keys_and_values(layer.encoder_attn, windows) for layer in decoder.layers]
        self._of_text = [each[..., :0, :] for each in self._of_sound]

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows of the batch."""
        self._bias = self._bias[rows]
        self._of_sound, self._of_text = (
            [each.index_select(1, rows) for each in kind] for kind in (self._of_sound, self._of_text)
        )

    def after(self, tokens: Tensor) -> Tensor:
        """Takes the next tokens [batch, count], and gives the last one's state [batch, width]."""
        known, count = self._of_text[0].shape[-2], tokens.shape[1]
        is_earlier = torch.ones(count, known + count, dtype=torch.bool, device=tokens.device).tril(known)
        hidden = self._decoder.embed_tokens(tokens) + self._decoder.embed_positions.weight[known : known + count]
        for index, layer in enumerate(self._decoder.layers):
            normed = layer.self_attn_layer_norm(hidden)
            self._of_text[index] = torch.cat([self._of_text[index], _keys_and_values(layer.self_attn, normed)], dim=-2)
            hidden += _attend(layer.self_attn, normed, self._of_text[index], is_earlier)
            hidden += _attend(
                layer.encoder_attn, layer.encoder_attn_layer_norm(hidden), self._of_sound[index], self._bias
            )
            hidden += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        return self._decoder.layer_norm(hidden[:, -1])


def _by_head(attention: Any, projected: Tensor) -> Tensor:
    return projected.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)


def _keys_and_values(attention: Any, hidden: Tensor) -> Tensor:
    return torch.stack([_by_head(attention, project(hidden)) for project in (attention.k_proj, attention.v_proj)])


def _attend(attention: Any, hidden: Tensor, keys_and_values: Tensor, mask: Tensor) -> Tensor:
    query, (keys, values) = _by_head(attention, attention.q_proj(hidden)), keys_and_values
    return attention.out_proj(scaled_dot_product_attention(query, keys, values, mask).transpose(1, 2).flatten(2))
