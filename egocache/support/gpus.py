"""Tells a machine that has no GPU from one whose GPU PyTorch cannot use, and says how to fix the second."""

import os
import re
import subprocess
from typing import NamedTuple

import torch

_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID", "_CONDOR_SLOT")
_NO_DEVICES = ("", "-1", "none", "nodevfiles")  # values of CUDA_VISIBLE_DEVICES; Slurm sets the last


class _Build(NamedTuple):
    cuda: str
    oldest_driver: int
    capabilities: tuple[float, float]  # the oldest and newest GPUs that it runs on


_BUILDS = (_Build("13.0", 580, (7.5, 12.1)), _Build("12.6", 525, (5.0, 9.0)))  # PyPI has the first


def is_gpu_expected(driver_is_too_old: bool) -> bool:
    """Whether this process was meant to have a GPU, although PyTorch cannot compute on one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and any(name in os.environ for name in _JOB_VARIABLES):
        return False  # schedulers set the variable for the jobs that they give a GPU
    if visible is not None and visible.strip().lower() in _NO_DEVICES:
        return False
    if torch.cuda.is_available() or torch.cuda.device_count():
        return True
    listing = _nvidia_smi("-L")
    return driver_is_too_old if listing is None else bool(re.search(r"^GPU \d|version mismatch", listing, re.MULTILINE))


def advice() -> str:
    """What to install or check, from the GPU and driver that `nvidia-smi` reports."""
    listing = _nvidia_smi("--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader") or ""
    if "version mismatch" in listing:
        return "NVIDIA's driver was updated while it was loaded. Restart the machine."
    if not (gpu := re.search(r"^(.+), (\d+)[\d.]*, (\d+\.\d)$", listing, re.MULTILINE)):
        newer, older = map(_install_command, _BUILDS)
        return f"For a V100 or older GPU, or a driver older than 580, run `{older}`; otherwise `{newer}`."
    name, driver, capability = gpu[1], int(gpu[2]), float(gpu[3])
    found = f"This is {name} (compute capability {capability}) with driver {driver}."
    suitable = [build for build in _BUILDS if build.capabilities[0] <= capability <= build.capabilities[1]]
    if not suitable:
        return f"{found} See https://pytorch.org/get-started for a build that supports it."
    if not (usable := [build for build in suitable if driver >= build.oldest_driver]):
        return (
            f"{found} Update the driver to {suitable[-1].oldest_driver}, then run `{_install_command(suitable[-1])}`."
        )
    if any(build.cuda == torch.version.cuda for build in usable):
        return f"{found} This build suits it, so see whether `nvidia-smi` shows it full, in use or faulty."
    return f"{found} Install the build for it: `{_install_command(usable[0])}`."


def _install_command(build: _Build) -> str:
    index = f"https://download.pytorch.org/whl/cu{build.cuda.replace('.', '')}"
    return f"pip install --force-reinstall torch torchvision --index-url {index}"


def _nvidia_smi(*options: str) -> str | None:
    """What it prints, or None if it is not installed or does not answer."""
    try:
        result = subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout + result.stderr
