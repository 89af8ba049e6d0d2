"""Which device to compute on, and in which precision."""

import os
import platform
import re
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from egocache.support.errors import EgocacheError, InputError

# Every attention kernel but cuDNN's, which builds a plan for each new shape: nearly every batch has its own.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID", "_CONDOR_SLOT")
# For each CUDA build of PyTorch, the oldest driver and the range of compute capabilities. PyPI has the first.
_BUILDS = {"13.0": (580, 7.5, 12.1), "12.6": (525, 5.0, 9.0)}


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
    with warnings.catch_warnings(action="ignore"):  # the error below says what they would
        if not (fault := _fault_of(device)):
            return device
        if _is_gpu_expected(fault):
            raise DeviceError(
                f"There is a GPU here, and PyTorch {torch.__version__} cannot use it: {fault}. {_advice()} "
                "To compute on the CPU instead, pass --device cpu."
            )
    if name != "auto":
        raise InputError(f"--device {name}: PyTorch sees 0 CUDA devices here. Try --device cpu.")
    return torch.device("cpu")


def check_still_working(device: torch.device) -> None:
    """After some errors, CUDA refuses all further work from the process. This raises `DeviceError` if it does."""
    if device.type == "cuda" and (fault := _fault_of(device)) and "out of memory" not in fault:
        raise DeviceError(
            f"The GPU ({device}) has stopped working: {fault}. Finished work is kept, so run the same command again. "
            "If this repeats, try `egocache doctor` or another GPU."
        )


def _fault_of(device: torch.device) -> str | None:
    """Why a small operation fails on this GPU, or None if it works."""
    try:
        torch.ones(2, device=device).sum().item()
    except Exception as error:  # a build without CUDA raises AssertionError, and the others several kinds
        return re.split(r"\n|\. ", str(error).strip())[0].rstrip(".")
    return None


def _is_gpu_expected(fault: str) -> bool:
    """Whether this process was meant to have a GPU, although PyTorch cannot compute on one."""
    is_a_job = any(name in os.environ for name in _JOB_VARIABLES)  # schedulers set the variable if they give a GPU
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "" if is_a_job else "all")
    if visible.strip().lower() in ("", "-1", "none", "nodevfiles"):
        return False
    if torch.cuda.device_count():
        return True
    listing = _nvidia_smi("-L")
    return bool(re.search(r"^GPU \d|version mismatch", listing, re.MULTILINE)) if listing else "too old" in fault


def _advice() -> str:
    """What to install or check, from the GPU and driver that `nvidia-smi` reports."""
    listing = _nvidia_smi("--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")
    pip = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl"
    install = {build: f"`{pip}/cu{build.replace('.', '')}`" for build in _BUILDS}
    if "version mismatch" in listing:
        return "NVIDIA's driver was updated while it was loaded. Restart the machine."
    if not (gpu := re.search(r"^(.+), (\d+)[\d.]*, (\d+\.\d)$", listing, re.MULTILINE)):
        return f"For a V100 or older GPU, or a driver before 580, run {install['12.6']}; otherwise {install['13.0']}."
    found = f"This is {gpu[1]} (compute capability {gpu[3]}) with driver {gpu[2]}."
    suitable = [build for build, (_, oldest, newest) in _BUILDS.items() if oldest <= float(gpu[3]) <= newest]
    usable = [build for build in suitable if int(gpu[2]) >= _BUILDS[build][0]]
    if torch.version.cuda in usable:
        return f"{found} This build suits it, so see whether `nvidia-smi` shows it full, in use or faulty."
    if usable:
        return f"{found} Install the build for it: {install[usable[0]]}."
    if suitable:
        return f"{found} Update the driver to {_BUILDS[suitable[-1]][0]}, then run {install[suitable[-1]]}."
    return f"{found} See https://pytorch.org/get-started for a build that supports it."


def _nvidia_smi(*options: str) -> str:
    """What it prints, or nothing if it is not installed or does not answer."""
    try:
        result = subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout + result.stderr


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
    try:  # the second is false where ONEDNN_MAX_CPU_ISA forbids these instructions
        is_native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    except (AttributeError, RuntimeError):  # neither is public, so another torch may lack them
        is_native = False
    return torch.bfloat16 if is_native else torch.float32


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
