"""Where and in which precision a backbone runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from egocache.cache_schema.sealed import Array

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype  # of matrix products and convolutions; everything else stays in float32

    def prepare(self, model: Module) -> Module:
        """Freeze and move a model. Weights are cast once here, which autocast would do on every call."""
        model.eval().requires_grad_(False).to(self.device)
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                layer.to(self.dtype)
        return model

    @contextmanager
    def inference(self) -> Iterator[None]:
        is_mixed = self.dtype != torch.float32
        with (
            torch.inference_mode(),
            torch.autocast(self.device.type, self.dtype if is_mixed else None, enabled=is_mixed),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=is_mixed),  # float32 must mean float32
        ):
            yield

    def images(self, crops: Array, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
        """Bytes [n, height, width, 3] to normalised floats [n, 3, height, width], converted on the device."""
        pixels = torch.from_numpy(crops).to(self.device).float()
        shift, scale = (255 * torch.tensor(values, device=self.device) for values in (mean, std))
        return pixels.sub_(shift).div_(scale).permute(0, 3, 1, 2)


def to_numpy(tensor: Tensor) -> Array:
    return tensor.float().cpu().numpy()
