"""Whisper's encoder on each utterance alone: one embedding per 20 ms."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from egocache.cache_schema.recipe import Column
from egocache.cache_schema.sealed import Array
from egocache.pipeline.stage import AudioSettings, AudioStage, Precision, Speech
from egocache.pipeline.weights import hub_file
from egocache.support.errors import InputError

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime


class WhisperSettings(AudioSettings):
    model: str = Field("openai/whisper-small", description="A Hugging Face name or a local folder")
    padding_stride: int = Field(
        1, ge=1, le=50, description="Keep one padding step in this many. 1 is exact; more is faster"
    )
    precision: Precision = "auto"


class Whisper(AudioStage):
    Settings: ClassVar[type[WhisperSettings]] = WhisperSettings
    file_settings: ClassVar[tuple[str, ...]] = ("model",)
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 2, "cuda": 32}

    def files(self) -> dict[str, Path]:
        model = self.settings.model
        return {"config": hub_file(model, "config.json"), "weights": hub_file(model, "model.safetensors")}

    def columns(self) -> dict[str, Column]:
        config = json.loads(self.files()["config"].read_bytes())
        if config.get("model_type") != "whisper":
            raise InputError(f"'{self.settings.model}' is not a Whisper model. Try openai/whisper-small.")
        return {"values": Column.of("float16", feature=config["d_model"])}

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.backbones.whisper import WhisperEncoder

        self.encoder = WhisperEncoder(self.files()["weights"].parent, runtime)

    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        waveforms = [window.waveform for window in speech]
        return [{"values": steps} for steps in self.encoder(waveforms, self.settings.padding_stride)]
