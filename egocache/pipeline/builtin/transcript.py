"""The words of each utterance, the wearer's included: from Whisper, from the dataset, or from both."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from egocache.cache_schema.annotations import Facet, Span
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.cache_schema.sealed import TEXT
from egocache.pipeline.backbones.weights import SILERO_VAD, WHISPER_SMALL, hub_file
from egocache.pipeline.builtin.whisper import WHISPER, WhisperBackbone, whisper_config
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform, sounds_at
from egocache.pipeline.stage.audio import Speech, UtteranceStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.arrays import Array
from egocache.support.errors import InputError
from egocache.support.markers import FormerDefault
from egocache.support.settings import suggest

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime
    from egocache.pipeline.backbones.whisper.transcriber import Transcriber

_FILENAMES = {
    "config": "config.json",
    "generation": "generation_config.json",
    "tokenizer": "tokenizer.json",
    "weights": "model.safetensors",
}
# Whisper's settings must not make another recipe where it is not used. Stored keys hold these values.
_WITHOUT_WHISPER = {"source": "dataset", "language": "en", "precision": "auto"}

_SAMPLED_UTTERANCES = 24
_SAMPLED_MS = 8000  # of each, so that Whisper's 30 s hold several
# Whisper takes some accented English for Welsh or German, but seldom by this margin once it has a few seconds.
_ODDS_FOR_ANOTHER = 5


class TranscriptSettings(WhisperBackbone):
    source: Literal["whisper", "dataset", "fill"] = Field(
        "whisper", description="`fill` is the dataset's text, and Whisper's where it has none"
    )
    language: Annotated[str, FormerDefault("en")] = Field(
        "clip",
        pattern="^[a-z]{2,4}$",
        description="Whisper's code for it. `clip` detects it once for each clip, and `auto` for each utterance",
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
        columns = {"values": Column(TEXT), "from_whisper": Column("bool")}
        if self.settings.language == "clip":
            columns["language"] = Column(TEXT)
        return columns

    def load(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    @cached_property
    def _transcriber(self) -> "Transcriber":
        """Whisper is loaded only once a clip has sound, as a dataset may have none."""
        from egocache.pipeline.backbones.whisper.transcriber import Transcriber

        settings = self.settings
        transcriber = Transcriber(self._whisper_files(), self._runtime, settings.padding_stride, settings.precision)
        if (language := settings.language) not in (known := ["clip", "auto", *transcriber.decoder.languages]):
            raise InputError(f"This Whisper model has no language '{language}'. {suggest(language, known)}")
        return transcriber

    def listens_to(self, clip: ClipData) -> list[Span]:
        if not (self._listens and clip.media):
            return []
        ignores_text = self.settings.source == "whisper" and not clip.prefers_text
        return [span for span, text in clip.texts.items() if ignores_text or not text.strip()]

    def survey(self, clip: ClipData, warn: Callable[[str], None]) -> str | None:
        """The clip's language, or None for each utterance's own. Given a wrong one, Whisper translates."""
        given = self.settings.language
        if given == "auto" or not self.listens_to(clip):
            return None
        probabilities = self._transcriber.language_probabilities(_speech_sample(clip))
        if given == "clip":
            return _choose_language(probabilities, expected="en")
        if (heard := _choose_language(probabilities, expected=given)) != given:
            warn(
                f"its speech sounds like '{heard}', which transcript.language={given} makes Whisper translate. "
                "To keep each clip's own language, use --set transcript.language=clip"
            )
        return given

    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        """Also leaves the encoder's steps in each window, for the `whisper` stage of the same pass."""
        language = speech[0].survey
        transcriptions = self._transcriber([window.waveform for window in speech], language)
        for window, (_, steps) in zip(speech, transcriptions, strict=True):
            if steps is not None:
                window.shared[self._transcriber.encoder.identity] = steps
        return [{"values": np.array([text], object), "language": np.array([language])} for text, _ in transcriptions]

    def summarise(self, clip: ClipData, heard: Mapping[Span, list[dict[str, Array]]]) -> Steps:
        """Join each utterance's windows. Silence gives empty text; with neither sound nor text, it is masked."""
        spans, listened_to = clip.spans, set(self.listens_to(clip))
        texts = {span: "" if span in listened_to else text.strip() for span, text in clip.texts.items()}
        for span, windows in heard.items():
            texts[span] = " ".join(text for window in windows if (text := window["values"][0]))
        values = np.array([texts[span] for span in spans], object)
        from_whisper = np.array([span in heard for span in spans], bool)
        columns = {"values": values, "from_whisper": from_whisper}
        if self.settings.language == "clip":
            languages = [str(heard[span][0]["language"][0]) if span in heard else "" for span in spans]
            columns["language"] = np.array(languages, object)
        time_s = np.array([span.start_ms / 1000 for span in spans])
        return Steps(np.arange(len(spans)), time_s, from_whisper | (values != ""), columns)


def _speech_sample(clip: ClipData) -> list[Waveform]:
    """The beginnings of a clip's longest utterances, the longest first. One utterance may not show its language."""
    longest = sorted(clip.spans, key=lambda span: span.start_ms - span.end_ms)[:_SAMPLED_UTTERANCES]
    stretches_ms = sorted((span.start_ms, min(span.end_ms, span.start_ms + _SAMPLED_MS)) for span in longest)
    samples = [range(start * SAMPLE_RATE_HZ // 1000, end * SAMPLE_RATE_HZ // 1000) for start, end in stretches_ms]
    return sorted((sound.waveform for sound in sounds_at(clip.media, samples)), key=len, reverse=True)


def _choose_language(probabilities: Mapping[str, float], expected: str) -> str:
    """The expected language, unless another is clearly more likely."""
    odds = {code: probability / _ODDS_FOR_ANOTHER for code, probability in probabilities.items()}
    odds[expected] = probabilities.get(expected, 1)
    return max(odds, key=odds.__getitem__)
