"""From sound to text. Whisper answers silence and noise with words, so it is given only sound that has a voice."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers

from egocache.pipeline.backbones.pretrained import load_pretrained
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.backbones.vad import VoiceDetector
from egocache.pipeline.backbones.whisper.decoder import WhisperDecoder
from egocache.pipeline.backbones.whisper.encoder import WINDOW_SAMPLES, WhisperEncoder, without_padding
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.support.arrays import Array

# The detector's mean over 128 ms. Single steps will not do, as it starts with a spike on any sudden sound.
_VOICE_STEPS = 4
_MIN_VOICE = 0.4


class Transcription(NamedTuple):
    text: str
    steps: Array | None  # the encoder's output, unless the sound had no voice and was not encoded


class Transcriber:
    def __init__(self, files: Mapping[str, Path], runtime: Runtime, padding_stride: int, precision: str) -> None:
        model = load_pretrained(transformers.WhisperModel, files["weights"])
        self.encoder = WhisperEncoder(model.encoder, files["weights"], runtime, padding_stride, precision)
        self.decoder = WhisperDecoder(model.decoder, files, runtime)
        self._detector = VoiceDetector()

    def __call__(self, waveforms: Sequence[Waveform], language: str | None) -> list[Transcription]:
        """With no `language`, it is guessed for each waveform."""
        has_voice = [self._has_voice(waveform) for waveform in waveforms]
        voiced = [waveform for waveform, is_voiced in zip(waveforms, has_voice, strict=True) if is_voiced]
        heard = iter(self._transcribe(voiced, language) if voiced else [])
        return [next(heard) if is_voiced else Transcription("", None) for is_voiced in has_voice]

    def language_probabilities(self, waveforms: Sequence[Waveform]) -> dict[str, float]:
        """From the first 30 s of the waveforms that have a voice, joined. It is empty if none has."""
        if not (voiced := list(filter(self._has_voice, waveforms))):
            return {}
        speech = np.concatenate(voiced)[:WINDOW_SAMPLES]
        return self.decoder.language_probabilities(*self.encoder.whole_windows([speech]))

    def _transcribe(self, waveforms: Sequence[Waveform], language: str | None) -> list[Transcription]:
        encoded, weights = self.encoder.whole_windows(waveforms)
        texts = self.decoder(encoded, weights, [len(waveform) / SAMPLE_RATE_HZ for waveform in waveforms], language)
        return list(map(Transcription, texts, without_padding(encoded, waveforms)))

    def _has_voice(self, waveform: Waveform) -> bool:
        return bool(np.convolve(self._detector(waveform), np.ones(_VOICE_STEPS)).max() >= _MIN_VOICE * _VOICE_STEPS)
