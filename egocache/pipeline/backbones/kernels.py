"""Linear layers and attention for inference, in the forms that are fastest on a CPU with AVX-512.

Anywhere else, a GPU included, they are torch's own.
"""

from itertools import product
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

Module = TypeVar("Module", bound=nn.Module)

_CACHED_LOGITS = 1 << 21  # this many stay in a CPU's cache between the two products


def _runs_on_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _PackedLinear(nn.Module):
    """Its weights are put into oneDNN's layout once, where `nn.Linear` has that done on every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach())
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            inputs.to(self._packed.dtype), self._packed, self._bias, "none", [], ""
        )


def pack_linears(model: Module) -> Module:
    """For a prepared model that only calls its linear layers, and never reads their weights."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and _runs_on_onednn(layer.weight):
                setattr(parent, name, _PackedLinear(layer))
    return model


def attend(query: Tensor, key: Tensor, value: Tensor, head_count: int, bias: Tensor | None = None) -> Tensor:
    """Multi-head attention on [batch, tokens, width]. `bias` is added to the logits: [batch, queries or 1, keys]."""
    query, key, value = (each.unflatten(-1, (head_count, -1)).transpose(1, 2) for each in (query, key, value))
    if query.dtype == torch.bfloat16 and _runs_on_onednn(query):
        attended = _attend_in_products(query, key, value, bias)
    else:
        attended = scaled_dot_product_attention(query, key, value, None if bias is None else bias[:, None])
    return attended.transpose(1, 2).flatten(2)


def _attend_in_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """Plain products go to oneDNN, which the fused kernel does not use: they take less than half of its time."""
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
