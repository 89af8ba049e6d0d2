"""An image model as a stage's setting. Its files and width are found without importing torch."""

import json
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field
from safetensors import safe_open

from egocache.pipeline.backbones.model_config import FastPrecision, loading
from egocache.pipeline.backbones.weights import CLIP_VIT_B32, WeightsUnavailable, hub_file
from egocache.support.errors import InputError
from egocache.support.settings import Settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.image import ImageEncoder
    from egocache.pipeline.backbones.runtime import Runtime

Library = Annotated[Literal["open_clip", "timm", "transformers"], Field(description="The last is recognised by itself")]

# The configuration counts too: the same weights give other features with another activation or normalisation.
_FILES = {
    "open_clip": {"config": "open_clip_config.json", "weights": "open_clip_model.safetensors"},
    "timm": {"config": "config.json", "weights": "model.safetensors"},
}
_FILES["transformers"] = {"preprocessor": "preprocessor_config.json", **_FILES["timm"]}


class ImageSettings(Settings):
    model: str = Field(CLIP_VIT_B32.repository, description="A Hub name or a local folder")
    library: Library = "open_clip"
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
        from egocache.pipeline.backbones.image import LOADERS

        with self._reading():
            return LOADERS[self.library](self.files, runtime, self.precision)

    def _reading(self) -> AbstractContextManager[None]:
        advice = f"Name one that was saved by {self.library}, or set the stage's library."
        return loading(self.files["config"].parent, f"is not an image model that {self.library} can load", advice)


class WithImageModel:
    """Finds and loads the model of a stage that has `ImageSettings`. List it before the stage's base class."""

    settings: Any
    file_settings: ClassVar[tuple[str, ...]] = ("model",)

    def files(self) -> dict[str, Path]:
        return ImageModel.of(self.settings).files

    def load(self, runtime: "Runtime") -> None:
        self._encoder = ImageModel.of(self.settings).load(runtime)
