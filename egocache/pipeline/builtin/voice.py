"""For each 32 ms of a clip's sound: the probability of speech, the loudness and the timbre."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.weights import SILERO_VAD
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, whole_sound
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.detection import Detection, DetectionStage, OnTime

_STEP_SAMPLES = 512
_PIECE_STEPS = 1024
_COEFFICIENTS = 19


class VoiceActivity(DetectionStage):
    decodes = ("sound",)
    rate_hz: float = SAMPLE_RATE_HZ / _STEP_SAMPLES

    def files(self) -> dict[str, Path]:
        return SILERO_VAD.files()

    def columns(self) -> dict[str, Column]:
        return {
            "values": Column.of("float32", feature=1),
            "level_db": Column.of("float32"),
            "cepstrum": Column.of("float16", coefficient=_COEFFICIENTS),
        }

    def load(self, runtime: object) -> None:
        from egocache.pipeline.backbones.vad import VoiceDetector

        self._detector = VoiceDetector()

    def detect(self, clip: ClipData, upstream: Mapping[str, Entry], on_time: OnTime) -> Detection:
        return Detection(["all"], self._steps(clip.media, on_time) if clip.media else [])

    def _steps(self, media: Media, on_time: OnTime) -> Iterator[Steps]:
        from egocache.pipeline.detection.speech import level_and_cepstrum

        hear = self._detector.listener()
        for piece, sound in enumerate(whole_sound(media, _PIECE_STEPS * _STEP_SAMPLES)):
            probability = hear(sound.waveform)
            level_db, cepstrum = level_and_cepstrum(sound.waveform, _STEP_SAMPLES, _COEFFICIENTS)
            steps = np.arange(len(probability))
            time_s = (piece * _PIECE_STEPS + steps) / self.rate_hz
            present = np.logical_or.reduceat(sound.heard, steps * _STEP_SAMPLES)
            columns = {"values": probability[:, None], "level_db": level_db, "cepstrum": cepstrum}
            yield Steps(np.zeros_like(steps), time_s, present, columns)
            on_time(time_s[-1])
