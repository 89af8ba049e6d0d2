"""Whisper's encoder on each utterance alone: one embedding per 20 ms."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, model_validator

from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.model_config import FastPrecision, Layer, check_layer, load_pretrained, read_config
from egocache.pipeline.backbones.weights import WHISPER_SMALL, hub_file
from egocache.pipeline.stage import AudioSettings, AudioStage, Speech
from egocache.support.arrays import Array
from egocache.support.markers import Exact
from egocache.support.settings import Settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

WHISPER = WHISPER_SMALL.repository


class WhisperBackbone(Settings):
    model: str = Field(WHISPER, description="A Hugging Face name or a local folder")
    padding_stride: Annotated[int, Exact(1)] = Field(
        5, ge=1, le=50, description="Keep one padding step in this many. With another model or layer, the default is 1"
    )
    precision: FastPrecision = "fast"

    @model_validator(mode="before")
    @classmethod
    def _exact_unless_measured(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Thinning and int8 are measured to suit Whisper-small's last layer. Thinning suits Whisper-tiny far less."""
        is_measured = values.get("model", WHISPER) == WHISPER and str(values.get("layer", -1)) == "-1"
        return values if is_measured else {"padding_stride": 1, "precision": "auto", **values}


class WhisperSettings(WhisperBackbone, AudioSettings):
    layer: Layer = -1


def whisper_config(model: str) -> dict[str, Any]:
    return read_config(model, ["whisper"], ["d_model", "encoder_layers"], WHISPER)


class Whisper(AudioStage):
    Settings: ClassVar[type[WhisperSettings]] = WhisperSettings
    file_settings: ClassVar[tuple[str, ...]] = ("model",)
    evaluation_noise: str | None = "whisper-noisy-eval"
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 1, "cuda": 32}

    def files(self) -> dict[str, Path]:
        model = self.settings.model
        return {"config": hub_file(model, "config.json"), "weights": hub_file(model, "model.safetensors")}

    def columns(self) -> dict[str, Column]:
        config = whisper_config(self.settings.model)
        check_layer(self.settings.layer, config["encoder_layers"], self.settings.model)
        return {"values": Column.of("float16", feature=config["d_model"])}

    def load(self, runtime: "Runtime") -> None:
        from transformers import WhisperModel

        from egocache.pipeline.backbones.whisper.encoder import WhisperEncoder

        settings, weights = self.settings, self.files()["weights"]
        stock = load_pretrained(WhisperModel, weights, used="encoder.").encoder
        self.encoder = WhisperEncoder(
            stock, weights, runtime, settings.padding_stride, settings.precision, settings.layer
        )

    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        """Encode the windows, except those whose steps `transcript` has left in this pass."""
        shared = [window.shared.get(self.encoder.identity) for window in speech]
        waveforms = [window.waveform for window, steps in zip(speech, shared, strict=True) if steps is None]
        computed = iter(self.encoder(waveforms) if waveforms else [])
        return [{"values": next(computed) if steps is None else steps} for steps in shared]
