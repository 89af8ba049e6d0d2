"""Which device to compute on, and in which precision."""

import torch

from egocache.support.errors import InputError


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
