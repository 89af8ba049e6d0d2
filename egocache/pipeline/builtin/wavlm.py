"""WavLM, or another model of wav2vec 2.0's family, on each utterance alone: one embedding per 20 ms."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.model_config import Layer, check_layer, load_pretrained, loading, read_config
from egocache.pipeline.backbones.weights import WAVLM_BASE_PLUS, hub_file
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.pipeline.stage import AudioSettings, AudioStage, Precision, Speech
from egocache.support.arrays import Array
from egocache.support.errors import InputError

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

_WAVLM = WAVLM_BASE_PLUS.repository
_FAMILY = ("wavlm", "wav2vec2", "hubert")
_STRIDES = [5, 2, 2, 2, 2, 2, 2]
_FIRST_STEP_SAMPLES = 400  # the convolutions are not padded, and need this many for one step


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
        import transformers
        from torch import nn

        files, layer = self.files(), self.settings.layer
        # The embedding that masks steps in training need not be in the file.
        model = load_pretrained(transformers.AutoModel, files["weights"], used=("feature_", "encoder."))
        if 0 < layer < len(model.encoder.layers):
            model.encoder.layers = model.encoder.layers[:layer]
            if model.config.do_stable_layer_norm:  # such a model normalises after its last layer
                model.encoder.layer_norm = nn.Identity()
        with loading(files["preprocessor"]):
            self._normalise = transformers.Wav2Vec2FeatureExtractor.from_json_file(files["preprocessor"])
        # Rounding would build up in the residual stream, so it stays in float32.
        model.encoder.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
        self._model, self._runtime = runtime.prepare(model), runtime

    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        """One window at a time, as the base models would normalise over a batch's padding."""
        return [{"values": self._steps(window.waveform)} for window in speech]

    def _steps(self, waveform: Waveform) -> Array:
        """The last step or two, which the convolutions do not reach, repeat the one before."""
        samples = self._normalise(waveform, sampling_rate=SAMPLE_RATE_HZ).input_values[0]
        samples = np.pad(samples, (0, max(_FIRST_STEP_SAMPLES - len(samples), 0)))
        with self._runtime.inference():
            steps = self._model(self._runtime.upload(samples[None])).last_hidden_state[0].float().cpu().numpy()
        return steps[np.arange(math.ceil(len(waveform) / math.prod(_STRIDES))).clip(max=len(steps) - 1)]
