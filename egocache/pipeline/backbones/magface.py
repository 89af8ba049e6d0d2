"""MagFace (Meng et al., 2021): iResNet-18, 50 and 100, and its authors' checkpoints."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from egocache.pipeline.backbones.model_config import loading
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.support.arrays import Array

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 14, 3), 100: (3, 13, 30, 3)}

_BATCH_NORM_EPS = 2e-5  # InsightFace's network has the same tensors, and 1e-5
_PREFIXES = "features.module.", "module.features."  # the authors' two trainers wrap the network differently


def _norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=_BATCH_NORM_EPS)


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
        tensors = _backbone(torch.load(path, map_location="cpu", weights_only=True)["state_dict"])
        block_count = sum(name.endswith(".conv2.weight") for name in tensors)
        with torch.device("meta"):
            model = IResNet(min(BLOCKS, key=lambda depth: abs(sum(BLOCKS[depth]) - block_count)))
        model.load_state_dict(tensors, strict=True, assign=True)
    return model.float()


def _backbone(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors without the identity classifier. A prefix is cut only once: `features` also names a layer."""
    return {
        name.removeprefix(prefix): tensor
        for prefix in _PREFIXES
        for name, tensor in stored.items()
        if name.startswith(prefix)
    }


def _fold_norms(model: IResNet) -> IResNet:
    """Merge each batch norm into the convolution before it, which saves a pass over the features."""
    model.eval()
    blocks = [block for block in model.modules() if isinstance(block, _Block)]
    pairs = [(block, *names) for block in blocks for names in (("conv1", "bn2"), ("conv2", "bn3"))]
    for owner, convolution, norm in [(model, "conv1", "bn1"), *pairs]:
        setattr(owner, convolution, fuse_conv_bn_eval(getattr(owner, convolution), getattr(owner, norm)))
        setattr(owner, norm, nn.Identity())
    return model


class FaceEmbedder:
    def __init__(self, weights: Path, runtime: Runtime) -> None:
        self._model = runtime.prepare(_fold_norms(read_checkpoint(weights)).to(memory_format=torch.channels_last))
        self._runtime = runtime

    def __call__(self, crops: Array) -> Array:
        """Aligned RGB bytes [n, 112, 112, 3] to embeddings [n, 512], whose length is the face's quality."""
        images = self._runtime.images(crops[..., ::-1].copy(), mean=(0.0,), std=(1.0,))
        with self._runtime.inference():
            return to_numpy(self._model(images))
