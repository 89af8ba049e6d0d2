"""Where, in which precision and in what batches a backbone runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from egocache.support.arrays import Array
from egocache.support.hardware import computing_in, upload
from egocache.support.terminal import log

Module = TypeVar("Module", bound=nn.Module)


@dataclass
class Runtime:
    """What a stage's `load` is given. Pass each model through `prepare`, and call it under `inference()`."""

    device: torch.device
    dtype: torch.dtype  # of matrix products and convolutions; everything else stays in float32
    batch_size: int = 32
    allows_int8: bool = False  # false wherever float32 is asked for or needed
    uses_int8: bool = False  # set by a backbone that takes up `allows_int8`

    @property
    def precision(self) -> str:
        """As entries record it: `float32`, `float16`, `bfloat16` or `int8`."""
        return "int8" if self.uses_int8 else str(self.dtype).removeprefix("torch.")

    def in_batches(self, count: int, encode: Callable[[slice], None]) -> None:
        """Calls `encode` on slices of `range(count)`. Running out of GPU memory halves every later batch."""
        start = 0
        while start < count:
            stop = min(start + self.batch_size, count)
            try:
                encode(slice(start, stop))
                start = stop
            except torch.OutOfMemoryError:
                if stop - start == 1:
                    raise
                self.batch_size = (stop - start) // 2
                log.warning("Out of GPU memory; the batch is now %d", self.batch_size)

    def prepare(self, model: Module) -> Module:
        """Freeze and move a model. Weights are cast once here, which autocast would do on every call."""
        model.eval().requires_grad_(False).to(self.device)
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                layer.to(self.dtype)
        return model

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients, and matrix products in `dtype`."""
        kernels = torch.backends.cudnn.flags(enabled=True, allow_tf32=self.dtype != torch.float32)
        with torch.inference_mode(), computing_in(self.device, self.dtype), kernels:
            yield

    def upload(self, values: Array | Tensor) -> Tensor:
        return upload(values, self.device)

    def images(self, crops: Array | Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
        """Bytes [n, height, width, 3] to normalised floats [n, 3, height, width], converted on the device."""
        pixels = self.upload(crops).float()
        # Expanded to a whole row of pixels, since a CPU does not vectorise over three values.
        shift, scale = (self.upload(255 * torch.tensor(each).expand(pixels.shape[2:])) for each in (mean, std))
        return pixels.sub_(shift).div_(scale).permute(0, 3, 1, 2)


def to_numpy(tensor: Tensor) -> Array:
    return tensor.float().cpu().numpy()
