"""MagFace (Meng et al., 2021): iResNet-18, 50 and 100, and its authors' checkpoints."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from egocache.pipeline.backbones.image import ImageEncoder
from egocache.pipeline.backbones.model_config import loading
from egocache.pipeline.backbones.runtime import Runtime

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 14, 3), 100: (3, 13, 30, 3)}

_BATCH_NORM_EPS = 2e-5  # InsightFace's network has the same tensors, and 1e-5
_PREFIXES = "features.module.", "module.features."  # the authors' two trainers wrap the network differently
_norm = partial(nn.BatchNorm2d, eps=_BATCH_NORM_EPS)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = _norm(inputs), _convolution(inputs, outputs)
        self.bn2, self.prelu = _norm(outputs), nn.PReLU(outputs)
        self.conv2, self.bn3 = _convolution(outputs, outputs, stride=stride), _norm(outputs)
        self.downsample = (
            nn.Sequential(_convolution(inputs, outputs, 1, stride), _norm(outputs)) if stride > 1 else None
        )

    def forward(self, features: Tensor) -> Tensor:
        change = self.bn3(self.conv2(self.prelu(self.bn2(self.conv1(self.bn1(features))))))
        shortcut = features if self.downsample is None else self.downsample(features)
        return shortcut.float() + change  # summed in float32, or rounding would build up over 49 blocks


def _blocks(inputs: int, outputs: int, count: int) -> nn.Sequential:
    return nn.Sequential(_Block(inputs, outputs, 2), *(_Block(outputs, outputs, 1) for _ in range(1, count)))


class IResNet(nn.Module):
    """The network. Its attributes are named as the checkpoints' tensors are."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        counts = BLOCKS[depth]
        self.conv1, self.bn1, self.prelu = _convolution(3, 64), _norm(64), nn.PReLU(64)
        self.layer1 = _blocks(64, 64, counts[0])
        self.layer2 = _blocks(64, 128, counts[1])
        self.layer3 = _blocks(128, 256, counts[2])
        self.layer4 = _blocks(256, 512, counts[3])
        self.bn2 = _norm(512)
        self.fc = nn.Linear(512 * 7 * 7, 512)
        self.features = nn.BatchNorm1d(512, eps=_BATCH_NORM_EPS)

    def forward(self, images: Tensor) -> Tensor:
        """BGR from 0 to 1, [n, 3, 112, 112], to [n, 512]."""
        features = self.prelu(self.bn1(self.conv1(images)))
        features = self.layer4(self.layer3(self.layer2(self.layer1(features))))
        return self.features(self.fc(self.bn2(features).flatten(1)).float())


def read_checkpoint(path: Path) -> IResNet:
    """Load a checkpoint of any depth. Every tensor must fit, and no pickled code runs."""
    fault = "is not a MagFace checkpoint of plain tensors for iResNet-18, 50 or 100"
    with loading(path, fault, "Name a file as its authors released it."):
        stored = torch.load(path, map_location="cpu", weights_only=True)["state_dict"]
        # This leaves out the identity classifier. A prefix is cut only once, as `features` also names a layer.
        tensors = {k.removeprefix(prefix): stored[k] for prefix in _PREFIXES for k in stored if k.startswith(prefix)}
        block_count = sum(name.endswith(".conv2.weight") for name in tensors)
        with torch.device("meta"):
            model = IResNet(min(BLOCKS, key=lambda depth: abs(sum(BLOCKS[depth]) - block_count)))
        model.load_state_dict(tensors, strict=True, assign=True)
    return model.float()


def load_face_model(weights: Path, runtime: Runtime) -> ImageEncoder:
    """It takes aligned faces, and gives embeddings [n, 512] whose length is the face's quality."""
    model = read_checkpoint(weights).eval()
    model.conv1.weight.data = model.conv1.weight.flip(1)  # so that it takes RGB
    # Merging each batch norm into the convolution before it saves a pass over the features.
    for block in [block for block in model.modules() if isinstance(block, _Block)]:
        for convolution, norm in ("conv1", "bn2"), ("conv2", "bn3"):
            setattr(block, convolution, fuse_conv_bn_eval(getattr(block, convolution), getattr(block, norm)))
            setattr(block, norm, nn.Identity())
    inputs = {"size": 112, "interpolation": "bilinear", "mean": [0], "std": [1]}
    return ImageEncoder(model.to(memory_format=torch.channels_last), runtime, inputs)
