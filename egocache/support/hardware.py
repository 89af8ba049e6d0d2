"""Which device to compute on, and in which precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from egocache.support.errors import InputError

# All but cuDNN's, which builds a plan for each new shape, while nearly every batch here has its own length.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA when present, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index or "0").isdecimal()):
        raise InputError(f"--device {name}: choose auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"--device {name}: PyTorch sees {count} CUDA devices here. Try --device cpu.")
    return torch.device(name)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The type for matrix products. Emulated bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        # Tensor cores do float16 from Volta on, and it keeps three more bits than bfloat16.
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@contextmanager
def computing_in(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Matrix products and convolutions in `dtype`, and everything else in float32."""
    is_mixed = dtype != torch.float32
    with torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed), sdpa_kernel(_ATTENTION_KERNELS):
        yield


def training_dtype(device: torch.device, is_mixed: bool) -> torch.dtype:
    """Gradients underflow in the float16 that extraction uses on a GPU, so mixed means bfloat16, if it is native."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = fastest_dtype(device) == torch.bfloat16
    return torch.bfloat16 if is_mixed and is_native else torch.float32


def upload(values: npt.NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """To a GPU, this goes through pinned memory, and does not wait for the work that is queued there."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
