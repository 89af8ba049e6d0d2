"""The words of each utterance, the wearer's included: from Whisper, from the dataset, or from both."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from egocache.cache_schema.annotations import Facet, Span
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.cache_schema.sealed import TEXT
from egocache.pipeline.backbones.weights import SILERO_VAD, WHISPER_SMALL, hub_file
from egocache.pipeline.builtin.whisper import WHISPER, WhisperBackbone, whisper_config
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, sounds_at
from egocache.pipeline.stage.audio import Speech, UtteranceStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.arrays import Array
from egocache.support.errors import InputError
from egocache.support.settings import suggest

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime
    from egocache.pipeline.backbones.whisper.transcriber import Transcriber

_FILENAMES = dict(zip(("config", "weights", "generation", "tokenizer"), WHISPER_SMALL.digests, strict=True))
# Whisper's settings must not make another recipe where it is not used. Stored keys hold these values.
_WITHOUT_WHISPER = {"source": "dataset", "precision": "auto"}
_SAMPLED_UTTERANCES = 24
_SAMPLED_MS = 8000  # of each, so that Whisper's 30 s hold several


class TranscriptSettings(WhisperBackbone):
    source: Literal["whisper", "dataset", "fill"] = Field(
        "whisper", description="`fill` is the dataset's text, and Whisper's where it has none"
    )
    language: str = Field(
        "en",
        pattern="^([a-z]{2,4}|en-only)$",
        description="`en` is English unless a clip is clearly in another language, and `auto` guesses for each "
        "utterance. `en-only` and Whisper's other codes force a language",
    )


class Transcript(UtteranceStage):
    Settings: ClassVar[type[TranscriptSettings]] = TranscriptSettings
    role = "words"
    follows = "whisper"
    file_settings = ("model",)
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 8, "cuda": 32}
    needs_media = False

    def __init__(self, settings: TranscriptSettings) -> None:
        self._listens = settings.source != "dataset"
        super().__init__(settings if self._listens else self.Settings.model_validate(_WITHOUT_WHISPER))

    @property
    def reads(self) -> tuple[Facet, ...]:  # type: ignore[override]
        return ("media", "spans", "text") if self._listens else ("spans", "text")

    def files(self) -> dict[str, Path]:
        if not self._listens:
            return {}
        return SILERO_VAD.files() | ({} if self.deferred_files() else self._whisper_files())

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
        """Whisper is loaded only once a clip has sound, as a dataset may have none."""
        from egocache.pipeline.backbones.whisper.transcriber import Transcriber

        settings = self.settings
        transcriber = Transcriber(self._whisper_files(), self._runtime, settings.padding_stride, settings.precision)
        if (language := settings.language) not in (known := ["auto", "en-only", "en", *transcriber.languages]):
            raise InputError(f"This Whisper model has no language '{language}'. {suggest(language, known)}")
        return transcriber

    def listens_to(self, clip: ClipData) -> list[Span]:
        if not (self._listens and clip.media):
            return []
        ignores_text = self.settings.source == "whisper" and not clip.prefers_text
        return [span for span, text in clip.texts.items() if ignores_text or not text.strip()]

    def survey(self, clip: ClipData, warn: Callable[[str], None]) -> str:
        """The language to transcribe the clip in. Given a wrong one, Whisper translates."""
        if self.settings.language != "en" or not self.listens_to(clip):
            return self.settings.language.removesuffix("-only")
        # One utterance may not show its language, so Whisper hears the beginnings of the longest ones together.
        longest = sorted(clip.spans, key=lambda span: span.start_ms - span.end_ms)[:_SAMPLED_UTTERANCES]
        stretches_ms = sorted((span.start_ms, min(span.end_ms, span.start_ms + _SAMPLED_MS)) for span in longest)
        samples = [range(start * SAMPLE_RATE_HZ // 1000, end * SAMPLE_RATE_HZ // 1000) for start, end in stretches_ms]
        waveforms = sorted((sound.waveform for sound in sounds_at(clip.media, samples)), key=len, reverse=True)
        if (language := self._transcriber.language_of(waveforms)) != "en":
            warn(f"its speech is transcribed as '{language}'. If it is English, use --set transcript.language=en-only")
        return language

    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        """Also leaves the encoder's steps in each window, for the `whisper` stage of the same pass."""
        transcriptions = self._transcriber([window.waveform for window in speech], speech[0].survey)
        for window, (_, steps) in zip(speech, transcriptions, strict=True):
            if steps is not None:
                window.shared[self._transcriber.encoder.identity] = steps
        return [{"values": np.array([text], object)} for text, _ in transcriptions]

    def summarise(self, clip: ClipData, heard: Mapping[Span, list[dict[str, Array]]]) -> Steps:
        """Join each utterance's windows. Silence gives empty text; with neither sound nor text, it is masked."""
        spans, listened_to = clip.spans, set(self.listens_to(clip))
        texts = {span: "" if span in listened_to else text.strip() for span, text in clip.texts.items()}
        for span, windows in heard.items():
            texts[span] = " ".join(text for window in windows if (text := window["values"][0]))
        values = np.array([texts[span] for span in spans], object)
        from_whisper = np.array([span in heard for span in spans], bool)
        time_s = np.array([span.start_ms / 1000 for span in spans])
        columns = {"values": values, "from_whisper": from_whisper}
        return Steps(np.arange(len(spans)), time_s, from_whisper | (values != ""), columns)
