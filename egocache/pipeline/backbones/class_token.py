"""open_clip's vision transformer, without the work that its embedding does not need."""

from typing import Any

import open_clip.transformer
from torch import Tensor, nn

from egocache.pipeline.backbones.kernels import Block, linear_with

_QUICK_GELU_SLOPE = 1.702


def streamline(tower: Any) -> bool:
    """Change a plain transformer that reads its class token, and return True. Any other tower is left as it is."""
    parts = open_clip.transformer
    is_plain = (
        type(tower) is parts.VisionTransformer
        and (tower.pool_type, tower.attn_pool) == ("tok", None)
        and all(type(block) is parts.ResidualAttentionBlock for block in tower.transformer.resblocks)
    )
    if is_plain:
        tower.conv1, tower.transformer = _Patches(tower.conv1), _Blocks(map(_block, tower.transformer.resblocks))
    return is_plain


class _Patches(nn.Module):
    """The convolution over patches as one product, which is several times faster for so large a kernel."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self._height, self._width = convolution.kernel_size
        self.project = linear_with(convolution.weight.permute(0, 2, 3, 1).flatten(1), convolution.bias)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, self._height, self._height).unfold(3, self._width, self._width)
        return self.project(patches.permute(0, 2, 3, 4, 5, 1).flatten(3)).permute(0, 3, 1, 2)


class _Blocks(nn.ModuleList):
    """The last block gives the class token alone."""

    def forward(self, tokens: Tensor) -> Tensor:
        for block in self:
            tokens = block(tokens, kept=1 if block is self[-1] else None)
        return tokens


def _block(stock: Any) -> Block:
    attention, mlp = stock.attn, stock.mlp
    if type(mlp.gelu).__name__ == "QuickGELU":  # x sigmoid(ax) is silu(ax) / a: one pass in place of three
        mlp.c_fc = linear_with(mlp.c_fc.weight * _QUICK_GELU_SLOPE, mlp.c_fc.bias * _QUICK_GELU_SLOPE)
        mlp.c_proj = linear_with(mlp.c_proj.weight / _QUICK_GELU_SLOPE, mlp.c_proj.bias)
        mlp.gelu = nn.SiLU(inplace=True)
    return Block(
        project=nn.Sequential(stock.ln_1, linear_with(attention.in_proj_weight, attention.in_proj_bias)),
        head_count=attention.num_heads,
        after_attention=nn.Sequential(attention.out_proj, stock.ls_1),
        feed_forward=nn.Sequential(stock.ln_2, mlp, stock.ls_2),
    )
