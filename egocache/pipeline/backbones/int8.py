"""Linear layers whose products are in 8-bit integers, which a CPU computes at twice the rate of its fastest floats.

Plain rounding would drown the small differences between one frame's lips and the next. So each input channel is first
centred and scaled by statistics that come with egocache, as in SmoothQuant (Xiao et al., 2023). Groups of channels are
then mixed by a Hadamard matrix, which spreads outliers, as in QuaRot (Ashkboos et al., 2024). Each token is rounded on
its own scale, so a feature does not depend on its batch.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from scipy.linalg import hadamard
from torch import Tensor, nn

from egocache.pipeline.backbones.runtime import Runtime
from egocache.support.digests import remembered_digest

# Made by scripts/calibrate_int8.py: for each layer to be rounded, its inputs' mean and spread, as [2, inputs].
CALIBRATIONS = Path(__file__).with_name("calibrations")

_GROUP = 32
_LARGEST_INPUT = 126  # not 127, which a division in bfloat16 could round up to 128


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        weight, dtype = linear.weight.float(), linear.weight.dtype
        gain = (weight.square().mean(dim=0).sqrt() / spread.float()).sqrt()
        self._gain, self._shift = gain.to(dtype), (-mean * gain).to(dtype)
        self._hadamard = torch.tensor(hadamard(_GROUP), dtype=dtype)
        # The weights and the bias undo what is done to the inputs.
        weight = weight / self._gain
        self._bias = (linear.bias - weight @ self._shift.float()).to(dtype)
        weight = _mix(weight, self._hadamard.float() / _GROUP)
        self._weight_step = weight.abs().amax(dim=1) / _largest_weight()
        self._packed = torch.ops.onednn.qlinear_prepack(
            codes := weight.div_(self._weight_step[:, None]).round_().to(torch.int8), None
        )
        self._offset = -128 * codes.sum(dim=1) * self._weight_step  # inputs are made unsigned by adding 128

    def forward(self, inputs: Tensor) -> Tensor:
        mixed = _mix(torch.addcmul(self._shift, inputs.to(self._gain.dtype), self._gain), self._hadamard)
        step = mixed.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-12) / _LARGEST_INPUT
        codes = mixed.div_(step).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        products = _multiply(codes, self._packed, self._weight_step, self._offset, step.dtype)
        return torch.addcmul(self._bias, products, step, out=products)


def round_linears(model: nn.Module, weights: Path, precision: str, runtime: Runtime) -> None:
    """Turn a prepared model's layers to int8, if `precision` asks for it and these weights have a calibration."""
    if not (runtime.allows_int8 and runtime.device.type == "cpu" and precision in ("fast", "int8")):
        return
    if not _largest_weight() or (precision == "fast" and _largest_weight() < 127):
        return
    for path in CALIBRATIONS.glob(f"*-{remembered_digest(weights)}.safetensors"):
        calibration = load_file(path)
        for name, layer in list(model.named_modules()):
            if name in calibration:
                model.set_submodule(name, Int8Linear(layer, *calibration[name]))
                runtime.uses_int8 = True


def _mix(values: Tensor, matrix: Tensor) -> Tensor:
    return (values.reshape(-1, _GROUP) @ matrix).view(values.shape)


def _multiply(codes: Tensor, packed: Any, scale: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    """`codes @ weight.T * scale + offset`."""
    zeros = torch.zeros(len(scale), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, 0, packed, scale, zeros, offset, 1.0, 0, dtype, "none", [], ""
    )


@cache
def _largest_weight() -> int:
    """The largest weight whose products come out exact here, or 0 if int8 does not work.

    It is 127 with VNNI. Without VNNI, the sum of two products saturates at 16 bits, so it is 64.
    """
    inputs, ones = torch.full((64, 64), 255, dtype=torch.uint8), torch.ones(64)
    # The operators are not public, and may change. On other CPUs than these they are slower than floats.
    for largest in (127, 64) if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else ():
        try:
            packed = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), largest, dtype=torch.int8), None)
            if (_multiply(inputs, packed, ones, ones, torch.float32) == 64 * 255 * largest + 1).all():
                return largest
        except (AttributeError, RuntimeError):
            break
    return 0
