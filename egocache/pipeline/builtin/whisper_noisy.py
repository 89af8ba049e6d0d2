"""`whisper` on speech with noise mixed in, in several variants, for EgoAdapt's PSA (section 3.3)."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field

from egocache.cache_schema.recipe import Column, Role
from egocache.pipeline.builtin.whisper import Whisper, WhisperSettings
from egocache.pipeline.media import noise
from egocache.pipeline.media.audio import Waveform
from egocache.pipeline.stage import Speech
from egocache.support.arrays import Array
from egocache.support.digests import digest_json
from egocache.support.settings import as_list

Decibels = Annotated[list[Annotated[float, Field(ge=-60, le=60)]], BeforeValidator(as_list)]


class NoisySettings(WhisperSettings):
    wearer: bool = False
    noise: str | None = Field(None, description="A folder of recordings; by default noise is generated")
    mixing_ratio: float = Field(0.5, ge=0, le=1, description="Gamma in Eq. 12, unless snr_db is given")
    snr_db: Decibels = Field([], description="Mix to these signal-to-noise ratios instead")
    variants: int = Field(2, ge=1, le=32, description="Draws of noise, for each SNR if there are several")
    seed: int = Field(0, description="With the recording and the utterance, it fixes the noise")


class WhisperNoisy(Whisper):
    Settings: ClassVar[type[NoisySettings]] = NoisySettings
    file_settings = ("model", "noise")
    follows = "whisper"
    purpose: ClassVar[noise.Purpose] = "training"
    role: Role = "training noise"
    evaluation_noise = None

    @property
    def snr_db(self) -> tuple[float, ...]:  # type: ignore[override]
        return tuple(self.settings.snr_db)

    def files(self) -> dict[str, Path]:
        if self.settings.noise is None:
            return super().files()
        folder = Path(self.settings.noise).expanduser()
        noise.recordings(folder, self.purpose)
        return {**super().files(), "noise": folder}

    def columns(self) -> dict[str, Column]:
        variants = self.settings.variants * max(len(self.settings.snr_db), 1)
        (width,) = super().columns()["values"].shape
        return {"values": Column.of("float16", variant=variants, feature=width)}

    @cached_property
    def _recordings(self) -> Any:
        folder = self.files().get("noise")
        return noise.recordings(folder, self.purpose) if folder else None

    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        variants = [
            self.encoder([self.mixture(window, snr_db, draw) for window in speech])
            for snr_db in self.settings.snr_db or [None]
            for draw in range(self.settings.variants)
        ]
        return [{"values": np.stack(steps, axis=1)} for steps in zip(*variants, strict=True)]

    def mixture(self, speech: Speech, snr_db: float | None, draw: int) -> Waveform:
        """The speech with noise mixed in. The noise depends only on the utterance and the draw, not on their order."""
        rng = np.random.default_rng(int(digest_json([speech.key, self.purpose, self.settings.seed, draw]), 16))
        length = len(speech.waveform)
        sound = noise.excerpt(self._recordings, length, rng) if self._recordings else noise.generate(length, rng)
        if snr_db is not None or not self._recordings:
            sound = noise.as_loud_as(speech.waveform, sound)
        ratio = self.settings.mixing_ratio if snr_db is None else noise.ratio_for(snr_db)
        return noise.mix(speech.waveform, sound, ratio)
