"""WavLM, or another model of wav2vec 2.0's family, on each utterance alone: one embedding per 20 ms."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.model_config import Layer, check_layer, read_config
from egocache.pipeline.backbones.weights import WAVLM_BASE_PLUS, hub_file
from egocache.pipeline.stage import AudioSettings, AudioStage, Precision, Speech
from egocache.support.arrays import Array
from egocache.support.errors import InputError

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

_WAVLM = WAVLM_BASE_PLUS.repository
_FAMILY = ("wavlm", "wav2vec2", "hubert")
_STRIDES = [5, 2, 2, 2, 2, 2, 2]


class WavLMSettings(AudioSettings):
    model: str = Field(_WAVLM, description="A Hugging Face name or a local folder: WavLM, wav2vec 2.0 or HuBERT")
    layer: Layer = -1
    precision: Precision = "auto"


class WavLM(AudioStage):
    Settings: ClassVar[type[WavLMSettings]] = WavLMSettings
    file_settings = ("model",)
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 1, "cuda": 1}

    def files(self) -> dict[str, Path]:
        model = self.settings.model
        return {
            "config": hub_file(model, "config.json"),
            "preprocessor": hub_file(model, "preprocessor_config.json"),
            # Older models have only the second, which transformers reads without running pickled code.
            "weights": hub_file(model, "model.safetensors", "pytorch_model.bin"),
        }

    def columns(self) -> dict[str, Column]:
        config = read_config(self.settings.model, _FAMILY, ["hidden_size", "num_hidden_layers"], _WAVLM)
        check_layer(self.settings.layer, config["num_hidden_layers"], self.settings.model)
        if config.get("conv_stride", _STRIDES) != _STRIDES or config.get("add_adapter"):
            raise InputError(f"'{self.settings.model}' does not give a step every 20 ms. Try {_WAVLM}.")
        return {"values": Column.of("float16", feature=config["hidden_size"])}

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.backbones.wavlm import WaveformEncoder

        self._encoder = WaveformEncoder(self.files(), runtime, self.settings.layer)

    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        return [{"values": self._encoder(window.waveform)} for window in speech]
