"""Runs a network on crops, and loads the image models of open_clip, timm and transformers."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from torch import Tensor, nn

from egocache.pipeline.backbones.kernels import Block, linear_with, speed_up_linears
from egocache.pipeline.backbones.model_config import load_pretrained
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.faces import Face, crop_all
from egocache.support.arrays import Array, Floats

_QUICK_GELU_SLOPE = 1.702


class ImageEncoder:
    """A network with its own way of taking pictures. What is in the crop is up to the stage."""

    def __init__(self, network: nn.Module, runtime: Runtime, inputs: Mapping[str, Any], embed: Any = None) -> None:
        """`inputs` has `size` (a side, or height and width), `interpolation`, `mean` and `std`. `embed` wraps it."""
        self.network, self._embed = runtime.prepare(network), embed or network
        height, width = np.broadcast_to(inputs["size"], 2).tolist()
        self.size_px: tuple[int, int] = width, height
        self.resample = Image.Resampling[inputs["interpolation"].upper()]
        self._mean, self._std, self._runtime = tuple(inputs["mean"]), tuple(inputs["std"]), runtime

    def crop(self, faces: Sequence[Face], squares: Floats) -> Array:
        return crop_all(faces, squares, self.size_px, self.resample)

    def __call__(self, crops: Array) -> Array:
        """RGB bytes [n, height, width, 3] to the network's output [n, width]."""
        images = self._runtime.images(crops, self._mean, self._std)
        with self._runtime.inference():
            return to_numpy(self._embed(images))


def _from_open_clip(files: Mapping[str, Path], runtime: Runtime, precision: str) -> ImageEncoder:
    """Only the image tower is read; the text tower is 40% of CLIP's file."""
    import open_clip

    config = json.loads(files["config"].read_bytes())
    model = config["model_cfg"]
    vision = model["vision_cfg"] | {"timm_model_pretrained": False, "output_tokens": False}
    # The meta device skips seconds of random initialisation, but timm's towers compute buffers that no file holds.
    with nullcontext() if vision.get("timm_model_name") else torch.device("meta"):
        no_text = {"layers": 1, "vocab_size": 1}
        tower = open_clip.CLIP(model["embed_dim"], vision, no_text, model.get("quick_gelu", False)).visual
    with safe_open(files["weights"], framework="pt") as file:
        names = [name for name in list(file.keys()) if name.startswith("visual.")]
        tower.load_state_dict({name.removeprefix("visual."): file.get_tensor(name) for name in names}, assign=True)
    tower.float()
    defaults = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD, "interpolation": "bicubic"}
    inputs = defaults | config.get("preprocess_cfg", {}) | {"size": tower.image_size}
    is_plain = (
        type(tower) is open_clip.transformer.VisionTransformer
        and (tower.pool_type, tower.attn_pool) == ("tok", None)
        and all(type(block) is open_clip.transformer.ResidualAttentionBlock for block in tower.transformer.resblocks)
    )
    if is_plain:  # it reads only its class token, so some of its work can be left out
        tower.conv1, tower.transformer = _Patches(tower.conv1), _Blocks(map(_block, tower.transformer.resblocks))
        speed_up_linears(runtime.prepare(tower), files["weights"], precision, runtime)
    return ImageEncoder(tower, runtime, inputs)


def _from_timm(files: Mapping[str, Path], runtime: Runtime, precision: str) -> ImageEncoder:
    import timm

    # Loaded whole and cut afterwards: with `num_classes=0`, timm would let missing tensors pass.
    network: Any = timm.create_model(f"local-dir:{files['config'].parent}", pretrained=True)
    network.reset_classifier(0)
    inputs = timm.data.resolve_model_data_config(network)
    network.to(memory_format=torch.channels_last)
    return ImageEncoder(network, runtime, inputs | {"size": inputs["input_size"][1:]})


def _from_transformers(files: Mapping[str, Path], runtime: Runtime, precision: str) -> ImageEncoder:
    import transformers

    network = load_pretrained(transformers.AutoModel, files["weights"])
    processor = transformers.AutoImageProcessor.from_pretrained(files["preprocessor"].parent, trust_remote_code=False)
    inputs = {
        "size": processor(Image.new("RGB", (64, 64)))["pixel_values"][0].shape[1:],
        "interpolation": Image.Resampling(processor.resample).name,
        "mean": processor.image_mean if processor.do_normalize else [0],
        "std": processor.image_std if processor.do_normalize else [1],
    }
    reads_class_token = hasattr(getattr(network, "pooler", None), "dense")  # as in ViT, whose pooler is not trained

    def embed(images: Tensor) -> Tensor:
        output = getattr(network, "get_image_features", network)(pixel_values=images)
        return output.last_hidden_state[:, 0] if reads_class_token else output.pooler_output.flatten(1)

    return ImageEncoder(network, runtime, inputs, embed)


LOADERS = {"open_clip": _from_open_clip, "timm": _from_timm, "transformers": _from_transformers}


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
