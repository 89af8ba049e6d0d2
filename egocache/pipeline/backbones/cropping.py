"""Crops for a backbone. A GPU resizes them itself, in batches and as Pillow does, to spare the CPUs that feed it."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.faces import Face, Size, crop_all, width_and_height
from egocache.support.arrays import Array, Floats

_LARGEST_UPLOAD_PX = 448  # a larger square is shrunk sooner than it is copied


def _bilinear(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _bicubic(distance: Tensor) -> Tensor:
    """Keys's kernel with a = -0.5."""
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance < 1, near, far * (distance < 2))


_FILTERS = {Resampling.BILINEAR: _bilinear, Resampling.BICUBIC: _bicubic}


def crops_for(
    runtime: Runtime, faces: Sequence[Face], squares: Floats, size_px: Size, resample: Resampling
) -> Array | Tensor:
    """What `crop_all` gives, but perhaps on the runtime's device."""
    if runtime.device.type == "cuda" and resample in _FILTERS and squares[:, 2].max() <= _LARGEST_UPLOAD_PX:
        return resize_on_device(runtime, faces, squares, size_px, resample)
    return crop_all(faces, squares, size_px, resample)


def resize_on_device(
    runtime: Runtime, faces: Sequence[Face], squares: Floats, size_px: Size, resample: Resampling
) -> Tensor:
    """Bytes [face, height, width, 3], from two products: one along the rows, and one along the columns."""
    regions, corners = zip(*(face.region(square) for face, square in zip(faces, squares, strict=True)), strict=True)
    sizes = np.array([region.size for region in regions])
    padded = np.zeros((len(faces), *sizes.max(axis=0)[::-1], 3), np.uint8)
    for target, region in zip(padded, regions, strict=True):
        target[: region.height, : region.width] = np.asarray(region)
    pixels = runtime.upload(padded)
    extents = runtime.upload(np.hstack([corners, sizes], dtype=np.float32))

    for axis, (count, product) in enumerate(
        zip(width_and_height(size_px), ("nox,nyxc->nyoc", "noy,nyxc->noxc"), strict=True)
    ):
        start, stop, size = extents[:, axis::2, None, None].unbind(1)
        sources, targets = (
            torch.arange(length, device=pixels.device) + 0.5 for length in (pixels.shape[2 - axis], count)
        )
        scale = (stop - start) / count
        distances = (sources - start - targets[:, None] * scale).abs() / scale.clamp(min=1)
        weights = _FILTERS[resample](distances) * (sources < size)  # [face, target, source]
        resized = torch.einsum(product, weights / weights.sum(-1, keepdim=True), pixels.float())
        pixels = resized.add_(0.5).clamp_(0, 255).byte()  # Pillow too rounds after each pass
    return pixels.contiguous()
