"""From sound to text. Whisper answers silence and noise with words, so it is given only sound that has a voice."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import transformers

from egocache.pipeline.backbones.pretrained import load_pretrained
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.backbones.vad import VoiceDetector
from egocache.pipeline.backbones.whisper.decoder import WhisperDecoder
from egocache.pipeline.backbones.whisper.encoder import WhisperEncoder, sounding_steps
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.pipeline.stage.audio import Speech

# The detector's mean over 128 ms. Single steps will not do, as it starts with a spike on any sudden sound.
_VOICE_STEPS = 4
_MIN_VOICE = 0.4


class Transcriber:
    def __init__(self, files: Mapping[str, Path], runtime: Runtime, padding_stride: int, language: str) -> None:
        model = load_pretrained(transformers.WhisperModel, files["weights"])
        self._encoder = WhisperEncoder(model.encoder, files["weights"], runtime, padding_stride)
        self._decoder = WhisperDecoder(model.decoder, files, runtime, language)
        self._detector = VoiceDetector()

    def __call__(self, speech: Sequence[Speech]) -> list[str]:
        """Leaves the encoder's steps in each window that it encodes, for the `whisper` stage."""
        has_voice = [self._has_voice(window.waveform) for window in speech]
        voiced = [window for window, is_voiced in zip(speech, has_voice, strict=True) if is_voiced]
        texts = iter(self._transcribe(voiced) if voiced else [])
        return [next(texts) if is_voiced else "" for is_voiced in has_voice]

    def _transcribe(self, speech: Sequence[Speech]) -> list[str]:
        waveforms = [window.waveform for window in speech]
        encoded, weights = self._encoder.whole_windows(waveforms)
        for window, steps in zip(speech, sounding_steps(encoded, waveforms), strict=True):
            window.shared[self._encoder.identity] = steps
        return self._decoder(encoded, weights, [len(waveform) / SAMPLE_RATE_HZ for waveform in waveforms])

    def _has_voice(self, waveform: Waveform) -> bool:
        return bool(np.convolve(self._detector(waveform), np.ones(_VOICE_STEPS)).max() >= _MIN_VOICE * _VOICE_STEPS)
