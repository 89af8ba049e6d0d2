"""The papers' Random Guess: a uniform score, drawn from the run's seed and the utterance's id alone."""

from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor

from egocache.cache_schema.dataset import Batch
from egocache.heads.head import Head, HeadSettings
from egocache.support.digests import digest_json

_HEX_DIGITS = 12  # few enough to be exact in float64


class Random(Head):
    seed: Tensor

    class Settings(HeadSettings):
        calibrate: bool = Field(False, description="True would turn every guess into the commoner label")

    def __init__(self, settings: Settings, widths: Mapping[str, int]) -> None:
        super().__init__(settings, widths)
        self.register_buffer("seed", torch.randint(2**62, ()))

    def forward(self, batch: Batch) -> Tensor:
        seed = int(self.seed)
        draws = [int(digest_json([seed, name])[:_HEX_DIGITS], 16) for name in batch.ids]
        scores = (torch.tensor(draws, dtype=torch.float64) + 0.5) / 16**_HEX_DIGITS
        return scores.logit().float().to(self.seed.device)
