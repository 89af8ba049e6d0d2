"""Which device to compute on, and in which precision."""

import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from egocache.support import gpus
from egocache.support.errors import EgocacheError, InputError

# Every attention kernel but cuDNN's, which builds a plan for each new shape: nearly every batch has its own.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class DeviceError(EgocacheError):
    """A GPU that cannot compute. It is no fault of the clip or the run that was using it."""


def choose_device(name: str) -> torch.device:
    """The device that `--device` names, once a small operation has worked on it.

    `auto` is the GPU if there is one, and else the CPU. A GPU that cannot be used is an error, since the CPU could
    take days over the same job.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise InputError(f"--device {name}: choose auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if device.index and 0 < (count := torch.cuda.device_count()) <= device.index:
        raise InputError(f"--device {name}: PyTorch sees {count} CUDA devices here, numbered from 0.")
    with warnings.catch_warnings(record=True) as remarks:  # the error below says what they would
        warnings.simplefilter("always")
        fault = _fault_of(device)
    if not fault:
        return device
    if gpus.is_gpu_expected(any("too old" in str(text) for text in (fault, *(each.message for each in remarks)))):
        raise DeviceError(
            f"There is a GPU here, and PyTorch {torch.__version__} cannot use it: {fault}. {gpus.advice()} "
            "To compute on the CPU instead, pass --device cpu."
        )
    if name != "auto":
        raise InputError(f"--device {name}: PyTorch sees 0 CUDA devices here. Try --device cpu.")
    return torch.device("cpu")


def check_still_working(device: torch.device) -> None:
    """After some errors, CUDA refuses all further work from the process. This raises `DeviceError` if it does."""
    if device.type == "cuda" and (fault := _fault_of(device, ignoring=torch.OutOfMemoryError)):
        raise DeviceError(
            f"The GPU ({device}) has stopped working: {fault}. Finished work is kept, so run the same command again. "
            "If this repeats, try `egocache doctor` or another GPU."
        )


def _fault_of(device: torch.device, ignoring: type[Exception] | tuple[()] = ()) -> str | None:
    """Why a small operation fails on this GPU, or None if it works."""
    try:
        torch.ones(2, device=device).sum().item()
    except ignoring:
        pass
    except Exception as error:  # a build without CUDA raises AssertionError, and the others several kinds
        return re.split(r"\n|\. ", str(error).strip())[0].rstrip(".")
    return None


def device_name(device: torch.device) -> str:
    """The kind of device, such as `NVIDIA A100-SXM4-80GB` or `x86_64 CPU with AVX2`."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The type for matrix products. A CPU gets bfloat16 only if it is native, as emulating it is slow."""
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
    """The type for matrix products in training: bfloat16 where it is native. Gradients would underflow in float16."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = fastest_dtype(device) == torch.bfloat16
    return torch.bfloat16 if is_mixed and is_native else torch.float32


def upload(values: npt.NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy values to a device. A copy to a GPU goes through pinned memory, so it need not wait for queued work."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
