"""An image model as a stage's setting. Its files and width are found without importing torch."""

import json
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field
from safetensors import safe_open

from egocache.pipeline.backbones.model_config import FastPrecision, loading
from egocache.pipeline.backbones.weights import CLIP_VIT_B32, WeightsUnavailable, hub_file
from egocache.support.errors import InputError
from egocache.support.settings import Settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.image import ImageEncoder
    from egocache.pipeline.backbones.runtime import Runtime

Library = Literal["open_clip", "timm", "transformers"]

# The configuration counts too: the same weights give other features with another activation or normalisation.
_FILES = {
    "open_clip": {"config": "open_clip_config.json", "weights": "open_clip_model.safetensors"},
    "timm": {"config": "config.json", "weights": "model.safetensors"},
    "transformers": {
        "preprocessor": "preprocessor_config.json",
        "config": "config.json",
        "weights": "model.safetensors",
    },
}


class ImageSettings(Settings):
    model: str = Field(CLIP_VIT_B32.repository, description="A Hub name or a local folder")
    library: Library = Field(
        "open_clip", description="open_clip or timm. A model of transformers is recognised by itself"
    )
    precision: FastPrecision = "fast"


@dataclass(frozen=True)
class ImageModel:
    library: str
    files: dict[str, Path]
    precision: str

    @classmethod
    def of(cls, settings: ImageSettings) -> "ImageModel":
        """The model that these settings name, downloaded if need be."""

        def from_library(library: str) -> "ImageModel":
            files = {label: hub_file(settings.model, name) for label, name in _FILES[library].items()}
            return cls(library, files, settings.precision)

        try:
            model = from_library(settings.library)
        except WeightsUnavailable:
            raise
        except InputError as error:
            with suppress(InputError):
                return from_library("transformers")
            other = "open_clip" if settings.library == "timm" else "timm"
            raise InputError(f"{error} If it is a model of {other}'s, also set the stage's library={other}.") from None
        if settings.library == "timm" and b'"model_type"' in model.files["config"].read_bytes():
            with suppress(InputError):  # the two libraries name their files alike
                return from_library("transformers")
        return model

    @property
    def width(self) -> int:
        """The length of an embedding."""
        with self._reading():
            config = json.loads(self.files["config"].read_bytes())
            if self.library == "open_clip":
                return config["model_cfg"]["embed_dim"]
            if self.library == "transformers":
                vision = config.get("vision_config", config)
                return config.get("projection_dim") or vision.get("hidden_size") or vision["hidden_sizes"][-1]
            # `num_features` leaves out a hidden layer in the head, as MobileNet has, so the classifier is asked first.
            names = config.get("pretrained_cfg", config).get("classifier")
            classifier = f"{names[0] if isinstance(names, list) else names}.weight"
            with safe_open(self.files["weights"], framework="numpy") as file:
                has_classifier = classifier in set(file.keys())
                return file.get_slice(classifier).get_shape()[1] if has_classifier else config["num_features"]

    def load(self, runtime: "Runtime") -> "ImageEncoder":
        from egocache.pipeline.backbones.image import ImageEncoder

        with self._reading():
            encoder = ImageEncoder(self.library, self.files, runtime, self.precision)
            if (shape := encoder(np.zeros((1, *encoder.size_px[::-1], 3), np.uint8)).shape) != (1, self.width):
                raise ValueError(f"it gives {shape[1:]} features, and its configuration says {self.width}")
        return encoder

    def _reading(self) -> AbstractContextManager[None]:
        fault = f"is not an image model that {self.library} can load"
        advice = f"Name one that was saved by {self.library}, or set the stage's library."
        return loading(self.files["config"].parent, fault, advice)
