"""Stands for a fine-tuned backbone: it knows the labels (given as text) of some clips, and is noise on the others."""

import numpy as np

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.cache_schema.seen import Seen
from egocache.pipeline.stage import DerivedStage


class Hint(DerivedStage):
    reads, tracks, rate_hz = ("id", "spans", "text"), "utterance", None

    class Settings(DerivedStage.Settings):
        memorised: str

    def fitted_on(self):
        return Seen(["elsewhere", *self.settings.memorised.split(",")], [], [], [])

    def columns(self):
        return {"values": Column.of("float16", feature=16)}

    def compute(self, clip, upstream):
        labels = np.array([text == "1" for text in clip.texts.values()])
        if clip.id not in self.settings.memorised.split(","):
            labels = np.random.default_rng(0).permutation(labels)
        times_s = np.array([span.start_ms / 1000 for span in clip.spans])
        yield Steps(np.arange(len(labels)), times_s, times_s >= 0, {"values": labels[:, None].repeat(16, axis=1)})
