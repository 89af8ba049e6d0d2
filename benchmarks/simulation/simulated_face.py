"""Stands in for a face backbone in the simulated dataset: features drawn from what each box encodes."""

import numpy as np

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.pipeline.stage import DerivedStage
from egocache.support.settings import Settings


class SimulatedFace(DerivedStage):
    """A box's x is the head's yaw in degrees. The first feature is that yaw with an error; the rest are noise."""

    reads = ("spans", "faces")

    class Settings(Settings):
        width: int = 3
        error_degrees: float = 10

    def columns(self):
        return {"values": Column.of("float32", feature=self.settings.width)}

    def compute(self, clip, upstream):
        boxes = clip.faces
        for span in clip.spans:
            frames = np.array(frames_of(span.start_ms, span.end_ms))
            yaw = boxes.at(span.speaker, frames, max_gap_s=0)[:, 0]
            rng = np.random.default_rng([span.start_ms, span.end_ms, self.settings.width, len(boxes)])
            # Most of the error lasts the whole utterance, so that averaging frames cannot remove it.
            errors = rng.normal(size=self.settings.width) + 0.5 * rng.normal(size=(len(frames), self.settings.width))
            values = self.settings.error_degrees * errors
            values[:, 0] += yaw
            track = np.full(len(frames), clip.speakers.index(span.speaker))
            yield Steps(track, frames / GRID_HZ, ~np.isnan(yaw), {"values": values})
