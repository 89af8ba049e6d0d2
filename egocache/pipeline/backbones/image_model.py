"""An open_clip or timm model as a setting. Its files and width are found without importing either library."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field
from safetensors import SafetensorError, safe_open

from egocache.pipeline.backbones.weights import CLIP_VIT_B32, WeightsUnavailable, hub_file
from egocache.support.errors import InputError
from egocache.support.markers import Precision
from egocache.support.settings import Settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.image import ImageEncoder
    from egocache.pipeline.backbones.runtime import Runtime

Library = Literal["open_clip", "timm"]

_FILES = {
    "open_clip": ("open_clip_config.json", "open_clip_model.safetensors"),
    "timm": ("config.json", "model.safetensors"),
}


class ImageSettings(Settings):
    model: str = Field(CLIP_VIT_B32.repository, description="A Hub name or a local folder")
    library: Library = Field("open_clip", description="Whose files the model has: open_clip or timm")
    precision: Precision = "auto"


@dataclass(frozen=True)
class ImageModel:
    library: Library
    config_file: Path
    weights_file: Path

    @classmethod
    def of(cls, settings: ImageSettings) -> "ImageModel":
        """Downloaded if need be."""
        try:
            return cls(settings.library, *(hub_file(settings.model, name) for name in _FILES[settings.library]))
        except WeightsUnavailable:
            raise
        except InputError as error:
            (other,) = _FILES.keys() - {settings.library}
            raise InputError(f"{error} If it is a model of {other}'s, also set the stage's library={other}.") from None

    @property
    def files(self) -> dict[str, Path]:
        # The configuration counts: the same weights give other features with another activation or normalisation.
        return {"config": self.config_file, "weights": self.weights_file}

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.config_file.read_bytes())

    @property
    def width(self) -> int:
        """Of open_clip's image embedding, or of what a timm model hands to its classifier."""
        try:
            return self.config["model_cfg"]["embed_dim"] if self.library == "open_clip" else self._timm_width()
        except (ValueError, LookupError, TypeError, SafetensorError) as error:
            raise self.unusable(error) from None

    def _timm_width(self) -> int:
        """`num_features` leaves out a hidden layer in the head, as MobileNet has, so the classifier is asked first."""
        config = self.config
        names = config.get("pretrained_cfg", config).get("classifier")
        classifier = f"{names[0] if isinstance(names, list) else names}.weight"
        with safe_open(self.weights_file, framework="numpy") as file:
            has_classifier = classifier in set(file.keys())
            return file.get_slice(classifier).get_shape()[1] if has_classifier else config["num_features"]

    def unusable(self, error: Exception) -> InputError:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        return InputError(
            f"{self.config_file.parent} is not an image model that {self.library} can load ({cause}). "
            f"Name one that was saved by {self.library}, or set the stage's library."
        )

    def load(self, runtime: "Runtime") -> "ImageEncoder":
        from egocache.pipeline.backbones.image import ImageEncoder

        return ImageEncoder(self, runtime)
