"""A cheap audio stage: the peak and mean level of each 20 ms."""

import numpy as np

from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage import AudioStage


class Loudness(AudioStage):
    def columns(self):
        return {"values": Column.of("float16", feature=2)}

    def encode(self, speech):
        levels = [np.pad(abs(each.waveform), (0, -len(each.waveform) % 320)).reshape(-1, 320) for each in speech]
        return [{"values": np.column_stack([level.max(axis=1), level.mean(axis=1)])} for level in levels]
