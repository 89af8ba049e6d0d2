"""The words of each utterance, the wearer's included: from Whisper, from the dataset, or from both."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column, Facet
from egocache.cache_schema.sealed import TEXT
from egocache.pipeline.backbones.bundled import vad_files
from egocache.pipeline.backbones.weights import WHISPER_SMALL, hub_file
from egocache.pipeline.builtin.whisper import WHISPER, WhisperBackbone, whisper_config
from egocache.pipeline.stage.audio import Speech, UtteranceStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.arrays import Array

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime
    from egocache.pipeline.backbones.whisper.transcriber import Transcriber

_FILENAMES = {
    "config": "config.json",
    "generation": "generation_config.json",
    "tokenizer": "tokenizer.json",
    "weights": "model.safetensors",
}


class TranscriptSettings(WhisperBackbone):
    source: Literal["whisper", "dataset", "fill"] = Field(
        "whisper", description="`fill` is the dataset's text, and Whisper's where it has none"
    )
    language: str = Field("en", pattern="^[a-z]{2,4}$", description="Whisper's code for it, or `auto`")


class Transcript(UtteranceStage):
    Settings: ClassVar[type[TranscriptSettings]] = TranscriptSettings
    role = "words"
    follows = "whisper"
    file_settings = ("model",)
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 8, "cuda": 32}
    needs_media = False

    def __init__(self, settings: TranscriptSettings) -> None:
        self._listens = settings.source != "dataset"
        # Without Whisper, its settings must not make another recipe.
        super().__init__(settings if self._listens else self.Settings.model_validate({"source": "dataset"}))
        self.reads: tuple[Facet, ...] = ("media", "spans", "text") if self._listens else ("spans", "text")

    def files(self) -> dict[str, Path]:
        if not self._listens:
            return {}
        return vad_files() | ({} if self.deferred_files() else self._whisper_files())

    def deferred_files(self) -> dict[str, str]:
        """The default model's digests are known, so a dataset without media has the usual recipe with no download."""
        if not self._listens or self.settings.model != WHISPER:
            return {}
        return {label: str(WHISPER_SMALL.digests[name]) for label, name in _FILENAMES.items()}

    def _whisper_files(self) -> dict[str, Path]:
        whisper_config(self.settings.model)
        return {label: hub_file(self.settings.model, name) for label, name in _FILENAMES.items()}

    def columns(self) -> dict[str, Column]:
        return {"values": Column(TEXT), "from_whisper": Column("bool")}

    def load(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    @cached_property
    def _transcriber(self) -> "Transcriber":
        """Loaded for the first sound, as there may be none."""
        from egocache.pipeline.backbones.whisper.transcriber import Transcriber

        return Transcriber(self._whisper_files(), self._runtime, self.settings.padding_stride, self.settings.language)

    def listens_to(self, clip: ClipData) -> list[Span]:
        if not (self._listens and clip.media):
            return []
        return [span for span, text in clip.texts.items() if self.settings.source == "whisper" or not text.strip()]

    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        return [{"values": np.array([text], object)} for text in self._transcriber(speech)]

    def summarise(self, clip: ClipData, heard: Mapping[Span, list[dict[str, Array]]]) -> Steps:
        """Silence is present and empty. An utterance with no sound to hear and no text to take is masked."""
        spans, listened_to = clip.spans, set(self.listens_to(clip))
        texts = {span: "" if span in listened_to else text.strip() for span, text in clip.texts.items()}
        for span, windows in heard.items():
            texts[span] = " ".join(text for window in windows if (text := window["values"][0]))
        values = np.array([texts[span] for span in spans], object)
        from_whisper = np.array([span in heard for span in spans], bool)
        time_s = np.array([span.start_ms / 1000 for span in spans])
        columns = {"values": values, "from_whisper": from_whisper}
        return Steps(np.arange(len(spans)), time_s, from_whisper | (values != ""), columns)
