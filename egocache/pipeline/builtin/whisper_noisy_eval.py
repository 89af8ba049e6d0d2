"""`whisper-noisy` at a range of SNRs, with noise that training never hears, for `evaluate --robustness`."""

from pydantic import Field

from egocache.pipeline.builtin.whisper_noisy import Decibels, NoisySettings, WhisperNoisy


class WhisperNoisyEval(WhisperNoisy):
    purpose = "evaluation"
    role = "evaluation noise"

    class Settings(NoisySettings):
        snr_db: Decibels = Field([-10, -5, 0, 5, 10], min_length=1)
        variants: int = Field(1, ge=1, le=32)
