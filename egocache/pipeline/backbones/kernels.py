"""Transformer layers for inference, in the forms that are fastest on a CPU with AVX-512.

Anywhere else, a GPU included, their linear layers and attention are torch's own.
"""

from functools import cache
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

Module = TypeVar("Module", bound=nn.Module)

_CACHED_LOGITS = 1 << 21  # this many stay in a CPU's cache between the two products


class Block(nn.Module):
    """A transformer layer that normalises first, as CLIP's and Whisper's do. It adds to its input in place."""

    def __init__(
        self, project: nn.Module, head_count: int, after_attention: nn.Module, feed_forward: nn.Module
    ) -> None:
        """`project` gives the queries, keys and values side by side. It and `feed_forward` include their norms."""
        super().__init__()
        self.project, self.after_attention, self.feed_forward = project, after_attention, feed_forward
        self.head_count = head_count

    def forward(self, tokens: Tensor, kept: int | None = None, bias: Tensor | None = None) -> Tensor:
        """Gives only the first `kept` tokens. `bias` [batch, tokens, tokens] is added to attention's logits."""
        query, key, value = self.project(tokens).chunk(3, dim=-1)
        attended = _attend(query[:, :kept], key, value, self.head_count, None if bias is None else bias[:, :kept])
        tokens = tokens[:, :kept].add_(self.after_attention(attended))
        return tokens.add_(self.feed_forward(tokens))


def linear_with(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer: Any = nn.Linear(1, 1)
    layer.weight, layer.bias = (None if each is None else nn.Parameter(each.detach()) for each in (weight, bias))
    return layer


class _PackedLinear(nn.Module):
    """A linear layer whose weights are put into oneDNN's layout once. For `nn.Linear` that is done on every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach())
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._packed.dtype)
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")


@cache
def _has_fast_onednn() -> bool:
    """Whether the CPU has AVX-512 and `_PackedLinear` works. Its operators are not public, and may change."""
    layer, inputs = linear_with(torch.arange(6.0).view(2, 3), torch.ones(2)), torch.ones(1, 3)
    try:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported() and _PackedLinear(layer)(inputs).tolist() == [[4, 13]]
    except (AttributeError, RuntimeError):
        return False


def pack_linears(model: Module) -> Module:
    """Speed up a prepared model that only calls its linear layers, and never reads their weights."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and layer.weight.is_cpu and _has_fast_onednn():
            model.set_submodule(name, _PackedLinear(layer))
    return model


def _attend(query: Tensor, key: Tensor, value: Tensor, head_count: int, bias: Tensor | None) -> Tensor:
    """Multi-head attention on [batch, tokens, width]."""
    query, key, value = (each.unflatten(-1, (head_count, -1)).transpose(1, 2) for each in (query, key, value))
    if query.dtype == torch.bfloat16 and query.is_cpu and _has_fast_onednn():
        attended = _attend_in_products(query, key, value, bias)
    else:
        attended = scaled_dot_product_attention(query, key, value, None if bias is None else bias[:, None])
    return attended.transpose(1, 2).flatten(2)


def _attend_in_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """Attention as two matrix products. Those go to oneDNN, and take less than half the time of the fused kernel."""
    # Shifting every key alike changes no attention weight, and smaller logits lose less to rounding.
    query, key = query * query.shape[-1] ** -0.5, key - key.mean(dim=2, keepdim=True)
    attended = torch.empty_like(query)
    head_step = max(_CACHED_LOGITS // (query.shape[2] * key.shape[2]), 1)
    row_step = max(head_step // query.shape[1], 1)
    for row, head in product(range(0, len(query), row_step), range(0, query.shape[1], head_step)):
        rows = slice(row, row + row_step)
        part = rows, slice(head, head + head_step)
        logits = query[part] @ key[part].mT
        attended[part] = (logits if bias is None else logits.add_(bias[rows, None])).softmax(-1) @ value[part]
    return attended
