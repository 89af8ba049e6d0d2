"""The image tower of an open_clip model, or a timm model without its classifier."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL.Image import Resampling
from safetensors import safe_open
from torch import Tensor, nn

from egocache.pipeline.backbones.cropping import crops_for
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.faces import Face
from egocache.support.arrays import Array, Floats

if TYPE_CHECKING:
    from egocache.pipeline.backbones.image_model import ImageModel


class ImageEncoder:
    """Size, interpolation and normalisation are the model's own. What is in the crop is up to the stage."""

    def __init__(self, model: "ImageModel", runtime: Runtime) -> None:
        try:
            self._tower, inputs = (_from_open_clip if model.library == "open_clip" else _from_timm)(model, runtime)
            height, width = np.broadcast_to(inputs["size"], 2).tolist()
            self.size_px: tuple[int, int] = width, height
            self.resample = Resampling[inputs["interpolation"].upper()]
            self._mean, self._std = tuple(inputs["mean"]), tuple(inputs["std"])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each family of models fails in its own way on files that are not its own
            raise model.unusable(error) from None
        self._runtime = runtime

    def crop(self, faces: Sequence[Face], squares: Floats) -> Array | Tensor:
        return crops_for(self._runtime, faces, squares, self.size_px, self.resample)

    def __call__(self, crops: Array | Tensor) -> Array:
        """RGB bytes [n, height, width, 3] to embeddings [n, width], not normalised."""
        images = self._runtime.images(crops, self._mean, self._std)
        with self._runtime.inference():
            return to_numpy(self._tower(images))


def _from_open_clip(model: "ImageModel", runtime: Runtime) -> tuple[nn.Module, dict[str, Any]]:
    """Only the image tower is read; the text tower is 40% of CLIP's file."""
    import open_clip

    from egocache.pipeline.backbones.class_token import prepare_tower

    config = model.config["model_cfg"]
    vision = config["vision_cfg"] | {"timm_model_pretrained": False, "output_tokens": False}
    # The meta device skips seconds of random initialisation, but timm's towers compute buffers that no file holds.
    with nullcontext() if vision.get("timm_model_name") else torch.device("meta"):
        no_text = {"layers": 1, "vocab_size": 1}
        tower = open_clip.CLIP(config["embed_dim"], vision, no_text, config.get("quick_gelu", False)).visual
    with safe_open(model.weights_file, framework="pt") as file:
        names = [name for name in list(file.keys()) if name.startswith("visual.")]
        tower.load_state_dict({name.removeprefix("visual."): file.get_tensor(name) for name in names}, assign=True)
    defaults = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD, "interpolation": "bicubic"}
    inputs = defaults | model.config.get("preprocess_cfg", {}) | {"size": tower.image_size}
    return prepare_tower(tower.float(), runtime), inputs


def _from_timm(model: "ImageModel", runtime: Runtime) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    # Loaded whole and cut afterwards: with `num_classes=0`, timm would let missing tensors pass.
    network: Any = timm.create_model(f"local-dir:{model.config_file.parent}", pretrained=True)
    network.reset_classifier(0)
    inputs = timm.data.resolve_model_data_config(network)
    with torch.inference_mode():
        shape = network.eval()(torch.zeros(1, 3, *inputs["input_size"][1:])).shape
    if shape != (1, model.width):
        raise ValueError(f"it gives {tuple(shape[1:])} features, and its config.json says {model.width}")
    return runtime.prepare(network.to(memory_format=torch.channels_last)), inputs | {"size": inputs["input_size"][1:]}
