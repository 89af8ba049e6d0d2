"""6DRepNet (Hempel et al., 2022): RepVGG-B1g2 in its deployed form, and its authors' checkpoints."""

from pathlib import Path

import torch
from torch import Tensor, nn

from egocache.pipeline.backbones.image import ImageEncoder
from egocache.pipeline.backbones.model_config import loading
from egocache.pipeline.backbones.runtime import Runtime

_INPUTS = {"size": 224, "interpolation": "bilinear", "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_BATCH_NORM_EPS = 1e-5


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, groups: int) -> None:
        super().__init__()
        self.rbr_reparam = nn.Conv2d(inputs, outputs, 3, stride, padding=1, groups=groups)

    def forward(self, features: Tensor) -> Tensor:
        return self.rbr_reparam(features).relu_()


def _blocks(inputs: int, outputs: int, count: int) -> nn.Sequential:
    rest = (_Block(outputs, outputs, stride=1, groups=1 + index % 2) for index in range(1, count))
    return nn.Sequential(_Block(inputs, outputs, stride=2, groups=1), *rest)


class SixDRepNet(nn.Module):
    """The network. Its attributes are named as the checkpoints' tensors are."""

    def __init__(self) -> None:
        super().__init__()
        self.layer0 = _Block(3, 64, stride=2, groups=1)
        self.layer1 = _blocks(64, 128, 4)
        self.layer2 = _blocks(128, 256, 6)
        self.layer3 = _blocks(256, 512, 16)
        self.layer4 = _blocks(512, 2048, 1)
        self.linear_reg = nn.Linear(2048, 6)

    def forward(self, images: Tensor) -> Tensor:
        features = self.layer4(self.layer3(self.layer2(self.layer1(self.layer0(images)))))
        return self.linear_reg(features.mean(dim=(2, 3)))


def read_checkpoint(path: Path) -> SixDRepNet:
    """Load a released state dict or a training snapshot. Every tensor must fit, and no pickled code runs."""
    with torch.device("meta"):
        model = SixDRepNet()
    with loading(path, "is not a 6DRepNet checkpoint of plain tensors", "Name a file as its authors released it."):
        stored = torch.load(path, map_location="cpu", weights_only=True)
        tensors = {k.removeprefix("module."): v.float() for k, v in stored.get("model_state_dict", stored).items()}
        for key in [key for key in tensors if key.endswith(".rbr_dense.conv.weight")]:
            _fuse(tensors, key.removesuffix(".rbr_dense.conv.weight"))
        model.load_state_dict(tensors, strict=True, assign=True)
    return model


def _fuse(tensors: dict[str, Tensor], block: str) -> None:
    """Replace a block's 3x3, 1x1 and identity branches by the one convolution that equals their sum."""
    dense = tensors.pop(f"{block}.rbr_dense.conv.weight")
    pointwise = nn.functional.pad(tensors.pop(f"{block}.rbr_1x1.conv.weight"), (1, 1, 1, 1))
    kernels = {"rbr_dense.bn": dense, "rbr_1x1.bn": pointwise}
    if f"{block}.rbr_identity.weight" in tensors:
        groups = dense.shape[0] // dense.shape[1]
        kernels["rbr_identity"] = nn.init.dirac_(torch.empty_like(dense), groups)
    weight, bias = torch.zeros_like(dense), torch.zeros(len(dense))
    for norm, kernel in kernels.items():
        gain, shift, mean, variance = (
            tensors.pop(f"{block}.{norm}.{name}") for name in ("weight", "bias", "running_mean", "running_var")
        )
        tensors.pop(f"{block}.{norm}.num_batches_tracked", None)
        scale = gain / (variance + _BATCH_NORM_EPS).sqrt()
        weight += kernel * scale[:, None, None, None]
        bias += shift - mean * scale
    tensors[f"{block}.rbr_reparam.weight"], tensors[f"{block}.rbr_reparam.bias"] = weight, bias


def load_pose_model(weights: Path, runtime: Runtime) -> ImageEncoder:
    """It gives the 6D form of each head's rotation, [n, 6]."""
    return ImageEncoder(read_checkpoint(weights).to(memory_format=torch.channels_last), runtime, _INPUTS)
