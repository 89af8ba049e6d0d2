"""open_clip's vision transformer, without the work that its embedding does not need."""

from typing import Any

import open_clip.transformer
import torch
from torch import Tensor, nn

from egocache.pipeline.backbones.kernels import attend, pack_linears
from egocache.pipeline.backbones.runtime import Runtime

_QUICK_GELU_SLOPE = 1.702


def prepare_tower(tower: Any, runtime: Runtime) -> nn.Module:
    """A plain transformer that reads its class token is streamlined. Any other tower runs as it is."""
    parts = open_clip.transformer
    is_plain = (
        type(tower) is parts.VisionTransformer
        and (tower.pool_type, tower.attn_pool) == ("tok", None)
        and all(type(block) is parts.ResidualAttentionBlock for block in tower.transformer.resblocks)
    )
    if not is_plain:
        return runtime.prepare(tower)
    tower.conv1, blocks = _Patches(tower.conv1), tower.transformer.resblocks
    tower.transformer = nn.Sequential(*(_Block(block, is_last=block is blocks[-1]) for block in blocks))
    return pack_linears(runtime.prepare(tower))


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer: Any = nn.Linear(1, 1)
    layer.weight, layer.bias = nn.Parameter(weight.detach()), bias
    return layer


class _Patches(nn.Module):
    """The convolution over patches as one product, which is several times faster for so large a kernel."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self._height, self._width = convolution.kernel_size
        self._project = _linear(convolution.weight.permute(0, 2, 3, 1).flatten(1), convolution.bias)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, self._height, self._height).unfold(3, self._width, self._width)
        return self._project(patches.permute(0, 2, 3, 4, 5, 1).flatten(3)).permute(0, 3, 1, 2)


class _Block(nn.Module):
    """The last block gives the class token alone."""

    @torch.no_grad()
    def __init__(self, block: Any, is_last: bool) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self._head_count, self._queries = attention.num_heads, slice(1 if is_last else None)
        self._project = _linear(attention.in_proj_weight, attention.in_proj_bias)
        if type(mlp.gelu).__name__ == "QuickGELU":  # x sigmoid(ax) is silu(ax) / a: one pass in place of three
            mlp.c_fc.weight, mlp.c_fc.bias = (nn.Parameter(p * _QUICK_GELU_SLOPE) for p in mlp.c_fc.parameters())
            mlp.c_proj.weight = nn.Parameter(mlp.c_proj.weight / _QUICK_GELU_SLOPE)
            mlp.gelu = nn.SiLU(inplace=True)
        self._norm = block.ln_1
        self._after_attention = nn.Sequential(attention.out_proj, block.ls_1)
        self._feed_forward = nn.Sequential(block.ln_2, mlp, block.ls_2)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self._project(self._norm(tokens)).chunk(3, dim=-1)
        attended = attend(query[:, self._queries], key, value, self._head_count)
        tokens = tokens[:, self._queries].add_(self._after_attention(attended))
        return tokens.add_(self._feed_forward(tokens))
