"""Choosing a device on machines whose GPU is absent, hidden or unusable."""

import os
import warnings
from pathlib import Path

import pytest
import torch
from simulated_gpu import simulated_gpu

from egocache.support.errors import InputError
from egocache.support.hardware import DeviceError, choose_device

OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")
NO_KERNEL = torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nSearch")
CPU_BUILD = AssertionError("Torch not compiled with CUDA enabled")
BUSY = torch.AcceleratorError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what `nvidia-smi` reports, and how PyTorch fails on the GPU."""

    def set_up(gpu, error, build="13.0"):
        def fail():
            warnings.warn("CUDA initialization failed", stacklevel=1)
            raise error

        listing = f"GPU 0: {gpu}" if gpu and "," in gpu else gpu
        if gpu:
            script = f'#!/bin/sh\nif [ "$1" = -L ]; then echo "{listing}"; else echo "{gpu}"; fi\n'
            Path("nvidia-smi").write_text(script)
            Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch, "ones", lambda *_, **__: fail())
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.version, "cuda", build)

    for name in [name for name in os.environ if name.startswith(("CUDA_VISIBLE", "SLURM", "PBS", "LSB", "SGE"))]:
        monkeypatch.delenv(name)
    return set_up


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:1"])
@pytest.mark.parametrize(
    ("gpu", "error", "build", "expected"),
    [
        ("NVIDIA A100, 535.104.05, 8.0", OLD_DRIVER, "13.0", "too old.*A100.*driver 535.*whl/cu126"),
        ("Tesla V100, 580.65.06, 7.0", NO_KERNEL, "13.0", "no kernel image.*V100.*whl/cu126"),
        ("NVIDIA H100, 580.65.06, 9.0", CPU_BUILD, None, "not compiled with CUDA.*whl/cu130"),
        ("NVIDIA RTX 5090, 570.86.16, 12.0", OLD_DRIVER, "13.0", "Update the driver to 580.*whl/cu130"),
        ("NVIDIA H100, 580.65.06, 9.0", BUSY, "13.0", "busy or unavailable.*This build suits it"),
        ("Failed to initialize NVML: Driver/library version mismatch", BUSY, "13.0", "Restart the machine"),
        (None, OLD_DRIVER, "13.0", "too old.*whl/cu126"),
    ],
)
def test_an_unusable_gpu_is_an_error_with_its_cause_and_fix(machine, name, gpu, error, build, expected):
    machine(gpu, error, build)
    with pytest.raises(DeviceError, match=f"{expected}.*--device cpu"):
        choose_device(name)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("gpu", "environment"),
    [
        (None, {}),
        ("No devices were found", {}),
        ("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", {}),
        ("Tesla V100, 535.1, 7.0", {"CUDA_VISIBLE_DEVICES": ""}),
        ("Tesla V100, 535.1, 7.0", {"CUDA_VISIBLE_DEVICES": "-1"}),
        ("Tesla V100, 535.1, 7.0", {"SLURM_JOB_ID": "7"}),
        ("Tesla V100, 535.1, 7.0", {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "NoDevFiles"}),
    ],
)
def test_no_gpu_or_a_hidden_one_means_the_cpu(machine, monkeypatch, gpu, environment):
    machine(gpu, CPU_BUILD, None)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="sees 0 CUDA devices"):
        choose_device("cuda")


def test_a_job_that_was_given_a_gpu_must_be_able_to_use_it(machine, monkeypatch):
    machine("Tesla V100, 535.1, 7.0", NO_KERNEL)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(DeviceError):
        choose_device("auto")


def test_a_working_gpu_is_chosen_and_wrong_names_are_refused():
    with simulated_gpu():
        assert choose_device("auto").type == "cuda"
        for name in "cuda:1", "cuda:", "cuda:01", "cuda:٣", "gpu", "":
            with pytest.raises(InputError, match="--device"):
                choose_device(name)
