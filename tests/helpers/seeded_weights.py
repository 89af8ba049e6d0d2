"""Seeded 6DRepNet and MagFace checkpoints in their authors' layouts, for a folder that EGOCACHE_WEIGHTS names."""

import torch

from egocache.pipeline.backbones.magface import IResNet
from egocache.pipeline.backbones.sixdrepnet import SixDRepNet


def write_sixdrepnet(folder):
    """Its weights keep the signal alive through all 28 layers, so that the pose depends on the picture."""
    torch.manual_seed(0)
    with torch.device("meta"):
        shapes = SixDRepNet().state_dict()
    tensors = {name: torch.zeros(tensor.shape) for name, tensor in shapes.items()}
    for tensor in tensors.values():
        if tensor.ndim > 1:
            torch.nn.init.kaiming_uniform_(tensor)
    return _save(tensors, folder / "6DRepNet_300W_LP_AFLW2000.pth")


def write_magface(folder):
    """An iResNet-18, which is five times quicker than the iResNet-100 that is published under this name."""
    torch.manual_seed(0)
    tensors = {f"features.module.{name}": tensor for name, tensor in IResNet(18).state_dict().items()}
    return _save({"epoch": 25, "state_dict": tensors}, folder / "magface_epoch_00025.pth")


def write_seeded_weights(folder):
    write_sixdrepnet(folder)
    write_magface(folder)
    return folder


def _save(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path
