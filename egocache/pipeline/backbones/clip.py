"""The image tower of OpenAI's CLIP ViT-B/32."""

from pathlib import Path

import open_clip
import torch
from safetensors import SafetensorError, safe_open

from egocache.cache_schema.sealed import Array
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.support.errors import InputError

# Plain "ViT-B-32" takes the same weights without complaint, and gives other features.
_ARCHITECTURE = "ViT-B-32-quickgelu"


class ClipEncoder:
    def __init__(self, weights: Path, runtime: Runtime) -> None:
        with torch.device("meta"):  # skips seconds of random initialisation
            tower = open_clip.CLIP(**open_clip.get_model_config(_ARCHITECTURE)).visual
        try:
            with safe_open(weights, framework="pt") as file:
                tensors = {name: file.get_tensor(f"visual.{name}").float() for name in tower.state_dict()}
            tower.load_state_dict(tensors, assign=True)
        except (SafetensorError, RuntimeError) as error:
            raise InputError(f"{weights} is not an open_clip {_ARCHITECTURE} checkpoint ({error}).") from None
        self._tower = runtime.prepare(tower)
        self._runtime = runtime

    def __call__(self, crops: Array) -> Array:
        """RGB bytes [n, 224, 224, 3] to embeddings [n, 512], not normalised."""
        images = self._runtime.images(crops, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
        with self._runtime.inference():
            return to_numpy(self._tower(images))
