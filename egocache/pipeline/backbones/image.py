"""Embeds crops with an image model of open_clip, timm or transformers."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from torch import Tensor, nn

from egocache.pipeline.backbones.int8 import round_linears
from egocache.pipeline.backbones.kernels import pack_linears
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.faces import Face, crop_all
from egocache.support.arrays import Array, Floats


class _Loaded(NamedTuple):
    network: nn.Module
    inputs: dict[str, Any]  # size (a side, or height and width), interpolation, mean and std
    is_streamlined: bool = False  # so its linear layers can be replaced
    embed: Callable[[Tensor], Tensor] | None = None  # if calling the network does not give the embedding


class ImageEncoder:
    """Size, interpolation and normalisation are the model's own. What is in the crop is up to the stage."""

    def __init__(self, library: str, files: Mapping[str, Path], runtime: Runtime, precision: str) -> None:
        self.network, inputs, is_streamlined, embed = _LOADERS[library](files)
        runtime.prepare(self.network)
        if is_streamlined:
            round_linears(self.network, files["weights"], precision, runtime)
            pack_linears(self.network)
        height, width = np.broadcast_to(inputs["size"], 2).tolist()
        self.size_px: tuple[int, int] = width, height
        self.resample = Image.Resampling[inputs["interpolation"].upper()]
        self._mean, self._std = tuple(inputs["mean"]), tuple(inputs["std"])
        self._embed, self._runtime = embed or self.network, runtime

    def crop(self, faces: Sequence[Face], squares: Floats) -> Array:
        return crop_all(faces, squares, self.size_px, self.resample)

    def __call__(self, crops: Array) -> Array:
        """RGB bytes [n, height, width, 3] to embeddings [n, width], not normalised."""
        images = self._runtime.images(crops, self._mean, self._std)
        with self._runtime.inference():
            return to_numpy(self._embed(images))


def _from_open_clip(files: Mapping[str, Path]) -> _Loaded:
    """Only the image tower is read; the text tower is 40% of CLIP's file."""
    import open_clip

    from egocache.pipeline.backbones.class_token import streamline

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
    defaults = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD, "interpolation": "bicubic"}
    inputs = defaults | config.get("preprocess_cfg", {}) | {"size": tower.image_size}
    return _Loaded(tower, inputs, streamline(tower.float()))


def _from_timm(files: Mapping[str, Path]) -> _Loaded:
    import timm

    # Loaded whole and cut afterwards: with `num_classes=0`, timm would let missing tensors pass.
    network: Any = timm.create_model(f"local-dir:{files['config'].parent}", pretrained=True)
    network.reset_classifier(0)
    inputs = timm.data.resolve_model_data_config(network)
    return _Loaded(network.to(memory_format=torch.channels_last), inputs | {"size": inputs["input_size"][1:]})


def _from_transformers(files: Mapping[str, Path]) -> _Loaded:
    import transformers

    from egocache.pipeline.backbones.pretrained import load_pretrained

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

    return _Loaded(network, inputs, embed=embed)


_LOADERS = {"open_clip": _from_open_clip, "timm": _from_timm, "transformers": _from_transformers}
