"""A small network on the average of one stage's features. Run: egocache train-head examples/average.py"""

from typing import Annotated

from pydantic import Field
from torch import nn

from egocache.heads.head import Head, HeadSettings, Input
from egocache.heads.layers import Standardise, masked_mean


class Average(Head):
    class Settings(HeadSettings):
        features: Annotated[str, Input()] = "whisper"  # any stage will do: --set features=gaze
        hidden: int = Field(64, ge=1, description="Units in the hidden layer")

    def __init__(self, settings, widths):
        super().__init__(settings, widths)
        self.standardise = Standardise("features", widths["features"])  # fitted on the training split
        self.network = nn.Sequential(
            nn.Linear(widths["features"], settings.hidden), nn.GELU(), nn.Linear(settings.hidden, 1)
        )

    def forward(self, batch):
        stream = batch["features"]  # values [batch, steps, dim], present [batch, steps]
        average = masked_mean(self.standardise(stream.values), stream.present)
        return self.network(average).squeeze(-1)  # a logit for each utterance
