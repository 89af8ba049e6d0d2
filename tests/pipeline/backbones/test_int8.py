"""Linear layers in int8, and when they are used."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import SHARED, cosines, needs_shared, one_clip, only_features

import egocache
from egocache.pipeline.backbones.kernels import CALIBRATIONS, Int8Linear
from egocache.pipeline.backbones.weights import CLIP_VIT_B32, ROBERTA_BASE, WHISPER_SMALL

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="int8 is for x86 CPUs"
)

CHOICES = """
import sys
import torch
from safetensors.torch import save_file
from egocache.pipeline.backbones import kernels
from egocache.pipeline.backbones.runtime import Runtime
from egocache.support.digests import digest_file

kernels.CALIBRATIONS = type(kernels.CALIBRATIONS).cwd()
(weights := kernels.CALIBRATIONS / "weights").write_text("any")
save_file({"0": torch.ones(2, 32)}, f"own-{digest_file(weights)}.safetensors")

def choice(precision, allows_int8=True, dtype=torch.float32):
    runtime = Runtime(torch.device("cpu"), dtype, allows_int8=allows_int8)
    model = runtime.prepare(torch.nn.Sequential(torch.nn.Linear(32, 8)))
    expected = model(inputs := torch.randn(4, 32, dtype=dtype))
    kernels.speed_up_linears(model, weights, precision, runtime)
    with runtime.inference():
        torch.testing.assert_close(model(inputs), expected, atol=0.1, rtol=0)
    return runtime.precision

if "other operators" in sys.argv:
    torch.ops.onednn.qlinear_prepack = torch.ops.mkldnn._is_mkldnn_bf16_supported = torch.ops.aten.relu
print(choice("fast"), choice("int8"), choice("int8", dtype=torch.bfloat16))
print(choice("auto"), choice("int8", allows_int8=False))
"""


@pytest.mark.parametrize(
    ("torch_has", "asked_for"), [("the usual", ["int8", "bfloat16"]), ("other operators", ["float32", "bfloat16"])]
)
def test_without_vnni_int8_must_be_asked_for_and_a_torch_with_other_operators_does_without(torch_has, asked_for):
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run([sys.executable, "-c", CHOICES, torch_has], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["float32", *asked_for, "float32", "float32"], result.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_small_changes_survive_large_means_and_outliers_whatever_the_batch(dtype):
    torch.manual_seed(0)
    linear, mean, spread = torch.nn.Linear(128, 64), torch.randn(128), torch.randn(128).exp()
    inputs = mean + spread * torch.randn(2, 20, 128)
    inputs[0, 0, 5] = 1e4
    inputs[0, 1] = mean  # nothing is left to round
    expected = linear(inputs)
    layer = Int8Linear(linear.to(dtype), torch.stack([mean, spread]), largest_weight=64)
    found = layer(inputs)
    assert found.dtype == dtype
    error = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < 0.03
    assert torch.equal(layer(inputs[1:, 3:4]), found[1:, 3:4])


def test_each_calibration_is_of_a_default_models_pinned_weights():
    pinned = {list(model.digests.values())[1] for model in (CLIP_VIT_B32, WHISPER_SMALL, ROBERTA_BASE)}
    assert {path.stem.partition("-")[2] for path in CALIBRATIONS.iterdir()} == pinned


@needs_shared
def test_clip_in_int8_keeps_the_motion_of_real_lips(tmp_path):
    egocache.ingest(one_clip(tmp_path / "data", SHARED / "video/grid_lwbsza.mpg", 1, 1.3, (108, 107, 109, 143)))
    found = []
    for precision in "float32", "int8":
        egocache.extract(stages=["clip"], settings={"clip.precision": precision})
        found.append(only_features("cache", "clip").values.astype(float))
    assert not np.array_equal(*found)
    assert cosines(*found).mean() > 0.999
    assert cosines(*(values - values.mean(axis=0) for values in found)).mean() > 0.97
