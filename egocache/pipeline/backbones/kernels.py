"""Transformer layers for inference, in the forms that are fastest on an x86 CPU. Elsewhere they are torch's own."""

from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from scipy.linalg import hadamard
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from egocache.pipeline.backbones.runtime import Runtime
from egocache.support.digests import remembered_digest

# Made by scripts/calibrate_int8.py: for each layer to be rounded, its inputs' mean and spread, as [2, inputs].
CALIBRATIONS = Path(__file__).with_name("calibrations")
_GROUP = 32
_LARGEST_INPUT = 126  # not 127, which a division in bfloat16 could round up to 128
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


def pack_linears(model: nn.Module) -> Any:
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


class Int8Linear(nn.Module):
    """A linear layer in 8-bit integers, which a CPU multiplies at twice the rate of its fastest floats.

    Plain rounding would drown the small differences between one frame's lips and the next. So each input channel is
    centred and scaled by fixed statistics, as in SmoothQuant (Xiao et al., 2023). Groups of channels are then mixed by
    a Hadamard matrix, which spreads outliers, as in QuaRot (Ashkboos et al., 2024). Each token is rounded on its own
    scale, so a feature does not depend on its batch.
    """

    def __init__(self, linear: nn.Linear, calibration: Tensor, largest_weight: int) -> None:
        super().__init__()
        weight, dtype, (mean, spread) = linear.weight.float(), linear.weight.dtype, calibration.float()
        gain = (weight.square().mean(dim=0).sqrt() / spread).sqrt()
        self._gain, self._shift = gain.to(dtype), (-mean * gain).to(dtype)
        self._hadamard = torch.tensor(hadamard(_GROUP), dtype=dtype)
        # The weights and the bias undo what is done to the inputs.
        weight = weight / self._gain
        self._bias = (linear.bias - weight @ self._shift.float()).to(dtype)
        weight = _mix(weight, self._hadamard.float() / _GROUP)
        self._weight_step = weight.abs().amax(dim=1) / largest_weight
        codes = weight.div_(self._weight_step[:, None]).round_().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(codes, None)
        self._zero_points = torch.zeros(len(codes), dtype=torch.int64)
        self._offset = -128 * codes.sum(dim=1) * self._weight_step  # inputs are made unsigned by adding 128

    def forward(self, inputs: Tensor) -> Tensor:
        mixed = _mix(torch.addcmul(self._shift, inputs.to(self._gain.dtype), self._gain), self._hadamard)
        step = mixed.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-12) / _LARGEST_INPUT
        codes = mixed.div_(step).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        weight = self._packed, self._weight_step, self._zero_points, self._offset
        products = torch.ops.onednn.qlinear_pointwise(codes, 1.0, 0, *weight, 1.0, 0, step.dtype, "none", [], "")
        return torch.addcmul(self._bias, products, step, out=products)


def speed_up_linears(model: nn.Module, weights: Path, precision: str, runtime: Runtime) -> None:
    """Pack a prepared model's linear layers, in int8 if `precision` asks for it and `weights` have a calibration."""
    is_x86 = runtime.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    may_round = is_x86 and runtime.allows_int8 and precision in ("fast", "int8")
    if may_round and _largest_weight(runtime.dtype) >= (127 if precision == "fast" else 64):
        for path in CALIBRATIONS.glob(f"*-{remembered_digest(weights)}.safetensors"):
            calibration = load_file(path)
            for name, layer in list(model.named_modules()):
                if isinstance(layer, nn.Linear) and name in calibration:
                    model.set_submodule(name, Int8Linear(layer, calibration[name], _largest_weight(runtime.dtype)))
                    runtime.uses_int8 = True
    pack_linears(model)


def _mix(values: Tensor, matrix: Tensor) -> Tensor:
    return (values.reshape(-1, _GROUP) @ matrix).view(values.shape)


@cache
def _largest_weight(dtype: torch.dtype) -> int:
    """The largest weight with which `Int8Linear` is right on this CPU, or 0 if it does not work at all.

    It is 127 with VNNI. Without VNNI, the sum of two products saturates at 16 bits, so it is 64.
    """
    if dtype == torch.bfloat16 and not (_has_fast_onednn() and _largest_weight(torch.float32) == 127):
        return 0  # oneDNN would use its reference kernel, which passes this trial and is hundreds of times slower
    # After mixing, every weight and every input is as large as it can be.
    spikes = (torch.arange(64) % _GROUP == 0).to(dtype)
    linear = linear_with(spikes.clamp(min=1e-3).repeat(64, 1), torch.ones(64, dtype=dtype)).requires_grad_(False)
    for largest in 127, 64:
        with suppress(Exception):  # the operators are not public, and may change
            layer = Int8Linear(linear, torch.stack([torch.zeros(64), linear.weight[0].float()]), largest)
            with Runtime(torch.device("cpu"), dtype).inference():
                if (layer(spikes.float().repeat(2, 32, 1)) - 3).abs().max() < 0.1:
                    return largest
    return 0
